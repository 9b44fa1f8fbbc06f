//! Predicts each number of a row from the block's earlier rows. The writer and the reader both run this code.

use rustc_hash::FxHashMap;

use crate::{OpKey, Record};

/// In the order in which a block holds them.
#[derive(Clone, Copy)]
pub(super) enum Column {
    Template,
    CallTime,
    ReturnTime,
    OutcomeTime,
    Seq,
    Id,
    Address,
    Size,
    Split,
    Done,
    Duration,
    Queued,
    Stalled,
    Reached,
    Mark,
    MarkTime,
    Lag,
}

pub(super) const COLUMNS: usize = Column::Lag as usize + 1;

/// How many `done` rows are kept for the `waited` rows that follow them.
const COMPLETIONS: usize = 64;

/// One direction of coding. A writer stores how far `actual` is from `predicted`. A reader has no `actual`, and adds
/// what was stored to `predicted`. Both return the actual number.
pub(super) trait Coder {
    fn number(&mut self, column: Column, predicted: u64, actual: u64) -> u64;

    /// For a number that only a writer can work out.
    fn derived(&mut self, column: Column, predicted: u64, actual: impl FnOnce() -> u64) -> u64;

    /// Splits that are multiples of `unit`, and each predicted to be `middle` of those.
    fn splits(&mut self, unit: u64, middle: u64, splits: &mut [u64]);
}

/// Which values a template's rows have. Each flag says that an optional field is there.
#[derive(Clone, Copy)]
pub(super) enum Layout {
    Op {
        in_addr: bool,
        out_addr: bool,
    },
    Wait,
    Return,
    Step,
    Done {
        done_ns: bool,
        duration_ns: bool,
        queued_ns: bool,
        launch: bool,
    },
    Waited {
        reached_ns: bool,
    },
    Reached,
    Event,
    HostSync {
        event: bool,
    },
    GroupCall,
    Compute,
    GraphLaunch,
    Stack,
    /// A record type from a later release, whose values are in later columns.
    Unknown,
}

/// What a template says of its rows' numbers.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub layout: Layout,
    pub is_timed: bool,
    /// These follow from the layout. Testing them takes branches, which processors predict better than a jump table.
    is_return: bool,
    is_outcome: bool,
    /// How many values a row has.
    pub values: u32,
    key: Option<OpKey>,
    in_splits: u32,
    has_counts: [bool; 2],
}

impl Shape {
    pub fn unknown(is_timed: bool) -> Self {
        Self::new(Layout::Unknown, is_timed, 0, None)
    }

    fn new(layout: Layout, is_timed: bool, values: u32, key: Option<OpKey>) -> Self {
        let is_return = matches!(layout, Layout::Return);
        let is_outcome = matches!(layout, Layout::Done { .. } | Layout::Waited { .. } | Layout::Reached);
        Self { layout, is_timed, is_return, is_outcome, values, key, in_splits: 0, has_counts: [false; 2] }
    }

    /// `None` for a record that is never a row.
    #[inline]
    pub fn of(record: &Record, is_timed: bool) -> Option<Self> {
        let shape = |layout, values, key| Self::new(layout, is_timed, values, key);
        Some(match record {
            Record::Op(op) => {
                let layout = Layout::Op { in_addr: op.in_addr.is_some(), out_addr: op.out_addr.is_some() };
                let (in_splits, out_splits) = (op.in_splits.len() as u32, op.out_splits.len() as u32);
                let values = if in_splits + out_splits == 0 { 3 } else { 5 + in_splits + out_splits };
                let has_counts = [op.in_count.is_some(), op.out_count.is_some()];
                Self { in_splits, has_counts, ..shape(layout, values, Some(op.key)) }
            }
            Record::Done(it) => {
                let [done_ns, duration_ns, queued_ns, launch] =
                    [it.done_ns, it.duration_ns, it.queued_ns, it.launch].map(|field| field.is_some());
                shape(Layout::Done { done_ns, duration_ns, queued_ns, launch }, 5, it.key)
            }
            Record::Wait(wait) => shape(Layout::Wait, 1, wait.key),
            Record::Waited(it) => shape(Layout::Waited { reached_ns: it.reached_ns.is_some() }, 3, it.key),
            Record::Return(_) => shape(Layout::Return, 0, None),
            Record::Step(_) => shape(Layout::Step, 0, None),
            Record::GraphLaunch(_) => shape(Layout::GraphLaunch, 0, None),
            Record::Reached(_) => shape(Layout::Reached, 2, None),
            Record::EventRecord(_) | Record::StreamWait(_) => shape(Layout::Event, 1, None),
            Record::HostSync(sync) => shape(Layout::HostSync { event: sync.event.is_some() }, 1, None),
            Record::NewGroup(_) | Record::DestroyGroup(_) => shape(Layout::GroupCall, 1, None),
            Record::Compute(_) => shape(Layout::Compute, 1, None),
            Record::Stack(_) => shape(Layout::Stack, 1, None),
            _ => return None,
        })
    }
}

/// A template, and what its last row had.
struct Template {
    shape: Shape,
    /// Its place in `Predictor::counters`, if it has a key.
    counter: u32,
    /// The time from the timed row before, and the time to the `return` after.
    gap: u64,
    return_gap: u64,
    last: [u64; 4],
}

pub(super) struct Predictor {
    templates: Vec<Template>,
    /// For each counter of keys, the last `seq` of an op, a wait, a `done` and a `waited`.
    counters: Vec<[u64; 4]>,
    counter_ids: FxHashMap<(u32, bool), u32>,
    /// What the first timed row adds to `now`, apart from its gap.
    start: u64,
    /// The time of the last timed row, and the template of the last timed call.
    now: u64,
    last_call: usize,
    completions: [u64; COMPLETIONS],
    /// The times of the calls that a `reached` can speak of, the place of the last that one did, and when that was.
    marks: Vec<u64>,
    last_mark: u64,
    last_reached: u64,
}

impl Default for Predictor {
    fn default() -> Self {
        let (templates, counters, counter_ids, marks) = Default::default();
        let completions = [0; COMPLETIONS];
        Self {
            templates,
            counters,
            counter_ids,
            start: 0,
            now: 0,
            last_call: 0,
            completions,
            marks,
            last_mark: 0,
            last_reached: 0,
        }
    }
}

impl Predictor {
    /// Begins a block.
    pub fn reset(&mut self) {
        self.templates.clear();
        self.counters.clear();
        self.counter_ids.clear();
        self.marks.clear();
        self.completions = [0; COMPLETIONS];
        (self.start, self.now, self.last_call, self.last_mark, self.last_reached) = Default::default();
    }

    /// Sets the time from which the first timed row counts.
    pub fn start_at(&mut self, t_ns: u64) {
        self.start = t_ns;
    }

    /// Returns the template's number.
    #[inline]
    pub fn add(&mut self, shape: Shape) -> usize {
        let counter = shape.key.map_or(u32::MAX, |key| {
            *self.counter_ids.entry((key.pg_id.0, key.is_p2p)).or_insert_with(|| {
                self.counters.push([0; 4]);
                self.counters.len() as u32 - 1
            })
        });
        self.templates.push(Template { shape, counter, gap: 0, return_gap: 0, last: [0; 4] });
        self.templates.len() - 1
    }

    /// Codes a row's time and its values. Returns the time.
    #[inline(always)]
    pub fn row(&mut self, coder: &mut impl Coder, number: usize, t_ns: u64, values: &mut [u64]) -> Option<u64> {
        let Shape { is_timed, is_return, is_outcome, .. } = self.templates[number].shape;
        let mut time = |this: &mut Self, column| {
            if is_timed {
                this.now = this.now.wrapping_add(std::mem::take(&mut this.start));
                let gap = match column {
                    Column::ReturnTime => &mut this.templates[this.last_call].return_gap,
                    _ => &mut this.templates[number].gap,
                };
                *gap = coder.number(column, *gap, t_ns.wrapping_sub(this.now));
                this.now = this.now.wrapping_add(*gap);
                if matches!(column, Column::CallTime) {
                    this.last_call = number;
                }
            }
        };
        if is_return {
            time(self, Column::ReturnTime);
        } else if is_outcome {
            time(self, Column::OutcomeTime);
            self.of_outcome(coder, number, values);
        } else {
            time(self, Column::CallTime);
            self.of_call(coder, number, values);
        }
        is_timed.then_some(self.now)
    }

    #[inline(always)]
    fn of_call(&mut self, coder: &mut impl Coder, number: usize, values: &mut [u64]) {
        let Template { shape, counter, last, .. } = &mut self.templates[number];
        let seqs = self.counters.get_mut(*counter as usize);
        match shape.layout {
            Layout::Op { in_addr, out_addr } => {
                values[0] = seq(coder, seqs, 0, values[0]);
                values[1] = again(coder, in_addr, Column::Address, &mut last[0], values[1]);
                values[2] = again(coder, out_addr, Column::Address, &mut last[1], values[2]);
                if shape.values > 3 {
                    splits(coder, shape, &mut values[3..shape.values as usize]);
                }
            }
            Layout::Wait => values[0] = seq(coder, seqs, 1, values[0]),
            _ => self.of_other_call(coder, number, values),
        }
    }

    #[inline(never)]
    fn of_other_call(&mut self, coder: &mut impl Coder, number: usize, values: &mut [u64]) {
        let Template { shape, last, .. } = &mut self.templates[number];
        if matches!(shape.layout, Layout::Step | Layout::Event) {
            self.marks.push(self.now);
        }
        let (is_there, column) = match shape.layout {
            Layout::Event | Layout::GroupCall | Layout::Stack => (true, Column::Id),
            Layout::HostSync { event } => (event, Column::Id),
            Layout::Compute => (true, Column::Duration),
            _ => return,
        };
        values[0] = again(coder, is_there, column, &mut last[0], values[0]);
    }

    #[inline(always)]
    fn of_outcome(&mut self, coder: &mut impl Coder, number: usize, values: &mut [u64]) {
        let Template { shape, counter, last, .. } = &mut self.templates[number];
        let seqs = self.counters.get_mut(*counter as usize);
        let completion = |seq: u64| (seq as usize).wrapping_add(*counter as usize * 7) % COMPLETIONS;
        match shape.layout {
            Layout::Done { done_ns, duration_ns, queued_ns, launch } => {
                values[0] = seq(coder, seqs, 2, values[0]);
                let ago = again(coder, done_ns, Column::Done, &mut last[0], self.now.wrapping_sub(values[1]));
                values[1] = if done_ns { self.now.wrapping_sub(ago) } else { 0 };
                values[2] = again(coder, duration_ns, Column::Duration, &mut last[1], values[2]);
                values[3] = again(coder, queued_ns, Column::Queued, &mut last[2], values[3]);
                values[4] = again(coder, launch, Column::Id, &mut last[3], values[4]);
                self.completions[completion(values[0])] = self.now.wrapping_sub(ago);
            }
            Layout::Waited { reached_ns } => {
                values[0] = seq(coder, seqs, 3, values[0]);
                values[1] = again(coder, true, Column::Stalled, &mut last[0], values[1]);
                // A stream that stood still went on when the op completed.
                let predicted = self.completions[completion(values[0])].wrapping_sub(values[1]);
                values[2] = if reached_ns { coder.number(Column::Reached, predicted, values[2]) } else { 0 };
            }
            _ => {
                let place = || self.marks.partition_point(|&mark| mark < values[0]) as u64;
                self.last_mark = coder.derived(Column::Mark, self.last_mark, place);
                let mark = self.marks.get(self.last_mark as usize).copied().unwrap_or(self.now);
                values[0] = coder.number(Column::MarkTime, mark, values[0]);
                // A busy stream gets to many calls at once, and an idle one to each as it is made.
                values[1] = coder.number(Column::Lag, self.last_reached.saturating_sub(values[0]), values[1]);
                self.last_reached = values[0].wrapping_add(values[1]);
            }
        }
    }
}

/// A key's `seq`, which is predicted to follow the last that its counter had in a record of this type.
#[inline(always)]
fn seq(coder: &mut impl Coder, seqs: Option<&mut [u64; 4]>, of_type: usize, actual: u64) -> u64 {
    let Some(seqs) = seqs else { return 0 };
    seqs[of_type] = coder.number(Column::Seq, seqs[of_type].wrapping_add(1), actual);
    seqs[of_type]
}

/// A value that is predicted to be what it was in the template's last row.
#[inline(always)]
fn again(coder: &mut impl Coder, is_there: bool, column: Column, last: &mut u64, actual: u64) -> u64 {
    if is_there {
        *last = coder.number(column, *last, actual);
    }
    *last
}

/// `values` are an op's two counts and then its splits. Splits are tokens times a hidden size, so they have a unit.
#[inline(never)]
fn splits(coder: &mut impl Coder, shape: &Shape, values: &mut [u64]) {
    let (counts, splits) = values.split_at_mut(2);
    let sides = <[_; 2]>::from(splits.split_at_mut(shape.in_splits as usize));
    let sum = |splits: &[u64]| splits.iter().fold(0, |sum: u64, &split| sum.wrapping_add(split));
    for ((splits, count), has_count) in sides.into_iter().zip(counts).zip(shape.has_counts) {
        if !splits.is_empty() {
            let unit = coder.derived(Column::Size, 0, || common_factor(splits.iter().copied()).max(1));
            let middle = coder.derived(Column::Size, 0, || sum(splits) / unit / splits.len() as u64);
            coder.splits(unit, middle, splits);
        }
        *count = if has_count { coder.number(Column::Size, sum(splits), *count) } else { 0 };
    }
}

/// The greatest common divisor, or 0 if all are 0.
pub(super) fn common_factor(numbers: impl Iterator<Item = u64>) -> u64 {
    let mut factor = 0;
    for mut number in numbers.filter(|&number| number != 0) {
        while factor != 0 {
            (number, factor) = (factor, number % factor);
        }
        factor = number;
        if factor == 1 {
            break;
        }
    }
    factor
}
