// What the charts share. A trace's texts reach the page through `element` or `plain`, and no other way.
"use strict";

/** Each function has one of these throughout the page. They are used for nothing else. */
const PALETTE = ["#3f7cbf", "#e8912d", "#d36c9d", "#2aa5bd", "#c4a21c", "#9c6644", "#28457e", "#f08d72"];
/** The other colours are the style's, so that the charts agree with the bar. */
const styled = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const [INK, QUIET, RULE, OTHER, ALARM] = ["ink", "quiet", "rule", "other-tasks", "alarm"].map(styled);
const CONFIG = { displayModeBar: false, doubleClick: false, showTips: false, typesetMath: false };

const byId = (id) => document.getElementById(id);
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const deviceName = (device) => (device ? `cuda:${device - 1}` : "cpu");
const taskName = (trace, name) => trace.texts[name] || "a task";
/** By the function's rank in `trace.kernels`. */
const taskColour = (rank) => PALETTE[rank] ?? OTHER;

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

/** Plotly reads its labels as a kind of HTML. */
function plain(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function shortened(text, most) {
  const letters = [...text];
  return letters.length > most ? `${letters.slice(0, most - 1).join("")}…` : text;
}

function fillKey(list, entries) {
  list.replaceChildren(...entries.map(([text, style]) => {
    const [item, chip] = [element("li", shortened(text, 60)), element("i")];
    Object.assign(chip.style, style);
    item.prepend(chip);
    return item;
  }));
}

function formatSeconds(seconds) {
  const [unit, scale] = [["ns", 1e9], ["µs", 1e6], ["ms", 1e3]].find(
    ([, scale]) => seconds * scale < 999.5,
  ) ?? ["s", 1];
  return `${seconds < 999.5 ? +(seconds * scale).toPrecision(3) : Math.round(seconds)} ${unit}`;
}

function sizeUnit(nbytes) {
  const power = clamp(Math.floor(Math.log2(Math.max(nbytes, 1)) / 10), 0, 5);
  return [["bytes", "KiB", "MiB", "GiB", "TiB", "PiB"][power], 1024 ** power];
}

function formatSize(nbytes) {
  const [unit, scale] = sizeUnit(nbytes);
  return `${+(nbytes / scale).toFixed(2)} ${unit}`;
}

/** The first index from `first` up to `last` whose value is at least `value`, or else `last`. */
function bisect(values, value, first = 0, last = values.length) {
  while (first < last) {
    const middle = (first + last) >> 1;
    if (values[middle] < value) first = middle + 1;
    else last = middle;
  }
  return first;
}

/** Puts typed arrays in the place of packed ones. */
async function unpacked(value) {
  if (value.deflated !== undefined) {
    const text = atob(value.deflated);
    const bytes = new Uint8Array(text.length);
    for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
    const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
    const Type = { f8: Float64Array, f4: Float32Array, i4: Int32Array }[value.array];
    return new Type(await new Response(stream).arrayBuffer());
  }
  if (typeof value === "object" && !ArrayBuffer.isView(value)) {
    await Promise.all(Object.keys(value).map(async (k) => (value[k] = await unpacked(value[k]))));
  }
  return value;
}

function baseLayout(more) {
  const font = { family: getComputedStyle(document.body).fontFamily, size: 11, color: QUIET };
  return { font, showlegend: false, paper_bgcolor: "#fff", plot_bgcolor: "#fff", ...more };
}

function timeAxis(range, more) {
  const ticks = { ticksuffix: " s", exponentformat: "none", gridcolor: RULE, zeroline: false };
  return { type: "linear", range: [...range], ...ticks, ...more };
}
