// Paints one frame of the timeline on its canvas.

// Each class of bar, and what the legend calls it.
const BAR_CLASSES = {
  all_reduce: "all_reduce",
  all_gather: "all_gather",
  reduce_scatter: "reduce_scatter",
  all_to_all: "all_to_all",
  message: "send, recv",
  other: "other ops",
  graph: "graph launch",
  held: "wait, sync",
  start_up: "start-up",
};
const PAGE_COLOURS = ["step", "card", "stripe", "grid", "text", "muted", "error", "on-bar"];
const PALE = 0.35;
const LEAST_BAR_WIDTH = 2;

class Painter {
  constructor(canvas, view) {
    this.pen = penOf(canvas);
    this.view = view;
    this.barHeight = view.rowHeight - (view.isCompact ? 1 : 3);
    this.ink = Object.fromEntries([...Object.keys(BAR_CLASSES), ...PAGE_COLOURS].map((name) => [name, colour(name)]));
    this.ink.end = this.ink.error;
    const tile = html("canvas", { width: 6, height: 6 }).getContext("2d");
    tile.strokeStyle = this.ink.error;
    tile.stroke(new Path2D("M-1,7L7,-1M-1,1L1,-1M5,7L7,5"));
    this.hatching = this.pen.createPattern(tile.canvas, "repeat");
  }

  frame(selected, isTimed) {
    const { view, ink } = this;
    const parts = Math.max(2, (view.width - view.gutter) / 110);
    const step = Math.max(roundStep(view.to - view.from, parts), isTimed ? 1 : 1000);
    const ticks = multiples(step, Math.max(view.from, 0), view.to);
    this.box(ink.card, 0, 0, view.width, view.height);
    for (const tick of ticks) this.box(ink.stripe, Math.round(view.x(tick)), 0, 1, view.height);
    for (const lane of view.lanes.filter((it) => view.showsLane(it))) {
      for (const row of lane.rows) this.row(row);
      this.outlines(lane, selected);
      this.names(lane);
    }
    this.ruler(ticks, (tick) => (isTimed ? instant(tick, step, view.to) : `op ${tick / 1000}`));
  }

  // Of the bars that fall on one pixel only the first is painted, so a frame's time does not grow with their number.
  row({ bars }) {
    let paintedTo = -Infinity;
    for (const bar of bars) {
      if (!this.view.showsBar(bar)) continue;
      const right = Math.floor(this.view.x(bar.end));
      if (right === paintedTo && !bar.form.is_open && right - this.view.x(bar.start) < 1) continue;
      paintedTo = right;
      this.bar(bar);
    }
  }

  // An op is pale while it waits for the last rank, and in full colour from then on.
  bar(bar) {
    const { class: kind, is_open: isOpen } = bar.form;
    const [left, top, width, height] = this.rectangle(bar);
    const isGrey = kind === "step" || kind === "held";
    const waited = isOpen ? width : clamp(this.view.x(bar.start + (bar.waiting ?? 0)) - left, 0, width - 1);
    this.pen.globalAlpha = PALE;
    this.box(this.ink[kind], left, top, waited, height);
    this.pen.globalAlpha = 1;
    this.box(this.ink[kind], left + waited, top, width - waited, height);
    if (isOpen) this.box(this.hatching, left, top, width, height);

    const isInPale = waited > width - waited;
    const from = Math.max(isInPale ? left : left + waited, this.view.gutter) + 5;
    const room = left + (isInPale ? waited : width) - from - 4;
    if (this.view.isCompact || room < 16) return;
    const texts = isOpen && isKnown(bar.form.dtype) ? [`${bar.name}, never completed`, bar.name] : [bar.name];
    const text = texts.find((it) => this.widthOf(it) <= room);
    if (!text) return;
    if (isOpen) this.box(this.ink.card, from - 3, top + 2, this.widthOf(text) + 6, height - 4);
    this.write(text, isInPale || isGrey ? this.ink.text : this.ink["on-bar"], from, top + height / 2);
  }

  outlines(lane, selected) {
    const outline = (bar, strokeStyle, lineWidth) => {
      if (!this.view.showsBar(bar)) return;
      const [left, top, width, height] = this.rectangle(bar);
      Object.assign(this.pen, { strokeStyle, lineWidth });
      this.pen.strokeRect(left - 1, top - 1, width + 2, height + 2);
    };
    const partners = selected?.meetings.length ? lane.bars.filter((bar) => meet(bar, selected)) : [];
    for (const bar of partners) outline(bar, this.ink.text, 1);
    if (selected?.lane === lane) outline(selected, this.ink.text, 2.5);
    if (lane.parting) outline(lane.parting, this.ink.error, lane.isCulprit ? 2.5 : 1.5);
  }

  names(lane) {
    const { view, ink } = this;
    const top = view.laneTop(lane);
    const middle = (row) => view.rowTop(lane, row) + (view.isCompact ? 7 : this.barHeight / 2);
    this.box(ink.card, 0, top, view.gutter, lane.height);
    this.box(ink.grid, 0, top + lane.height - 1, view.width, 1);
    if (lane.isCulprit) this.box(ink.error, 0, top, 3, lane.height - 1);
    this.write(`rank ${lane.rank}`, lane.isCulprit ? ink.error : ink.text, 8, middle(0), 600);
    if (view.isCompact) return;
    lane.rows.forEach(({ name }, row) => {
      if (name && (view.hasRowNames || row > 0)) this.write(name, ink.muted, view.hasRowNames ? 76 : 8, middle(row));
    });
  }

  ruler(ticks, label) {
    const { view, ink } = this;
    this.box(ink.card, 0, 0, view.width, RULER_HEIGHT);
    this.box(ink.grid, 0, RULER_HEIGHT - 1, view.width, 1);
    for (const tick of ticks) {
      const [x, text] = [Math.round(view.x(tick)), label(tick)];
      this.box(ink.muted, x, RULER_HEIGHT - 6, 1, 5);
      if (x + 6 + this.widthOf(text) < view.width) this.write(text, ink.muted, x + 3, RULER_HEIGHT / 2 - 1);
    }
  }

  // A bar's left, top, width and height, cut off a little beyond the view.
  rectangle(bar) {
    const { view } = this;
    const left = Math.max(view.x(bar.start), view.gutter - 4);
    const right = Math.min(view.x(bar.end), view.width + 4);
    return [left, view.rowTop(bar.lane, bar.row), Math.max(right - left - 0.5, LEAST_BAR_WIDTH), this.barHeight];
  }

  box(fillStyle, ...rectangle) {
    this.pen.fillStyle = fillStyle;
    this.pen.fillRect(...rectangle);
  }

  widthOf(text) {
    this.pen.font = canvasFont();
    return this.pen.measureText(text).width;
  }

  write(text, fillStyle, left, middle, weight) {
    Object.assign(this.pen, { fillStyle, font: canvasFont(weight), textBaseline: "middle" });
    this.pen.fillText(text, left, middle + 0.5);
  }
}
