// A small chart for each function: its time against its size, on each device.
"use strict";

const KERNELS_AT_A_TIME = 8;
/** For each device, plotly's mark and its letter. Most are open, so that like devices all show. */
const SYMBOLS = [
  ["circle", "●"], ["square-open", "□"], ["diamond-open", "◇"], ["triangle-up-open", "△"], ["triangle-down-open", "▽"],
  ["cross-thin-open", "+"], ["x-thin-open", "×"], ["circle-open", "○"], ["star-open", "☆"],
];
const symbolOf = (device) => SYMBOLS[device ? 1 + ((device - 1) % (SYMBOLS.length - 1)) : 0];

async function showKernels(trace) {
  const [plots, more] = [byId("kernel-plots"), byId("more-kernels")];
  plots.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
  plots.replaceChildren();
  byId("kernels").hidden = !trace.kernels.length;
  byId("unlisted").textContent = trace.unlisted ? `Left out: ${counted(trace.unlisted, "function")} that took less time.` : "";
  const devices = [...new Set(trace.kernels.flatMap((k) => k.points.map((point) => point.device)))].sort((a, b) => a - b);
  fillKey(byId("kernel-key"), devices.map((device) => [`${deviceName(device)} ${trace.gpus[device] ?? ""}`, {}]));
  byId("kernel-key").querySelectorAll("i").forEach((chip, index) => chip.append(symbolOf(devices[index])[1]));
  more.onclick = async () => {
    const next = trace.kernels.slice(plots.children.length, plots.children.length + KERNELS_AT_A_TIME);
    const drawn = next.map((kernel) => {
      const [figure, caption, plot] = ["figure", "figcaption", "div"].map((tag) => element(tag));
      const facts = ` ${counted(kernel.runs, "run")}, ${formatSeconds(kernel.seconds)}`;
      const [chip, colour] = [element("i"), taskColour(trace.kernels.indexOf(kernel))];
      chip.style.background = colour;
      caption.append(chip, element("b", taskName(trace, kernel.name)), element("span", facts, "quiet"));
      caption.title = caption.textContent;
      figure.append(caption, plot);
      plots.append(figure);
      return drawKernel(plot, taskName(trace, kernel.name), kernel.points, colour);
    });
    const left = trace.kernels.length - plots.children.length;
    Object.assign(more, { hidden: !left, textContent: `Show more (${left} left)` });
    await Promise.all(drawn);
  };
  await more.onclick();
}

/** Both axes are logarithmic, with a place at the left for runs that have no size. */
async function drawKernel(plot, name, points, color) {
  const sizes = points.filter((point) => point.nbytes).map((point) => point.nbytes);
  const [least, most] = sizes.length ? [Math.min(...sizes), Math.max(...sizes)].map(Math.log2) : [0, 0];
  const step = Math.max(1, Math.ceil((most - least) / 2.5));
  const ticks = [];
  for (let at = Math.round(least); most - least >= 1 && at <= most + 0.5; at += step) ticks.push([at, formatSize(2 ** at)]);
  if (sizes.length && !ticks.length) ticks.push([least, formatSize(2 ** least)]);
  const nowhere = least - 1.5 * step;
  if (sizes.length < points.length) ticks.unshift([nowhere, "no size"]);
  const range = [Math.min(ticks[0][0], sizes.length ? least : nowhere) - 0.6 * step, (sizes.length ? most : nowhere) + 0.6 * step];
  const log = (seconds) => Math.log10(Math.max(seconds, 1e-9));
  const across = (point) => (point.nbytes ? Math.log2(point.nbytes) : nowhere);
  const plots = [...new Set(points.map((point) => point.device))].sort((a, b) => a - b).map((device) => {
    const own = points.filter((point) => point.device === device);
    return {
      x: own.map(across),
      y: own.map((point) => log(point.usual)),
      error_y: {
        array: own.map((point) => log(point.high) - log(point.usual)),
        arrayminus: own.map((point) => log(point.usual) - log(point.low)),
        color, thickness: 1, width: 0,
      },
      mode: "markers", marker: { color, size: device ? 10 : 7, symbol: symbolOf(device)[0], line: { width: device ? 1.5 : 0 } },
    };
  });
  const low = Math.min(...points.map((point) => log(point.low))) - 0.25;
  const high = Math.max(...points.map((point) => log(point.high))) + 0.25;
  const times = [];
  for (let power = Math.floor(low); power <= high; power++) {
    times.push(...(high - low > 2 ? [1] : high - low > 0.9 ? [1, 2, 5] : [1, 1.5, 2, 3, 5, 7]).map((digit) => digit * 10 ** power));
  }
  const axis = { type: "linear", fixedrange: true, gridcolor: RULE, zeroline: false, showline: true, linecolor: "#c5ced8" };
  await Plotly.newPlot(plot, plots, baseLayout({
    height: 190, margin: { l: 68, r: 8, t: 6, b: 42, pad: 2 }, hovermode: false, dragmode: false,
    xaxis: { ...axis, title: { text: "size of its arrays (log scale)", font: { size: 11 } }, range, tickangle: 0, tickvals: ticks.map(([at]) => at), ticktext: ticks.map(([, text]) => text) },
    yaxis: { ...axis, title: { text: "time of a run (log scale)", font: { size: 11 }, standoff: 46 }, range: [low, high], tickvals: times.map(log), ticktext: times.map(formatSeconds) },
  }), { ...CONFIG, responsive: true });
  const inOrder = [...points].sort((a, b) => a.nbytes - b.nbytes || a.device - b.device);
  const placed = (point) => ({ ...placeOf(plot, across(point), log(point.usual)), lines: describePoint(point) });
  let cursor = 0;
  addTips(plot, `Time against size for ${name}`, (x, y, reach) => {
    const distance = (found) => Math.hypot(found.x - x, found.y - y);
    const [nearest] = inOrder.map(placed).sort((a, b) => distance(a) - distance(b));
    return distance(nearest) <= reach + 5 ? nearest.lines : null;
  }, (right, down) => placed(inOrder[(cursor = clamp(cursor + right + down, 0, inOrder.length - 1))]));
}

function describePoint(point) {
  return [
    `${formatSeconds(point.usual)} on ${deviceName(point.device)}`,
    counted(point.runs, "run") + (point.nbytes ? ` of ${formatSize(point.nbytes)}` : ""),
    point.runs > 1 && `80% took from ${formatSeconds(point.low)} to ${formatSeconds(point.high)}`,
  ];
}
