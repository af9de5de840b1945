// One figure holds the lanes and the panels, so that they share an axis of time.
"use strict";

const MARGIN = { t: 24, r: 16, b: 24, pad: 2, autoexpand: false };
const [PANEL_PX, HEADING_PX, CARDS_AT_A_TIME, CLOSEST_S] = [44, 26, 4, 1e-7];
/** Panels narrower than this have their headings on two lines, from the page's edge. */
const [NARROW_PX, NARROW_HEADING_PX] = [660, 48];

class Timeline {
  constructor(plot) {
    this.plot = plot;
    addTips(plot, "Timeline", this.describe.bind(this), this.move.bind(this));
    plot.addEventListener("pointerdown", (event) => (this.isTouched = event.pointerType === "touch"), true);
    plot.addEventListener("wheel", (event) => this.onWheel(event), { passive: false });
    byId("controls").onclick = (event) => this.onKey(event.target.dataset.key);
    byId("card-choice").onchange = () => this.arrange();
    addEventListener("resize", () => {
      showTip(null);
      if (this.trace) this.arrange();
    });
    addEventListener("keydown", (event) => {
      const isOurs = !(event.ctrlKey || event.metaKey || event.altKey || event.target.closest("select"));
      if (isOurs) this.onKey(event.key.toLowerCase());
    });
  }

  async show(trace) {
    Object.assign(this, { trace, lanes: new Lanes(trace), whole: [0, trace.seconds || 1] });
    this.range = this.whole;
    /** For the keyboard: a lane, or past those a panel; and a time. */
    this.cursor = { row: 0, time: 0 };
    this.cards = Object.keys(trace.gpus).map(Number);
    const options = this.cards.flatMap((device, index) => {
      const last = this.cards.slice(index, index + CARDS_AT_A_TIME).at(-1);
      const text = `Use and memory of ${deviceName(device)} to ${deviceName(last)}`;
      return index % CARDS_AT_A_TIME ? [] : [new Option(text, index)];
    });
    byId("card-choice").replaceChildren(...options);
    byId("card-choice").hidden = options.length < 2;
    byId("notes").replaceChildren(...trace.notes.map((note) => element("p", note, "caveat")));
    fillKey(byId("timeline-key"), this.lanes.key());
    await this.arrange();
  }

  /** Heights are in pixels from the top of the plotting area. */
  async arrange() {
    const { lanes } = this.trace;
    const first = Number(byId("card-choice").value);
    this.panels = Panel.all(this.trace, this.cards.slice(first, first + CARDS_AT_A_TIME));
    this.laneHeight = clamp(Math.floor(640 / lanes.length), 11, lanes.length > 12 ? 17 : 22);
    this.lanesHeight = lanes.length * this.laneHeight;
    this.left = Math.max(76, ...lanes.map((lane) => 14 + 5.8 * lane.label.length));
    this.plot.hidden = !(lanes.length || this.panels.length);
    this.isNarrow = this.width < NARROW_PX;
    this.headingHeight = this.isNarrow ? NARROW_HEADING_PX : HEADING_PX;
    this.panelHeight = this.headingHeight + PANEL_PX * (lanes.length > 3 ? 1 : 2);
    this.height = this.lanesHeight + this.panels.length * this.panelHeight;
    await this.draw();
  }

  get width() {
    return Math.max(50, this.plot.clientWidth - this.left - MARGIN.r);
  }

  async draw() {
    if (!this.height) {
      byId("detail").textContent = "The trace has no tasks and too few samples to draw.";
      return;
    }
    const { range, height, panels, trace: { lanes } } = this;
    const domain = (top, bottom) => [Math.max(0, 1 - bottom / height), 1 - top / height];
    const layout = baseLayout({
      width: this.plot.clientWidth, height: height + MARGIN.t + MARGIN.b,
      margin: { ...MARGIN, l: this.left }, hovermode: false, dragmode: "zoom", annotations: [], shapes: [],
    });
    const plots = [];
    if (lanes.length) {
      layout.xaxis = timeAxis(range, { side: "top", anchor: "y" });
      layout.yaxis = {
        type: "linear", domain: domain(0, this.lanesHeight), range: [lanes.length - 0.5, -0.5], fixedrange: true,
        tickvals: lanes.map((_, y) => y), ticktext: lanes.map((lane) => lane.label), showgrid: false, zeroline: false,
        tickfont: { size: Math.min(11, this.laneHeight - 1), color: INK },
      };
      layout.shapes = lanes.flatMap((lane, y) => (y && lane.device !== lanes[y - 1].device ? [{
        type: "line", xref: "paper", x0: 0, x1: 1, y0: y - 0.5, y1: y - 0.5, line: { width: 1, color: "#c5ced8" },
      }] : []));
      plots.push({ x: [], y: [] }, ...this.lanes.draw(range, this.width, this.laneHeight));
    }
    panels.forEach((panel, index) => {
      const [top, number] = [this.lanesHeight + index * this.panelHeight, index + 2];
      const own = domain(top + this.headingHeight, top + this.panelHeight);
      layout[`yaxis${number}`] = { ...panel.axis(), domain: own, anchor: "x2" };
      layout.xaxis2 = timeAxis(range, { anchor: `y${number}`, ...(lanes.length && { matches: "x" }) });
      layout.annotations.push({
        text: panel.heading(this.isNarrow), showarrow: false, font: { color: INK }, align: "left",
        ...(this.isNarrow && { xshift: -this.left, yshift: 4 }),
        xref: "paper", yref: "paper", x: 0, y: own[1], xanchor: "left", yanchor: "bottom",
      });
      plots.push(...panel.draw(range).map((plot) => ({ ...plot, xaxis: "x2", yaxis: `y${number}` })));
    });
    const isNew = !this.plot.on;
    await Plotly.react(this.plot, plots, layout, CONFIG);
    if (isNew) {
      // Plotly takes any two quick taps for a double click, even those on different tasks.
      this.plot.on("plotly_doubleclick", () => this.isTouched || this.zoom(this.whole));
      this.plot.on("plotly_relayout", (changes) => {
        if (!Object.keys(changes).length) return; // One follows each double click.
        const { xaxis, xaxis2 } = this.plot.layout;
        this.zoom((this.trace.lanes.length ? xaxis : xaxis2).range);
      });
    }
    const hasRuns = lanes.some((lane) => lane.kind === "run");
    byId("detail").textContent = hasRuns ? this.lanes.summary() : "No task ran in this trace. It has only sampled use.";
  }

  /** Zooms that come faster than they can be drawn are drawn once. */
  zoom([from, to]) {
    const length = clamp(to - from, Math.min(CLOSEST_S, this.whole[1]), this.whole[1]);
    const start = clamp((from + to - length) / 2, 0, this.whole[1] - length);
    this.range = [start, start + length];
    showTip(null);
    this.drawing ??= new Promise(requestAnimationFrame).then(() => {
      this.drawing = null;
      return this.draw();
    });
    return this.drawing;
  }

  scale(factor, about = (this.range[0] + this.range[1]) / 2) {
    this.zoom(this.range.map((time) => about + (time - about) * factor));
  }

  pan(share) {
    this.zoom(this.range.map((time) => time + share * (this.range[1] - this.range[0])));
  }

  onKey(key) {
    if (key === "w" || key === "s") this.scale(key === "w" ? 0.5 : 2);
    else if (key === "a" || key === "d") this.pan(key === "a" ? -0.3 : 0.3);
    else if (key === "0") this.zoom(this.whole);
  }

  /** The plain wheel is left to scroll the page. */
  onWheel(event) {
    if (event.ctrlKey || event.metaKey) this.scale(2 ** clamp(event.deltaY / 100, -1, 1), this.timeAt(event.clientX - this.plot.getBoundingClientRect().left));
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) this.pan(event.deltaX / this.width);
    else return;
    event.preventDefault();
  }

  /** In seconds. */
  get pixel() {
    return (this.range[1] - this.range[0]) / this.width;
  }

  timeAt(x) {
    return this.range[0] + (x - this.left) * this.pixel;
  }

  describe(x, fromTop, reach) {
    const [time, y] = [this.timeAt(x), fromTop - MARGIN.t];
    if (this.drawing || time < this.range[0] || time > this.range[1] || y < 0 || y >= this.height) return null;
    if (y >= this.lanesHeight) return this.panels[Math.floor((y - this.lanesHeight) / this.panelHeight)].describe(time);
    const lane = Math.floor(y / this.laneHeight);
    const box = this.lanes.nearest(lane, time, reach * this.pixel);
    return box && this.lanes.describe(lane, box, this.pixel);
  }

  move(across, down) {
    if (this.drawing) return null;
    const [{ cursor, range, panels }, { lanes }] = [this, this.trace];
    const row = (cursor.row = clamp(cursor.row + down, 0, lanes.length + panels.length - 1));
    const placed = (lines, time, y) => {
      cursor.time = clamp(time, range[0] + this.pixel, range[1]);
      return { lines, x: this.left + (cursor.time - range[0]) / this.pixel, y: MARGIN.t + y };
    };
    if (row >= lanes.length) {
      const index = row - lanes.length;
      const time = clamp(cursor.time + (across * (range[1] - range[0])) / 50, range[0] + this.pixel, range[1]);
      return placed(panels[index].describe(time), time, this.lanesHeight + (index + 0.65) * this.panelHeight);
    }
    const [boxes, y] = [this.lanes.boxes[row], (row + 0.5) * this.laneHeight];
    if (!boxes.length) return placed([lanes[row].label, "Nothing in view"], cursor.time, y);
    // Marks may share a time, so the box itself is kept for as long as it is drawn.
    const from = boxes.indexOf(boxes.includes(cursor.box) ? cursor.box : this.lanes.nearest(row, cursor.time));
    const box = (cursor.box = boxes[clamp(from + across, 0, boxes.length - 1)]);
    const middle = (Math.max(box.start, range[0]) + Math.min(box.end, range[1])) / 2;
    return placed(this.lanes.describe(row, box, this.pixel), middle, y);
  }
}
