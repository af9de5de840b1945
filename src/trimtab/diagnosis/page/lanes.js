// The lanes of the timeline. Only what is in view is drawn, and what is too narrow to see is drawn
// in bundles, so the cost of a view does not grow with the trace. No WebGL is needed.
"use strict";

/** About how many boxes a view may have, and how many of them may be labelled. */
const [MOST_BOXES, MOST_LABELS] = [5000, 200];
const LETTER_PX = 7.5;
const COPY = styled("copies");
const PAUSES = new Map([["waiting for memory", styled("short")], ["starting CUDA", styled("startup")]]);
const WHY = new Map([
  ["only", "no other device was allowed"],
  ["fastest", "this device is about as fast at it as any"],
  ["relief", "faster devices were busy or far from the data, and the graph could wait"],
  ["soonest", "it was expected to finish first here, copies and queues included"],
  ["trial", "its time here was unknown"],
  ["no-room", "no GPU had the memory"],
  ["card-lost", "its card was lost"],
  ["join", "it joins the pieces of a call"],
]);

/** The rows of a lane that touch a range of time. */
function rowsIn(spans, lane, [from, to]) {
  const first = bisect(spans.end, from, lane.first, lane.last);
  return [first, bisect(spans.start, to + 1e-12, first, lane.last)];
}

class Lanes {
  constructor(trace) {
    this.trace = trace;
    const named = trace.kernels.slice(0, PALETTE.length);
    this.colours = new Map(named.map((kernel, rank) => [kernel.name, taskColour(rank)]));
    this.ok = trace.texts.indexOf("ok");
    /** For each lane, what was last drawn: a row, or a bundle of them. */
    this.boxes = [];
  }

  key() {
    const { trace } = this;
    const entries = [...this.colours].map(([name, background]) => [taskName(trace, name), { background }]);
    if (trace.kernels.length > this.colours.size) entries.push(["other tasks", { background: OTHER }]);
    const isUnfinished = (outcome) => outcome && outcome !== this.ok;
    if (trace.spans.outcome.some(isUnfinished)) entries.push(["did not finish", { background: ALARM }]);
    if (trace.lanes.some((lane) => lane.kind === "copy")) entries.push(["copies", { background: COPY }]);
    if (entries.length) entries.push(["on the critical path", { border: `1.5px solid ${INK}` }]);
    return entries;
  }

  colour(lane, row) {
    const { outcome, name } = this.trace.spans;
    if (lane.kind === "copy") return COPY;
    if (lane.kind === "pause") return PAUSES.get(lane.what) ?? styled("unused");
    return outcome[row] === this.ok ? (this.colours.get(name[row]) ?? OTHER) : ALARM;
  }

  /** Spans narrower than a cell go together if they start in the same one. */
  bundle(lane, range, cells) {
    const { start, end, busy, many } = this.trace.spans;
    const [first, last] = rowsIn(this.trace.spans, lane, range);
    const cell = last - first > cells ? (range[1] - range[0]) / cells : 0;
    const boxes = [];
    for (let row = first; row < last; ) {
      const box = { first: row, row, start: start[row], busy: 0, many: 0 };
      const isNarrow = (row) => end[row] - start[row] < cell;
      const until = isNarrow(row) ? (Math.floor(start[row] / cell) + 1) * cell : -1;
      do {
        box.busy += busy[row];
        box.many += many[row];
        row++;
      } while (row < last && start[row] < until && isNarrow(row));
      // It is coloured as the span at the middle of its busy time, which is most often the commonest.
      for (let sum = busy[box.row]; sum < box.busy / 2 && box.row < row - 1; ) sum += busy[++box.row];
      boxes.push(Object.assign(box, { last: row, end: end[row - 1] }));
    }
    return boxes;
  }

  /** Plotly's traces for a view. All the boxes of one style are one path. */
  draw(range, width, laneHeight) {
    const { lanes, spans } = this.trace;
    const pixel = (range[1] - range[0]) / width;
    const inView = lanes.map((lane) => rowsIn(spans, lane, range)).reduce((sum, [a, b]) => sum + b - a, 0);
    const cells = inView <= MOST_BOXES / 2 ? Infinity : Math.round(clamp(MOST_BOXES / lanes.length, 30, width / 3));
    const [paths, labels, marks] = [new Map(), { x: [], y: [], text: [] }, new Map()];
    const add = (groups, key, x, y) => {
      if (!groups.has(key)) groups.set(key, { x: [], y: [] });
      groups.get(key).x.push(...x);
      groups.get(key).y.push(...y);
    };
    this.boxes = lanes.map((lane) => this.bundle(lane, range, cells));
    lanes.forEach((lane, y) => {
      for (const box of this.boxes[y]) {
        if (lane.kind === "mark") {
          add(marks, lane.what, [box.start], [y]);
          continue;
        }
        const left = Math.max(box.start, range[0] - 4 * pixel);
        let right = Math.min(box.end, range[1] + 4 * pixel);
        const pixels = (right - left) / pixel;
        const isOne = box.many === 1 || lane.kind === "pause";
        // Neighbours are kept apart by a gap, and nothing is too thin to see.
        right = Math.max(right - (isOne && pixels > 3 ? 0.8 * pixel : 0), left + 0.7 * pixel);
        const share = isOne || pixels === 0 ? 1 : clamp(box.busy / (box.end - box.start), 0.1, 1);
        const [bottom, top] = [y + 0.4, y + 0.4 - 0.8 * share];
        const outline = [[left, left, right, right, null], [bottom, top, top, bottom, null]];
        add(paths, this.colour(lane, box.row), ...outline);
        if (isOne && spans.is_critical[box.row] && lane.device >= 0 && pixels > 3) add(paths, INK, ...outline);
        const letters = Math.floor((pixels - 4) / LETTER_PX);
        if (isOne && lane.kind === "run" && letters >= 4 && laneHeight >= 14) {
          labels.x.push((left + right) / 2);
          labels.y.push(y);
          labels.text.push(plain(shortened(taskName(this.trace, spans.name[box.row]), letters)));
        }
      }
    });
    const filled = ([colour, path]) => ({
      ...path, mode: "lines", fill: "toself",
      fillcolor: colour === INK ? "rgba(0,0,0,0)" : colour,
      line: { width: colour === INK ? 1.3 : 0, color: colour, simplify: false },
    });
    const marked = ([what, points]) => {
      const isDetour = ["split to fit", "paged to fit", "fell back to the CPU"].includes(what);
      const symbol = what === "eviction" ? "line-ns" : isDetour ? "diamond" : "x";
      const line = { width: +(what === "eviction"), color: ALARM };
      // A job's crash is at the very end of its run, where half of the mark would be cut off.
      return { ...points, mode: "markers", cliponaxis: false, marker: { symbol, color: ALARM, line, size: Math.min(9, laneHeight) } };
    };
    const inOrder = [...paths].sort(([a], [b]) => (a === INK) - (b === INK));
    const text = { ...labels, mode: "text", textfont: { color: "#fff", size: 10 } };
    return [...inOrder.map(filled), ...[...marks].map(marked), ...(labels.x.length <= MOST_LABELS ? [text] : [])];
  }

  /** How much of the view is drawn in bundles, in words. */
  summary() {
    const boxes = this.boxes.filter((_, y) => this.trace.lanes[y].kind === "run" && this.trace.lanes[y].device >= 0).flat();
    const runs = boxes.reduce((sum, box) => sum + box.many, 0);
    if (runs === boxes.length) return runs ? `${counted(runs, "run")} in view, each drawn by itself.` : "";
    return `${counted(runs, "run")} in view. Narrow ones are bundled, and a bundle's height is how busy it was.`;
  }

  /** The box of a lane that is nearest to a time, if one is within `reach` of it. */
  nearest(y, time, reach = Infinity) {
    const distance = (box) => Math.max(box.start - time, time - box.end, 0);
    const box = this.boxes[y].reduce((a, b) => (a && distance(a) <= distance(b) ? a : b), null);
    return box && distance(box) <= reach ? box : null;
  }

  /** The lines of a box's tip. `pixel` is in seconds. */
  describe(y, box, pixel) {
    const [lane, { spans, texts }, { row }] = [this.trace.lanes[y], this.trace, box];
    const at = `at ${box.start.toFixed(clamp(Math.ceil(-Math.log10(5 * pixel)) + 1, 3, 9))} s`;
    const when = lane.kind === "mark" ? at : `${formatSeconds(box.end - box.start)}, ${at}`;
    const task = spans.number[row] ? `${taskName(this.trace, spans.name[row])}, task ${spans.number[row]}` : "";
    const size = spans.nbytes[row] > 0 ? formatSize(spans.nbytes[row]) : "";
    if (box.many > 1 && lane.kind !== "pause") {
      const share = lane.kind === "mark" ? "" : `busy for ${formatSeconds(box.busy)}`;
      const example = lane.kind === "run" ? `such as ${task}${lane.device < 0 ? ` on ${deviceName(spans.device[row])}` : ""}` : "";
      return [`${lane.what || "run"} × ${box.many.toLocaleString("en")}`, example, `${when}, on ${lane.label}`, share];
    }
    if (lane.kind === "run") {
      const [why, outcome] = [texts[spans.why[row]], texts[spans.outcome[row]]];
      return [
        task,
        `${when}, on ${lane.device < 0 ? deviceName(spans.device[row]) : lane.label}`,
        `Why there: ${why}${WHY.has(why) ? ` (${WHY.get(why)})` : ""}`,
        size && `Arrays: ${size}`,
        outcome !== "ok" && `Did not finish: ${outcome === "oom" ? "out of memory" : outcome}`,
        spans.is_critical[row] && "On the critical path",
      ];
    }
    if (lane.kind === "copy" || lane.what === "eviction") {
      const rate = box.busy > 0 && size && `${+(spans.nbytes[row] / box.busy / 1e9).toPrecision(3)} GB/s`;
      const datum = spans.number[row] ? `data item ${spans.number[row]}` : "a task's arguments or result";
      return [`${lane.what} of ${size || "0 bytes"}`, `${when}, on ${deviceName(lane.device)}`, datum, rate];
    }
    const room = formatSize(Math.max(0, spans.room_bytes[row]));
    const needs = lane.what === "out of memory" ? this.shortage(row) : [size && `Needed ${size}, with room for ${room}`];
    return [lane.label, when, box.many > 1 && task ? `${task}, and ${box.many - 1} more` : task, ...needs];
  }

  /** The room of a run that ran out is only what the scheduler had expected, so it is not shown. */
  shortage(row) {
    const { nbytes, number, asked_bytes: asked, free_bytes: free } = this.trace.spans;
    if (!number[row]) return ["Recorded when the job ended. The card's memory gauge shows what led up to it."];
    return [
      asked[row] > 0 && `Asked for ${formatSize(asked[row])}, with ${formatSize(free[row])} free on the card`,
      asked[row] > 0 && free[row] > asked[row] && "A limit on its memory kept it from what was free",
      nbytes[row] > 1.01 * asked[row] && `Needs at least ${formatSize(nbytes[row])} in all`,
    ];
  }
}
