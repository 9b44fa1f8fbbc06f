// The timeline's bars: unpacked into a lane for each rank, and placed in the part of them that is in view.

const RULER_HEIGHT = 24;
// How many pixels a click may miss a bar by.
const SLACK = 4;

function unpackLanes({ ranks, forms, texts }) {
  return ranks.map((packed) => {
    const rows = packed.rows.map((name) => ({ name: texts[name], bars: [] }));
    const lane = { rank: packed.rank, host: texts[packed.host], isCulprit: packed.is_culprit, rows };
    let start = 0;
    lane.bars = packed.bars.map((numbers) => {
      const [formId, row, after, length, seq, waiting, transfer, lastRank, stalled, ...meetings] = numbers;
      const form = forms[formId];
      const name = form.class === "step" ? `step ${seq}` : texts[form.name];
      start += after;
      const end = start + length;
      const bar = { lane, form, name, row, start, end, seq, waiting, transfer, lastRank, stalled, meetings };
      rows[row].bars.push(bar);
      return bar;
    });
    lane.parting = lane.bars[packed.parting];
    return lane;
  });
}

// Whether two bars are the same collective or message.
const meet = (a, b) => a.meetings.some((meeting) => b.meetings.includes(meeting));

// What is in view, and where on the canvas that puts a time or a row.
class Viewport {
  from = 0;
  to = 1;
  width = 0;
  height = 0;
  scrolled = 0;

  constructor(lanes) {
    this.lanes = lanes;
    this.isCompact = lanes.length > 12;
  }

  get rowHeight() {
    return this.isCompact ? 5 : 19;
  }

  // The width of the names on the left.
  get gutter() {
    return this.hasRowNames ? 144 : 72;
  }

  get hasRowNames() {
    return !this.isCompact && this.width >= 560;
  }

  // Gives each lane its top and height, and returns the height of the whole.
  layOut() {
    let top = RULER_HEIGHT;
    for (const lane of this.lanes) {
      lane.top = top;
      lane.height = Math.max(lane.rows.length * this.rowHeight, 14) + (this.isCompact ? 4 : 10);
      top += lane.height;
    }
    return top;
  }

  x(ns) {
    return this.gutter + ((ns - this.from) / (this.to - this.from)) * (this.width - this.gutter);
  }

  timeAt(x) {
    return scale([this.gutter, this.width], [this.from, this.to])(x);
  }

  laneTop(lane) {
    return lane.top - this.scrolled;
  }

  rowTop(lane, row) {
    return this.laneTop(lane) + (this.isCompact ? 2 : 6) + row * this.rowHeight;
  }

  showsLane(lane) {
    return this.laneTop(lane) + lane.height > RULER_HEIGHT && this.laneTop(lane) < this.height;
  }

  showsBar(bar) {
    return bar.end >= this.from && bar.start <= this.to;
  }

  barAt(x, y) {
    const lane = this.lanes.findLast((it) => this.laneTop(it) <= y);
    if (!lane || y < RULER_HEIGHT || x < this.gutter) return null;
    const row = lane.rows[Math.floor((y - this.rowTop(lane, 0)) / this.rowHeight)];
    const distance = (bar) => Math.max(this.x(bar.start) - x, x - this.x(bar.end), 0);
    const length = (bar) => bar.end - bar.start;
    const near = row?.bars.filter((bar) => distance(bar) < SLACK);
    return near?.sort((a, b) => distance(a) - distance(b) || length(a) - length(b))[0];
  }
}
