//! The times of each matched op over all its ranks, as columns.

use std::ops::Range;

use commtrace_model::{Clocks, Job, Plan, Sequence, Span, Spans, Table};
use commtrace_schemas::{OpKind, Rank};
use rayon::prelude::*;

use crate::intervals::Intervals;
use crate::start_up;

/// How many ops' spans are held at a time.
const BATCH_OPS: usize = 1 << 15;
/// A large group has so many matched ops in a batch all the same, since each rank's are stored together.
const LEAST_BATCH: usize = 8;
/// Keeps a time of either sign in a column's range.
const ORIGIN: i64 = 1 << 62;

/// Of a matched op in which it is known when each rank was ready. Those times are on rank 0's clock.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MatchedOpTime {
    pub last_ready_ns: i64,
    pub last_rank: Rank,
    /// How long after the rank before it that one was ready, and after the median rank. Of two, that is the first.
    pub lag_ns: u64,
    pub median_lag_ns: u64,
    /// How long the op took once its last rank was ready.
    pub time_ns: Option<u64>,
    /// Over all ranks.
    pub waiting_ns: u64,
    /// Over the `transfers` ranks on which it is known when the op completed.
    pub transfer_ns: u64,
    pub transfers: u64,
    /// Whether it was in flight on any rank while that created or connected a communicator.
    pub meets_start_up: bool,
}

/// One rank's time in an op, in two parts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Split {
    /// On rank 0's clock.
    pub ready_ns: i64,
    /// Until the last rank was ready.
    pub waiting_ns: u64,
    /// From then until it completed here, if that is known.
    pub transfer_ns: Option<u64>,
}

impl Split {
    #[inline]
    pub fn new(span: Span, ready_ns: i64, last_ready_ns: i64) -> Self {
        let whole_ns = span.done_ns.map(|done| done.saturating_sub(span.ready_ns));
        // A root or a sender may be done before the last rank comes.
        let waiting_ns = last_ready_ns.abs_diff(ready_ns).min(whole_ns.unwrap_or(u64::MAX));
        Self { ready_ns, waiting_ns, transfer_ns: whole_ns.map(|whole| whole - waiting_ns) }
    }
}

/// With when it became ready on rank 0's clock.
type AlignedSpan = (Span, i64);

/// A column for each field of [`MatchedOpTime`] and one for the size, with a row for each matched op of a sequence that has all its ranks.
pub(super) struct SequenceTimes {
    rows: usize,
    /// Each has `1 << shift` rows, but the last.
    batches: Vec<Table<10>>,
    shift: u32,
}

pub(super) struct MatchedTimes {
    pub clocks: Clocks,
    /// As in the plan.
    pub sequences: Vec<SequenceTimes>,
}

struct Sources<'a> {
    job: &'a Job,
    spans: &'a Spans<'a>,
    clocks: &'a Clocks,
    /// By rank.
    start_up: &'a [Intervals],
}

impl MatchedTimes {
    pub fn new(job: &Job, plan: &Plan, spans: &Spans<'_>) -> Self {
        let start_up = Vec::from_iter(job.ranks.iter().map(|history| start_up::spans([history])));
        let clocks = Clocks::with_spans(job, &plan.matched_ops, spans);
        let sources = Sources { job, spans, clocks: &clocks, start_up: &start_up };
        let sequences = plan.matched_ops.sequences.par_iter().map(|it| SequenceTimes::new(&sources, it)).collect();
        Self { clocks, sequences }
    }
}

impl SequenceTimes {
    fn new(sources: &Sources<'_>, sequence: &Sequence) -> Self {
        let (rows, batch) = (sequence.full(), BATCH_OPS.div_ceil(sequence.size).max(LEAST_BATCH).next_power_of_two());
        let batches = (0..rows.div_ceil(batch)).into_par_iter().map(|at| at * batch..rows.min((at + 1) * batch));
        Self {
            rows,
            batches: batches.map(|ordinals| sources.times(sequence, ordinals)).collect(),
            shift: batch.ilog2(),
        }
    }

    #[inline(always)]
    fn place(&self, ordinal: usize) -> Option<(&Table<10>, usize)> {
        (ordinal < self.rows).then(|| (&self.batches[ordinal >> self.shift], ordinal % (1 << self.shift)))
    }

    #[inline]
    pub fn bytes(&self, ordinal: usize) -> Option<u64> {
        self.place(ordinal).and_then(|(table, row)| table.get(row, 9))
    }

    /// The columns that the caller does not use are not read, since this is inlined.
    #[inline(always)]
    pub fn get(&self, ordinal: usize) -> Option<MatchedOpTime> {
        let (table, row) = self.place(ordinal)?;
        let number = |column| table.get(row, column).unwrap_or(0);
        Some(MatchedOpTime {
            last_ready_ns: table.get(row, 0)?.cast_signed().wrapping_sub(ORIGIN),
            last_rank: Rank(number(1) as u32),
            lag_ns: number(2),
            median_lag_ns: number(3),
            time_ns: table.get(row, 4),
            waiting_ns: number(5),
            transfer_ns: number(6),
            transfers: number(7),
            meets_start_up: number(8) == 1,
        })
    }
}

#[inline]
fn to_row(time: Option<MatchedOpTime>, bytes: u64) -> [Option<u64>; 10] {
    [
        time.map(|it| it.last_ready_ns.wrapping_add(ORIGIN).cast_unsigned()),
        time.map(|it| it.last_rank.0.into()),
        time.map(|it| it.lag_ns),
        time.map(|it| it.median_lag_ns),
        time.and_then(|it| it.time_ns),
        time.map(|it| it.waiting_ns),
        time.map(|it| it.transfer_ns),
        time.map(|it| it.transfers),
        time.map(|it| it.meets_start_up.into()),
        Some(bytes),
    ]
}

impl Sources<'_> {
    /// Reads rank by rank, which is how the times are stored, and sums up op by op.
    fn times(&self, sequence: &Sequence, ordinals: Range<usize>) -> Table<10> {
        let (mut spans, mut bytes) = (vec![None; ordinals.len() * sequence.size], vec![0; ordinals.len()]);
        let (mut meets_start_up, mut ranks) = (vec![false; ordinals.len()], Vec::with_capacity(sequence.size));
        for (position, (rank, ops)) in sequence.by_rank().enumerate() {
            let (history, start_up) = (self.job.rank(rank), &self.start_up[rank.index()]);
            let (mut call, mut offset) = (history.calls.cursor(), self.clocks.cursor(rank));
            for (row, &(id, op)) in ops[ordinals.clone()].iter().enumerate() {
                bytes[row] = history.ops.size(op).max(bytes[row]);
                let Some(span) = self.spans.get(history, call(id)) else { continue };
                spans[row * sequence.size + position] = Some((span, offset(span.ready_ns)));
                meets_start_up[row] |= span.done_ns.is_some_and(|done| start_up.overlaps(&(span.ready_ns..done)));
            }
            ranks.push(rank);
        }
        let (first, mut ready) = (self.job.rank(ranks[0]), Vec::new());
        let rows = spans.chunks(sequence.size).zip(&sequence.ops(0)[ordinals]).zip(meets_start_up);
        let time = |((spans, &(_, op)), meets_start_up): ((&[Option<AlignedSpan>], _), bool)| {
            ready.clear();
            spans.iter().try_for_each(|span| span.map(|(_, ready_ns)| ready.push(ready_ns)))?;
            let (last, &last_ready_ns) = ready.iter().enumerate().max_by_key(|&(_, ready_ns)| ready_ns)?;
            let second_ns = ready[..last].iter().chain(&ready[last + 1..]).max().copied().unwrap_or(last_ready_ns);
            let median_ns = *ready.select_nth_unstable((spans.len() - 1) / 2).1;
            let mut time = MatchedOpTime {
                last_ready_ns,
                last_rank: ranks[last],
                lag_ns: last_ready_ns.abs_diff(second_ns),
                median_lag_ns: last_ready_ns.abs_diff(median_ns),
                time_ns: None,
                waiting_ns: 0,
                transfer_ns: 0,
                transfers: 0,
                meets_start_up,
            };
            let (mut shortest_ns, mut longest_transfer_ns) = (u64::MAX, 0);
            for split in spans.iter().flatten().map(|&(span, ready_ns)| Split::new(span, ready_ns, last_ready_ns)) {
                time.waiting_ns = time.waiting_ns.saturating_add(split.waiting_ns);
                let Some(transfer_ns) = split.transfer_ns else { continue };
                (time.transfer_ns, time.transfers) = (time.transfer_ns.saturating_add(transfer_ns), time.transfers + 1);
                (shortest_ns, longest_transfer_ns) =
                    (shortest_ns.min(split.waiting_ns + transfer_ns), longest_transfer_ns.max(transfer_ns));
            }
            // Where no rank can finish before all have begun, the last to begin has the answer, and no clocks are
            // compared.
            let kind: OpKind = first.shape(op).kind;
            let least_ns = if kind.has_root() || kind.is_p2p() { longest_transfer_ns } else { 0 };
            Some(MatchedOpTime {
                time_ns: (time.transfers == spans.len() as u64).then_some(shortest_ns.max(least_ns)),
                ..time
            })
        };
        rows.map(time).zip(bytes).map(|(time, bytes)| to_row(time, bytes)).collect()
    }
}
