// The timeline's card, and how its buttons, the pointer and the keyboard drive it.

const TIMELINE_HELP = "Drag to pan. Ctrl + wheel or a double click zooms. Arrow keys go from op to op.";

function keyHandlers(timeline) {
  const { view } = timeline;
  const sideways = (along) => (event) =>
    event.shiftKey ? timeline.pan((along * (view.to - view.from)) / 4) : timeline.move({ along });
  const keys = new Map([
    ["+", () => timeline.zoom(0.5)],
    ["=", () => timeline.zoom(0.5)],
    ["-", () => timeline.zoom(2)],
    ["0", () => timeline.showAll()],
    ["Escape", () => timeline.select(null)],
    ["ArrowLeft", sideways(-1)],
    ["ArrowRight", sideways(1)],
    ["ArrowUp", () => timeline.move({ down: -1 })],
    ["ArrowDown", () => timeline.move({ down: 1 })],
  ]);
  return {
    onkeydown(event) {
      if (!keys.has(event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      keys.get(event.key)(event);
    },
  };
}

function pointerHandlers(timeline) {
  const { canvas, view, data } = timeline;
  const describe = (bar) => [
    html("b", bar.name),
    data.texts[bar.form.site],
    data.is_timed && bar.end > bar.start && nanos(bar.end - bar.start),
  ];
  let drag = null;
  return {
    // A plain wheel is left to scroll through the ranks and the page.
    onwheel(event) {
      const zooms = event.ctrlKey || event.metaKey;
      if (!zooms && Math.abs(event.deltaX) <= Math.abs(event.deltaY)) return;
      event.preventDefault();
      if (zooms) timeline.zoom(Math.exp(clamp(event.deltaY, -60, 60) / 150), view.timeAt(event.offsetX));
      else timeline.pan(view.timeAt(event.deltaX) - view.timeAt(0));
    },
    onpointerdown(event) {
      if (event.button !== 0) return;
      drag = { x: event.offsetX, hasMoved: false };
      canvas.setPointerCapture(event.pointerId);
    },
    onpointermove(event) {
      if (drag && (drag.hasMoved || Math.abs(event.offsetX - drag.x) >= SLACK)) {
        timeline.pan(view.timeAt(drag.x) - view.timeAt(event.offsetX));
        drag = { x: event.offsetX, hasMoved: true };
      }
      const bar = !drag && view.barAt(event.offsetX, event.offsetY);
      canvas.style.cursor = bar ? "pointer" : "grab";
      tip(event, bar && describe(bar));
    },
    onpointerup(event) {
      if (drag && !drag.hasMoved) timeline.select(view.barAt(event.offsetX, event.offsetY));
      drag = null;
    },
    onpointercancel: () => (drag = null),
    onpointerleave: hideTip,
    ondblclick: (event) => timeline.zoom(0.25, view.timeAt(event.offsetX)),
  };
}

function timelineButtons(timeline) {
  const { lanes, view } = timeline;
  const ranks = choice(
    lanes.map((lane) => String(lane.rank)),
    0,
    (at) => timeline.visit(lanes[at].rank),
  );
  const compact = checkbox(view.isCompact, (isCompact) => {
    view.isCompact = isCompact;
    timeline.resize();
  });
  return html(
    "div",
    { class: "controls" },
    button("+", () => timeline.zoom(0.5), { "aria-label": "Zoom in" }),
    button("−", () => timeline.zoom(2), { "aria-label": "Zoom out" }),
    button("All", () => timeline.showAll()),
    button(timeline.partings.length ? "Where they part" : "Reset", () => timeline.reset()),
    lanes.length > 4 && [labelled("Go to rank", ranks), html("label", compact, "Compact")],
    timeline.span,
  );
}

function timelineLegend({ lanes, partings, data: { forms } }) {
  return legend(
    [
      ...Object.entries(BAR_CLASSES).filter(([kind]) => forms.some((form) => form.class === kind)),
      lanes.some((lane) => lane.bars.some((bar) => bar.waiting)) && ["pale", "pale: waiting for the last rank"],
      forms.some((form) => form.is_open) && ["stuck", "never completed"],
      partings.length > 0 && ["parts", "where the ranks part"],
    ].filter(Boolean),
  );
}

// Says what the page had no room for, and how to see that.
function timelineLimits(run, data) {
  const [from, to] = data.held.map((ns) => instant(ns, (data.held[1] - data.held[0]) / 100 || 1, data.held[1]));
  const held = present([
    data.ranks.length < run.world_size &&
      `${data.ranks.length} of ${count(run.world_size, "rank")}, with those to blame and the latest among them`,
    !data.is_whole && (data.is_timed ? `the time from ${from} to ${to}` : "some of the ops"),
  ]);
  return (
    held.length > 0 &&
    html(
      "p",
      { class: "note", id: "left-out" },
      `To stay small, the page holds ${held.join(", and ")}. `,
      code(command("dashboard", run, "--steps A..B -o page.html")),
      " shows other steps, and ",
      code(command("export", run, "--format perfetto -o trace.pftrace")),
      " all of it.",
    )
  );
}

function timelineCard(run, timeline) {
  const { data, lanes } = timeline;
  if (!lanes.some((lane) => lane.bars.length))
    return section("timeline", "Timeline", null, empty("The trace holds no ops."));
  fill(timeline.canvas, { ...keyHandlers(timeline), ...pointerHandlers(timeline) });
  return section(
    "timeline",
    "Timeline",
    TIMELINE_HELP,
    timelineButtons(timeline),
    drawn(html("div", { class: "frame" }, timeline.scroller), () => timeline.resize()),
    timelineLegend(timeline),
    timeline.inspector,
    !data.is_timed && note("The trace has no times, so each rank's ops stand in their order."),
    timelineLimits(run, data),
  );
}
