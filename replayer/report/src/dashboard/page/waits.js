// The graph of who waits for whom. The cause is in the top row, and each further row waits for one above it.

function waitArrow(from, to, frame) {
  const [a, b] = [from, to].map((node) => {
    const { left, top, width, height } = node.getBoundingClientRect();
    return { x: left - frame.left + width / 2, top: top - frame.top, bottom: top - frame.top + height };
  });
  if (a.top > b.bottom || b.top > a.bottom) {
    const [start, end, shift] = a.top > b.top ? [a.top, b.bottom + 3, 0] : [a.bottom, b.top - 3, 24];
    const [x1, x2, middle] = [a.x + shift, b.x + shift + clamp((a.x - b.x) / 6, -50, 50), (start + end) / 2];
    return `M${x1},${start}C${x1},${middle} ${x2},${middle} ${x2},${end}`;
  }
  // Within a row, waits to the right arch over it, and those to the left under it.
  const [start, end, bend] = a.x < b.x ? [a.top, b.top - 3, -28] : [a.bottom, b.bottom + 3, 28];
  const side = Math.sign(b.x - a.x) * 24;
  return `M${a.x + side},${start}C${a.x + side},${start + bend} ${b.x - side},${end + bend} ${b.x - side},${end}`;
}

function waitGraph({ nodes, edges }, run) {
  if (!nodes.shown.length) return null;
  const awaited = (at) =>
    edges
      .filter(([from]) => from === at)
      .map(([, to]) => nodes.shown[to].ranks)
      .join("; ");
  const boxes = nodes.shown.map((node, at) =>
    html(
      "div",
      { class: `node ${node.is_culprit ? "culprit" : ""}`, title: node.ranks },
      html("b", node.ranks),
      node.count > 8 && html("small", count(node.count, "rank")),
      html("div", node.doing),
      html("small", [node.groups, node.site].filter(Boolean).join(" · ")),
      node.is_culprit && badge("error", "to blame"),
      awaited(at) && html("span", { class: "unseen" }, `waits for ${awaited(at)}`),
    ),
  );
  const depths = [...new Set(nodes.shown.map((node) => node.depth))];
  const rows = depths.map((depth) =>
    html(
      "div",
      { class: "level" },
      boxes.filter((_, at) => nodes.shown[at].depth === depth),
    ),
  );
  const arrows = svg("svg", { "aria-hidden": "true" });
  const graph = html("div", { class: "waits" }, rows, arrows);
  const head = { id: "head", viewBox: "0 0 10 10", refX: 8, refY: 5, markerWidth: 6, markerHeight: 6, orient: "auto" };
  drawn(graph, () => {
    const frame = graph.getBoundingClientRect();
    const arrow = ([from, to]) =>
      svg("path", { class: "arrow", d: waitArrow(boxes[from], boxes[to], frame), "marker-end": "url(#head)" });
    put(arrows, svg("marker", head, svg("path", { d: "M0,0L10,5L0,10z" })), edges.map(arrow));
  });
  return html(
    "figure",
    { id: "waits" },
    caption("Who waits for whom", "at the end; an arrow points to those awaited"),
    html("div", { class: "scrolls", tabindex: 0 }, graph),
    leftOut(nodes, "node", command("check", run)),
  );
}
