// Tips, by mouse, touch and keyboard.
"use strict";

/** How far from a thing, in pixels, a pointer still means it. */
const reachOf = (event) => (event.pointerType === "touch" ? 16 : 5);

/** `x` and `y` are in the window. With `isMarked`, a ring shows the place, since no pointer does. */
function showTip(lines, x = 0, y = 0, isMarked = false) {
  const [tip, ring] = [byId("tip"), byId("ring")];
  tip.hidden = !lines;
  ring.hidden = !(lines && isMarked);
  if (!lines) return;
  tip.replaceChildren(...lines.filter(Boolean).map((line) => element("div", line)));
  const beside = (at, size, room) => Math.max(0, at + 14 + size < room ? at + 14 : at - 14 - size);
  const put = ({ style }, left, top) => Object.assign(style, { left: `${left + scrollX}px`, top: `${top + scrollY}px` });
  put(tip, beside(x, tip.offsetWidth, document.documentElement.clientWidth), beside(y, tip.offsetHeight, innerHeight));
  put(ring, x, y);
  if (isMarked) ring.scrollIntoView({ block: "nearest" });
}

/**
 * Gives a chart tips. Places are in pixels from its corner. `at(x, y, reach)` gives the lines for a
 * place. `move(across, down)` moves the chart's cursor by so many things, and gives `{ lines, x, y }`.
 */
function addTips(chart, label, at, move) {
  Object.assign(chart, { tabIndex: 0, role: "application", ariaLabel: `${label}. The arrow keys go through it.` });
  const point = (event) => {
    const { left, top } = chart.getBoundingClientRect();
    showTip(at(event.clientX - left, event.clientY - top, reachOf(event)), event.clientX, event.clientY);
  };
  const step = (across, down) => {
    const [{ left, top }, found] = [chart.getBoundingClientRect(), move(across, down)];
    showTip(found?.lines, left + found?.x, top + found?.y, true);
  };
  const isFinger = (event) => event.pointerType === "touch";
  chart.addEventListener("pointermove", (event) => (event.buttons ? isFinger(event) || showTip(null) : point(event)));
  chart.addEventListener("pointerdown", (event) => isFinger(event) && point(event), true);
  chart.addEventListener("pointerleave", (event) => isFinger(event) || showTip(null));
  chart.addEventListener("focus", () => chart.matches(":focus-visible") && step(0, 0));
  chart.addEventListener("blur", () => byId("ring").hidden || showTip(null));
  chart.addEventListener("keydown", (event) => {
    const arrow = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
    if (!arrow || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    step(...arrow);
  });
}

/** Where plotly has put a point, in pixels from its chart's corner. */
function placeOf(chart, x, y) {
  const { xaxis, yaxis } = chart._fullLayout;
  return { x: xaxis._offset + xaxis.d2p(x), y: yaxis._offset + yaxis.d2p(y) };
}

addEventListener("pointerdown", () => showTip(null), true);
addEventListener("keydown", (event) => event.key === "Escape" && showTip(null));
