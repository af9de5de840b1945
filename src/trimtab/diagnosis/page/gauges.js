// The panels under the lanes: CPU use, GPU use and memory.
"use strict";

const MOST_STEPS = 300;
const SERIES_COLOURS = {
  "this run": "used", live: "used", held: "used", resident: "used", "by the driver": "used-light",
  cached: "used-light", context: "used-dark", others: "unused", outside: "unused",
};
/** For series whose names, which the export keeps, do not explain themselves. */
const SERIES_WORDS = {
  live: "tensors", held: "this job", resident: "resident, with libraries", "by the driver": "as the driver reports",
  others: "other programs", outside: "other programs",
};
const seriesWords = (name) => SERIES_WORDS[name] ?? name;

/** A gauge within a range, in few steps. Memory keeps its peaks, and use its means. NaN is unknown. */
function stepsOf(gauge, [from, to]) {
  const { edges } = gauge;
  const columns = Object.values(gauge.series);
  const [first, last] = [Math.max(0, bisect(edges, from) - 1), Math.min(edges.length - 1, bisect(edges, to))];
  const cell = last - first > MOST_STEPS ? (to - from) / MOST_STEPS : 0;
  const [x, values] = [[], columns.map(() => [])];
  const total = (row) => columns.reduce((sum, column) => sum + column[row], 0);
  for (let row = first; row < last; ) {
    let [next, peak] = [row + 1, row];
    for (; next < last && edges[next + 1] - edges[row] <= cell; next++) {
      if (total(next) > total(peak) || Number.isNaN(total(peak))) peak = next;
    }
    x.push(edges[row]);
    columns.forEach((column, index) => {
      let [sum, known] = [0, 0];
      for (let i = row; i < next; i++) {
        const seconds = Number.isNaN(column[i]) ? 0 : edges[i + 1] - edges[i];
        [sum, known] = [sum + (column[i] || 0) * seconds, known + seconds];
      }
      values[index].push(gauge.unit === "bytes" ? column[peak] : sum / known);
    });
    row = next;
  }
  return { x: [...x, edges[last]], values };
}

/** How many of these lanes were busy, on average, in each step of a range. */
function busySteps(spans, lanes, range, steps = MOST_STEPS) {
  const [from, cell] = [range[0], (range[1] - range[0]) / steps];
  const busy = new Float64Array(steps);
  for (const lane of lanes) {
    for (let [row, last] = rowsIn(spans, lane, range); row < last; row++) {
      const [start, end] = [(spans.start[row] - from) / cell, (spans.end[row] - from) / cell];
      const density = spans.busy[row] / (spans.end[row] - spans.start[row] || 1);
      for (let step = Math.max(0, Math.floor(start)); step < Math.min(end, steps); step++) {
        busy[step] += density * (Math.min(end, step + 1) - Math.max(start, step));
      }
    }
  }
  return { x: Array.from({ length: steps + 1 }, (_, step) => from + step * cell), values: [...busy] };
}

/** The outline of what lies between two series of steps, with a gap wherever they are unknown. */
function band(edges, below, above) {
  const [x, y] = [[], []];
  for (let first = 0, last; first < above.length; first = last + 1) {
    for (last = first; Number.isFinite(above[last]); last++) {
      x.push(edges[last], edges[last + 1]);
      y.push(above[last], above[last]);
    }
    for (let step = last - 1; step >= first; step--) {
      x.push(edges[step + 1], edges[step]);
      y.push(below[step], below[step]);
    }
    if (last > first) [x, y].forEach((values) => values.push(null));
  }
  return { x, y };
}

class Panel {
  /** It has a sampled gauge, or lanes of runs, or both. */
  constructor(trace, facts, gauge, lanes = []) {
    Object.assign(this, { trace, gauge, lanes }, facts);
    const columns = Object.values(gauge?.series ?? {});
    this.names = [...Object.keys(gauge?.series ?? {}), ...(lanes.length ? ["running tasks"] : [])];
    this.top = this.limit;
    if (this.unit === "bytes" || !this.limit) {
      const total = (row) => columns.reduce((sum, column) => sum + column[row], 0);
      const peak = columns[0]?.reduce((most, _, row) => Math.max(most, total(row) || 0), 0) ?? lanes.length;
      this.top = Math.max(peak, this.limit) || 1;
    } else if (this.unit === "cores") {
      const running = busySteps(trace.spans, lanes, [0, trace.seconds || 1]).values;
      this.top = Math.max(this.limit, ...running.map(Math.round));
    }
  }

  static all(trace, cards) {
    const find = (device, isMemory) => trace.gauges.find((g) => g.device === device && (g.unit === "bytes") === isMemory);
    const use = (device) => {
      const lanes = trace.lanes.filter((lane) => lane.kind === "run" && lane.device === device);
      const facts = device ? { title: `${deviceName(device)} use`, unit: "%", limit: 100 }
        : { title: "CPU use", unit: "cores", limit: trace.cores };
      return (find(device, false) || lanes.length) && new Panel(trace, facts, find(device, false), lanes);
    };
    const memory = (device) => {
      const gauge = find(device, true);
      return gauge && new Panel(trace, { title: gauge.title, unit: gauge.unit, limit: gauge.limit }, gauge);
    };
    return [...[0, ...cards].map(use), ...[...cards, 0].map(memory)].filter(Boolean);
  }

  format(value) {
    if (this.unit === "bytes") return formatSize(value);
    return this.unit === "%" ? `${Math.round(value)}%` : counted(+value.toFixed(2), "core");
  }

  colour(name) {
    return styled(SERIES_COLOURS[name] ?? (this.gauge ? "used-dark" : "used"));
  }

  /** In Plotly's markup. Nothing in it comes from a trace. */
  heading(isNarrow) {
    const chips = this.names.map((name) => `<span style="color:${this.colour(name)}">■</span> ${seriesWords(name)}`);
    const hasGaps = Object.values(this.gauge?.series ?? {})[0]?.some(Number.isNaN);
    const whole = this.gauge?.is_share ? `the ${formatSize(this.limit)} reserved` : `the card's ${formatSize(this.limit)}`;
    const of = this.unit !== "bytes" ? "" : this.limit ? `, of ${whole}` : ", up to its peak";
    const key = [...chips, ...(hasGaps ? ["(gaps were not sampled)"] : [])].join("   ");
    return `<b>${this.title}</b>${of}${isNarrow ? "<br>" : "   "}${key}`;
  }

  axis() {
    const tickvals = [0, this.top];
    const ticks = { tickvals, ticktext: ["0", this.format(this.top)], gridcolor: RULE, zeroline: false };
    return { type: "linear", range: [0, this.top * 1.05], fixedrange: true, ...ticks };
  }

  draw(range) {
    this.drawn = [];
    const area = (name, x, below, above) => ({
      ...band(x, below, above), mode: "lines", fill: "toself", fillcolor: this.colour(name), line: { width: 0, simplify: false },
    });
    const plots = [];
    if (this.gauge) {
      const { x, values } = stepsOf(this.gauge, range);
      let below = values[0].map(() => 0);
      values.forEach((own, index) => {
        this.drawn.push({ x, values: own });
        const above = below.map((value, step) => value + own[step]);
        plots.push(area(this.names[index], x, below, above));
        below = above;
      });
    }
    if (this.lanes.length) {
      const { x, values: busy } = busySteps(this.trace.spans, this.lanes, range);
      const values = this.unit === "%" ? busy.map((share) => Math.min(share, 1) * 100) : busy;
      const line = { shape: "hv", width: 1, color: this.colour("running tasks") };
      this.drawn.push({ x, values });
      plots.push(this.gauge ? { x, y: [...values, values.at(-1)], mode: "lines", line }
        : area("running tasks", x, values.map(() => 0), values));
    }
    return plots;
  }

  describe(time) {
    const lines = this.drawn.map(({ x, values }, index) => {
      const value = values[bisect(x, time) - 1];
      return Number.isFinite(value) && `${seriesWords(this.names[index])}: ${this.format(value)}`;
    });
    return [`${this.title}, at ${formatSeconds(time)}`, ...(lines.some(Boolean) ? lines : ["No sample"])];
  }
}
