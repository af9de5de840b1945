// Shows one trace at a time, and an overview if there are several.
"use strict";

const traces = [...document.querySelectorAll("script.trace")].map((script) => JSON.parse(script.textContent));
const timeline = new Timeline(byId("timeline-plot"));
let showing = Promise.resolve();

function choose(index) {
  byId("trace-choice").value = index;
  delete document.body.dataset.shown;
  showing = showing.then(async () => {
    const trace = traces[index];
    await Promise.all([unpacked(trace.spans), unpacked(trace.gauges)]);
    await timeline.show(trace);
    await new Promise((resolve) => setTimeout(resolve)); // The timeline is painted meanwhile.
    await showKernels(trace);
    document.body.dataset.shown = index;
  });
}

async function showOverview() {
  byId("overview").hidden = byId("trace-choice").hidden = false;
  const [plot, longest] = [byId("overview-plot"), Math.max(...traces.map((trace) => trace.seconds)) || 1];
  const [rowHeight, step] = [clamp(320 / traces.length, 2, 20), longest / traces[0].use.length];
  const named = traces.map((_, index) => index).filter((index) => index % Math.ceil(13 / rowHeight) === 0);
  await Plotly.newPlot(plot, [{
    type: "heatmap", z: traces.map((trace) => trace.use), x0: step / 2, dx: step, zmin: 0, zmax: 100,
    colorscale: [[0, "#edf1f5"], [1, styled("used")]], hoverinfo: "none", ygap: rowHeight > 4 ? 1 : 0,
    colorbar: { thickness: 8, len: 1, ypad: 4, outlinewidth: 0, tickvals: [0, 100], ticksuffix: "%" },
  }], baseLayout({
    height: Math.max(40, traces.length * rowHeight) + 32, margin: { l: 76, r: 16, t: 8, b: 24, pad: 2 }, dragmode: false,
    xaxis: timeAxis([0, longest], { fixedrange: true, showgrid: false, ticks: "" }),
    yaxis: {
      range: [traces.length - 0.5, -0.5], fixedrange: true, automargin: true, showgrid: false, zeroline: false, ticks: "",
      tickvals: named, ticktext: named.map((index) => plain(shortened(traces[index].name, 40))),
    },
  }), { ...CONFIG, responsive: true });
  const [bins, cursor] = [traces[0].use.length, { row: 0, bin: 0 }];
  const describe = ({ row, bin }) => {
    const { name, use, seconds } = traces[row];
    return [name, use[bin] === null ? `ended at ${formatSeconds(seconds)}` : `${use[bin]}% busy at ${formatSeconds((bin + 0.5) * step)}`];
  };
  const cellAt = (x, y) => {
    const [first, last] = [placeOf(plot, 0, -0.5), placeOf(plot, longest, traces.length - 0.5)];
    const row = Math.floor(((y - first.y) / (last.y - first.y)) * traces.length);
    const bin = Math.floor(((x - first.x) / (last.x - first.x)) * bins);
    return traces[row]?.use[bin] === undefined ? null : { row, bin };
  };
  addTips(plot, "All traces", (x, y) => cellAt(x, y) && describe(cellAt(x, y)), (across, down) => {
    cursor.row = clamp(cursor.row + down, 0, traces.length - 1);
    cursor.bin = clamp(cursor.bin + across * 6, 0, bins - 1);
    return { ...placeOf(plot, (cursor.bin + 0.5) * step, cursor.row), lines: describe(cursor) };
  });
  plot.on("plotly_click", ({ points: [{ y }] }) => choose(y));
  plot.addEventListener("keydown", (event) => event.key === "Enter" && choose(cursor.row));
}

byId("trace-choice").append(...traces.map((trace, index) => new Option(shortened(trace.name, 60), index)));
byId("trace-choice").onchange = (event) => choose(Number(event.target.value));
if (traces.length > 1) showing = showOverview();
// First comes the slowest, of those with tasks if any has some.
const hasTasks = (trace) => trace.kernels.length > 0;
const [first] = [...traces].sort((a, b) => hasTasks(b) - hasTasks(a) || b.seconds - a.seconds);
choose(traces.indexOf(first));
