// The timeline's state: the stretch of time and the ranks in view, and the bar that is chosen.

const MAX_HEIGHT = 500;
const LEAST_SPAN_NS = 2000;

const opsOf = (lane) => lane?.bars.filter((bar) => bar.form.class !== "step" && bar.form.class !== "held") ?? [];
const nearest = (lane, ns) => opsOf(lane).sort((a, b) => Math.abs(a.start - ns) - Math.abs(b.start - ns))[0];

class Timeline {
  selected = null;
  canvas = html("canvas", { tabindex: 0, role: "application", "aria-label": "Timeline" });
  // The canvas only has what is in view. This makes up the height of the other ranks.
  spacer = html("div");
  scroller = html("div", { class: "lanes", tabindex: -1, onscroll: () => this.paint() }, this.canvas, this.spacer);
  span = html("span", { class: "muted", id: "span" });
  inspector = html("div", { id: "inspector", "aria-live": "polite" });

  constructor(data) {
    this.data = data;
    this.lanes = unpackLanes(data);
    this.view = new Viewport(this.lanes);
    const margin = Math.max((data.held[1] - data.held[0]) * 0.01, 100);
    this.limits = [data.held[0] - margin, data.held[1] + margin];
    // The culprits' come first.
    this.partings = present(this.lanes.map((lane) => lane.parting)).sort((a, b) => b.lane.isCulprit - a.lane.isCulprit);
    this.reset();
  }

  get middle() {
    return (this.view.from + this.view.to) / 2;
  }

  // Goes to where the ranks part, or else to a usual step.
  reset() {
    const { view, held } = this.data;
    this.frame(...(view[1] > view[0] ? view : held));
    this.select(this.partings.find((bar) => this.view.showsBar(bar)));
  }

  paint() {
    const { view, data } = this;
    if (!view.width) return;
    view.scrolled = this.scroller.scrollTop;
    new Painter(this.canvas, view).frame(this.selected, data.is_timed);
    this.span.textContent = data.is_timed ? `${nanos(view.to - view.from)} in view` : "";
  }

  resize() {
    const { view } = this;
    const whole = view.layOut();
    // A little more is better shown than scrolled to.
    view.height = whole > MAX_HEIGHT * 1.3 ? MAX_HEIGHT : whole;
    this.scroller.style.height = `${view.height}px`;
    this.spacer.style.height = `${whole - view.height}px`;
    view.width = this.scroller.clientWidth;
    sizeCanvas(this.canvas, view.width, view.height);
    this.reveal(this.selected?.lane);
  }

  show(from, to) {
    const { view } = this;
    const [first, last] = this.limits;
    const length = Math.min(Math.max(to - from, LEAST_SPAN_NS), last - first);
    view.from = clamp((from + to - length) / 2, first, last - length);
    view.to = view.from + length;
    this.paint();
  }

  showAll() {
    this.show(...this.limits);
  }

  frame(from, to) {
    const margin = (to - from) * 0.02;
    this.show(from - margin, to + margin);
  }

  pan(ns) {
    this.show(this.view.from + ns, this.view.to + ns);
  }

  // The time `at` stays where it is. By default that is the chosen bar's.
  zoom(factor, at) {
    const { view, selected } = this;
    at ??= selected && view.showsBar(selected) ? Math.max(selected.start, view.from) : this.middle;
    this.show(at - (at - view.from) * factor, at + (view.to - at) * factor);
  }

  reveal(lane) {
    const { scroller, view } = this;
    const top = lane && lane.top - scroller.scrollTop;
    if (lane && (top < RULER_HEIGHT || top + lane.height > view.height)) {
      scroller.scrollTop = lane.top - Math.max(RULER_HEIGHT, (view.height - lane.height) / 2);
    }
    this.paint();
  }

  select(bar) {
    this.selected = bar;
    put(this.inspector, inspect(bar, this.data));
    if (bar && !this.view.showsBar(bar)) this.pan(bar.start - this.middle);
    this.reveal(bar?.lane);
  }

  // Chooses the next op of the rank, or the same op on the next rank. Both go backwards with -1.
  move({ along = 0, down = 0 }) {
    const { lanes, view, selected: bar } = this;
    if (!bar) {
      const ops = lanes.filter((lane) => view.showsLane(lane)).flatMap(opsOf);
      return this.select(ops.find((it) => view.showsBar(it)));
    }
    const lane = lanes[lanes.indexOf(bar.lane) + down];
    const ops = opsOf(lane);
    const same = ops.find((it) => (down ? meet(it, bar) : it === bar));
    this.select((same ? ops[ops.indexOf(same) + along] : nearest(lane, bar.start)) ?? bar);
  }

  // Brings a rank into view, and a step of it if one is given. Says whether the page holds that step.
  visit(rank, step) {
    const lane = this.lanes.find((it) => it.rank === rank);
    const bar = lane?.bars.find((it) => it.form.class === "step" && it.seq === step);
    if (bar) this.frame(bar.start, bar.end);
    if (bar || !isKnown(step)) this.select(bar ?? nearest(lane, this.middle) ?? lane.bars[0]);
    return Boolean(bar);
  }
}
