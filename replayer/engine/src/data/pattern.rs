//! The data of `--verify`.
//!
//! Every buffer is filled from a short table, repeated, and starting at a phase that depends on the seed, the op, the
//! round and the ranks. So each rank knows what it must receive without asking any other, and a backend needs only
//! two primitives: fill a span from a table, and compare a span with one.
//!
//! Data that is only moved comes from a table of noise. A reduction has a table for each rank and one for the result.
//! Their values are small whole numbers, and at each index only as many ranks differ from the identity as the type can
//! combine exactly. So the result is the same in any order of reduction, even in 8-bit floats across a thousand ranks.
//! Only a floating-point average needs a tolerance.

use std::sync::Arc;

use commtrace_schemas::{OpKind, ReduceOp};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::{Element, PREMUL_FACTOR, Place, Wire, in_shares, out_shares};
use crate::script::{Item, Script};

/// Elements in a table. It is prime, so that data which is displaced by any round amount shows.
pub(crate) const PERIOD: u64 = 4093;

/// A stretch of the pool, and the pattern that it holds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    /// In bytes from the start of the pool.
    pub offset: u64,
    pub count: u64,
    /// Bytes an element: 1, 2, 4 or 8.
    pub size: u64,
    /// Where the table begins in [`Patterns::bytes`].
    pub table: u64,
    /// The index in the table of the span's first element.
    pub phase: u64,
    /// How far an element's bits, read as a number, may be from the table's.
    pub tolerance: u64,
}

/// The results in the reductions' tables, by seed, type and count of ranks. Each takes a step for every rank to work out,
/// so the ranks of a process share them.
pub(crate) type ReducedValues = Mutex<FxHashMap<(u64, Wire, usize), Arc<[f64]>>>;

/// One rank's tables.
#[derive(Clone)]
pub(crate) struct Patterns {
    seed: u64,
    /// All tables end to end, the noise first.
    pub bytes: Vec<u8>,
    /// For each reduction, by its ranks and this one's position: the input's table, the result's, and the tolerance.
    reductions: FxHashMap<(Wire, usize, usize), [u64; 3]>,
}

impl Patterns {
    pub fn new(seed: u64, script: &Script) -> Self {
        let bytes = (0..PERIOD).flat_map(|index| mix([seed, index]).to_le_bytes()).collect();
        let mut patterns = Self { seed, bytes, reductions: FxHashMap::default() };
        for Item { transfer, .. } in script.launches.iter().flat_map(|batch| &batch.items) {
            let key @ (wire, ranks, position) = (Wire::of(transfer), transfer.size, transfer.position);
            if let Some(op) = wire.reduction.filter(|_| !patterns.reductions.contains_key(&key)) {
                let values = Values::new(seed, wire.element, op, ranks as u64);
                let input = patterns.add_table(wire.element, |index| values.input(index, position as u64) as f64);
                let reduce = || (0..PERIOD).map(|index| values.result(index)).collect();
                let results = Arc::clone(script.reduced.lock().entry((seed, wire, ranks)).or_insert_with(reduce));
                let result = patterns.add_table(wire.element, |index| results[index as usize]);
                patterns.reductions.insert(key, [input, result, values.tolerance(wire.element)]);
            }
        }
        patterns
    }

    /// The tables of a soak's round, which have the same layout. A reduction's result takes a step for each rank to work
    /// out, so its tables keep their numbers, and all ranks put them in the same new order.
    pub fn for_round(&self, seed: u64) -> Self {
        let mut round = Self { seed, ..self.clone() };
        for (index, word) in (0..PERIOD).zip(round.bytes.chunks_exact_mut(8)) {
            word.copy_from_slice(&mix([seed ^ index << 48]).to_le_bytes());
        }
        // Any stride visits every index, since the period is prime.
        let stride = 1 + (mix([seed]) % (PERIOD - 1)) as usize;
        for (&(Wire { element, .. }, ..), &[input, result, _]) in &self.reductions {
            let (size, period) = (element.size() as usize, PERIOD as usize);
            for table in [input as usize, result as usize] {
                for (index, to) in round.bytes[table..][..period * size].chunks_exact_mut(size).enumerate() {
                    to.copy_from_slice(&self.bytes[table + index * stride % period * size..][..size]);
                }
            }
        }
        round
    }

    /// Adds a table of the largest size, with one bit of each element of a span's own table flipped. Returns its start.
    pub fn add_flipped(&mut self, span: Option<Span>) -> u64 {
        let start = self.bytes.len().next_multiple_of(8);
        self.bytes.resize(start + 8 * PERIOD as usize, 0);
        if let Some(Span { table, size, .. }) = span {
            self.bytes.copy_within(table as usize..(table + PERIOD * size) as usize, start);
            // A lower bit would be within an average's tolerance.
            self.bytes[start..].iter_mut().step_by(size as usize).for_each(|byte| *byte ^= 1 << 4);
        }
        start as u64
    }

    /// What to write before an op, in order: noise over its output, so that an unwritten one shows, and its input.
    pub fn fills(&self, item: &Item, place: Place, round: u32, mut fill: impl FnMut(Span)) {
        let (transfer, me) = (&item.transfer, item.transfer.position);
        let mut put = |base, start, count, table, phase| {
            (count > 0).then(|| fill(span(item, base, start, count, table, phase)));
        };
        put(place.output, 0, transfer.out_count, 0, self.phase(item, round, usize::MAX, me));
        match self.reduction(item) {
            Some([table, ..]) => put(place.input, 0, transfer.in_count, table, self.phase(item, round, 0, 0)),
            None if has_shares(item) => in_shares(transfer).enumerate().for_each(|(to, (start, count))| {
                put(place.input, start, count, 0, self.phase(item, round, me, to));
            }),
            None => put(place.input, 0, transfer.in_count, 0, self.phase(item, round, me, 0)),
        }
    }

    /// What an op's output must hold, in order.
    pub fn checks(&self, item: &Item, place: Place, round: u32, mut check: impl FnMut(Span)) {
        let (transfer, me) = (&item.transfer, item.transfer.position);
        if let Some([_, table, tolerance]) = self.reduction(item) {
            let phase = self.phase(item, round, 0, 0) + transfer.in_offset(me) * Wire::of(transfer).factor;
            let whole = Span { tolerance, ..span(item, place.output, 0, transfer.received_from(me), table, phase) };
            (whole.count > 0).then(|| check(whole));
            return;
        }
        let has_one_sender = transfer.out_count == 0 || matches!(transfer.kind, OpKind::Broadcast | OpKind::Scatter);
        let from_root = has_one_sender.then(|| (transfer.root, (0, transfer.received_from(transfer.root))));
        let shares = out_shares(transfer).enumerate().take_while(|_| !has_one_sender).chain(from_root);
        for (from, (start, count)) in shares.filter(|&(_, (_, count))| count > 0) {
            let phase = self.phase(item, round, from, if has_shares(item) { me } else { 0 });
            check(span(item, place.output, start, count, 0, phase));
        }
    }

    fn reduction(&self, Item { transfer, .. }: &Item) -> Option<[u64; 3]> {
        self.reductions.get(&(Wire::of(transfer), transfer.size, transfer.position)).copied()
    }

    /// Two ranks' phases in one op always differ, in groups of up to `PERIOD` ranks.
    fn phase(&self, item: &Item, round: u32, from: usize, to: usize) -> u64 {
        let op = mix([self.seed, item.matched.0.into(), round.into()]) % PERIOD;
        op + (from as u64).wrapping_add(1) % PERIOD * 1009 + to as u64 * 61
    }

    fn add_table(&mut self, element: Element, value: impl Fn(u64) -> f64) -> u64 {
        self.bytes.resize(self.bytes.len().next_multiple_of(8), 0);
        let start = self.bytes.len() as u64;
        self.bytes.extend(
            (0..PERIOD).flat_map(|index| element.encode(value(index)).into_iter().take(element.size() as usize)),
        );
        start
    }
}

/// Whether a rank sends other data to each rank, without reducing it.
fn has_shares(item: &Item) -> bool {
    matches!(item.transfer.kind, OpKind::AllToAll | OpKind::Scatter)
}

/// `start` and `count` are in the op's own elements.
fn span(item: &Item, base: u64, start: u64, count: u64, table: u64, phase: u64) -> Span {
    let Wire { element, factor, .. } = Wire::of(&item.transfer);
    let size = element.size();
    Span {
        offset: base + start * factor * size,
        count: count * factor,
        size,
        table,
        phase: phase % PERIOD,
        tolerance: 0,
    }
}

/// The numbers in a reduction's tables.
struct Values {
    seed: u64,
    op: ReduceOp,
    ranks: u64,
    /// How many ranks differ from the identity at each index, and the largest value that each can have there.
    contributors: u64,
    largest: u64,
    identity: u64,
}

impl Values {
    fn new(seed: u64, element: Element, op: ReduceOp, ranks: u64) -> Self {
        let limit = element.exact_up_to();
        let (contributors, largest, identity) = match op {
            ReduceOp::Product => (limit.ilog2().into(), 2, 1),
            ReduceOp::Max => (2, limit, 0),
            ReduceOp::Min => (2, limit - 1, limit),
            ReduceOp::Band => (2, 127, 127),
            ReduceOp::Bor | ReduceOp::Bxor => (2, 127, 0),
            _ => {
                let limit = if op == ReduceOp::PremulSum { limit / u64::from(PREMUL_FACTOR) } else { limit };
                // Each addend of an average is rounded, so few of them keep the tolerance tight.
                let most = if op == ReduceOp::Avg && !ranks.is_power_of_two() { 2 } else { limit / 2 };
                (most, limit / most.min(ranks), 0)
            }
        };
        Self { seed, op, ranks, contributors: contributors.min(ranks), largest, identity }
    }

    fn input(&self, index: u64, rank: u64) -> u64 {
        let turn = (rank + mix([self.seed, index]) % self.ranks) % self.ranks;
        if turn < self.contributors { self.contribution(index, turn) } else { self.identity }
    }

    fn contribution(&self, index: u64, turn: u64) -> u64 {
        1 + mix([self.seed, index, turn]) % self.largest
    }

    fn result(&self, index: u64) -> f64 {
        let combined = (0..self.contributors).map(|turn| self.contribution(index, turn)).fold(self.identity, |a, b| {
            match self.op {
                ReduceOp::Product => a * b,
                ReduceOp::Max => a.max(b),
                ReduceOp::Min => a.min(b),
                ReduceOp::Band => a & b,
                ReduceOp::Bor => a | b,
                ReduceOp::Bxor => a ^ b,
                _ => a + b,
            }
        }) as f64;
        match self.op {
            ReduceOp::Avg => combined / self.ranks as f64,
            ReduceOp::PremulSum => combined * f64::from(PREMUL_FACTOR),
            _ => combined,
        }
    }

    /// In units in the last place. NCCL averages by scaling each input by a rounded `1 / ranks` and summing.
    fn tolerance(&self, element: Element) -> u64 {
        let exact = self.ranks.is_power_of_two() && (element.size() > 1 || self.ranks <= 64);
        if self.op == ReduceOp::Avg && element.is_float() && !exact { 3 } else { 0 }
    }
}

/// A hash built from SplitMix64's finalizer. It is spelled out so that a seed means the same in every release.
pub(crate) fn mix<const N: usize>(words: [u64; N]) -> u64 {
    words.into_iter().fold(0, |state: u64, word| {
        let z = (state ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    })
}
