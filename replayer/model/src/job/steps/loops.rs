//! Finds the loop whose rounds are a rank's steps, in the symbols of its ops, graph launches and host syncs.
//!
//! A symbol that recurs at steady distances stands for a loop, and the rounds need not be equal. The search climbs from
//! the most frequent symbol to rarer ones that span as much: from a layer to the pass. It stops short of what only
//! interrupts whole passes, such as an evaluation or a checkpoint. Last it tries the exact repetition, for a round in
//! which every symbol occurs several times.

use std::cmp::Reverse;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::exact::longest_repeat;
use super::repetition::{Kind, Symbol};

/// A symbol that occurs less often shows no steady distance.
const LEAST_ROUNDS: usize = 3;
/// With fewer, one of many symbols in a random order may look steady.
const STEADY_ROUNDS: usize = 16;
/// Fewer say nothing of whether an order is random.
const LEAST_GUESSES: usize = 64;
/// How often a symbol must occur within a round to be an inner loop, and not just a helper with several callers.
pub(super) const INNER_ROUNDS: usize = 4;

#[derive(Clone, Debug)]
pub(super) enum Landmark {
    /// It occurs once in a round.
    Symbol(u32),
    /// This stretch repeats exactly.
    Repeat(Range<usize>),
}

#[derive(Clone, Debug)]
pub(super) struct Loop {
    pub landmark: Landmark,
    pub kind: Kind,
    /// How many symbols lie in steady rounds.
    pub cover: usize,
    rounds: usize,
    /// What most rounds hold.
    pub has_inner_loop: bool,
    has_sync: bool,
    has_launch: bool,
    has_message: bool,
}

impl Loop {
    pub fn period(&self) -> usize {
        (self.cover / self.rounds).max(1)
    }

    /// Whether it stands whatever the order within its rounds: they end in a sync, or are too steady for chance.
    fn is_evident(&self, length: usize) -> bool {
        self.kind == Kind::Sync || (self.rounds >= STEADY_ROUNDS && 5 * self.cover >= 4 * length)
    }

    /// Whether its rounds are whole steps, between which `outer` only comes now and then. Rounds with messages are a
    /// pipeline's microbatches.
    fn is_only_interrupted_by(&self, outer: &Self) -> bool {
        let is_pass = self.has_sync && (self.has_inner_loop || self.has_launch);
        let between = self.rounds / outer.rounds;
        let is_checkpoint =
            outer.kind == Kind::Barrier && between >= INNER_ROUNDS && (self.has_sync || self.has_inner_loop);
        let is_rare = self.has_inner_loop && between > outer.rounds;
        !self.has_message && 4 * self.cover >= outer.cover && (is_pass || is_checkpoint || is_rare)
    }

    /// The better of the two as the loop of steps. `None` if the search is over.
    fn or(&self, other: Self) -> Option<Self> {
        let is_outer = 2 * other.period() >= 3 * self.period();
        // Distances that are drawn at random cover half.
        let least_tenths = if other.kind == Kind::Sync && !self.has_sync { 4 } else { 7 };
        if is_outer && 10 * other.cover >= least_tenths * self.cover {
            (!self.is_only_interrupted_by(&other)).then_some(other)
        } else {
            Some(if other.cover > self.cover { other } else { self.clone() })
        }
    }
}

/// A symbol's occurrences so far. Places count from 1, so that 0 is none.
#[derive(Clone, Copy, Default)]
struct Occurrences {
    count: u32,
    first: u32,
    /// The latest first.
    recent: [u32; INNER_ROUNDS - 1],
    /// The sum of the shorter of each two rounds in a row.
    steady: u32,
    /// How many rounds hold each.
    inner_loops: u32,
    syncs: u32,
    launches: u32,
    messages: u32,
}

impl Occurrences {
    fn of_each(text: &[u32], symbols: &[Symbol]) -> Vec<Self> {
        let mut all = vec![Self::default(); symbols.len()];
        let (mut inner_loop, mut sync, mut launch, mut message) = (0, 0, 0, 0);
        for (place, &symbol) in (1..).zip(text) {
            let it = &mut all[symbol as usize];
            let [last, before, oldest] = it.recent;
            if last == 0 {
                it.first = place;
            } else {
                it.steady += if before == 0 { 0 } else { (place - last).min(last - before) };
                it.inner_loops += u32::from(inner_loop > last);
                it.syncs += u32::from(sync >= last);
                it.launches += u32::from(launch >= last);
                it.messages += u32::from(message >= last);
            }
            (it.count, it.recent, inner_loop) = (it.count + 1, [place, last, before], inner_loop.max(oldest));
            match symbols[symbol as usize].kind {
                Kind::Sync => sync = place,
                Kind::Launch => launch = place,
                Kind::Message => message = place,
                Kind::Barrier | Kind::Broadcast | Kind::Collective => {}
            }
        }
        all
    }

    fn as_loop(&self, symbol: usize, kind: Kind) -> Loop {
        let (rounds, mostly) = (self.count as usize, |some: u32| some >= self.count / 2);
        Loop {
            landmark: Landmark::Symbol(symbol as u32),
            kind,
            cover: self.steady as usize * rounds / (rounds - 2),
            rounds,
            has_inner_loop: mostly(self.inner_loops),
            has_sync: mostly(self.syncs),
            has_launch: mostly(self.launches),
            has_message: mostly(self.messages),
        }
    }
}

pub(super) fn find(text: &[u32], symbols: &[Symbol]) -> Option<Loop> {
    let found = climb(text, symbols).filter(|found| found.is_evident(text.len()) || has_order(text, symbols))?;
    // A job may hand out its parameters one by one before it starts.
    if let (Kind::Broadcast, &Landmark::Symbol(symbol)) = (found.kind, &found.landmark) {
        let rest = &text[text.iter().rposition(|&it| it == symbol)?..];
        let later = climb(rest, symbols).filter(|later| later.rounds >= LEAST_ROUNDS && !found.has_inner_loop);
        return later.filter(|later| matches!(later.landmark, Landmark::Symbol(_))).or(Some(found));
    }
    Some(found)
}

/// Whether a symbol is as a rule followed by what followed it the time before, or it and the symbol before it. Calls in
/// a random order have no steps, although some call among them will recur at about equal distances.
fn has_order(text: &[u32], symbols: &[Symbol]) -> bool {
    let (mut after_one, mut after_two) = (vec![None; symbols.len()], FxHashMap::default());
    let (mut guesses, mut hits) = (0, 0);
    for &[before, symbol, next] in text.windows(3).flat_map(<&[u32; 3]>::try_from) {
        let by_two = after_two.insert((before, symbol), next);
        if let Some(by_one) = after_one[symbol as usize].replace(next) {
            guesses += 1;
            hits += usize::from(by_one == next || by_two == Some(next));
        }
    }
    guesses < LEAST_GUESSES || 2 * hits >= guesses
}

fn climb(text: &[u32], symbols: &[Symbol]) -> Option<Loop> {
    let all = Occurrences::of_each(text, symbols);
    let mut order: Vec<_> = (0..all.len()).filter(|&it| all[it].count as usize >= LEAST_ROUNDS).collect();
    order.sort_unstable_by_key(|&it| Reverse((all[it].count, symbols[it].kind, all[it].recent[0])));
    let as_loop = |symbol: usize| all[symbol].as_loop(symbol, symbols[symbol].kind);

    // Passes that each end in a sync may be of any lengths, as are a prefill and a graph's launch.
    if let Some(&sync) = order.iter().find(|&&it| symbols[it].kind == Kind::Sync) {
        let (passes, span) = (as_loop(sync), (all[sync].recent[0] - all[sync].first) as usize);
        if !passes.has_message && (passes.has_launch || (passes.has_inner_loop && 2 * span >= text.len())) {
            return Some(passes);
        }
    }
    let mut loops = order.into_iter().map(as_loop);
    let Some(mut best) = loops.next() else { return exact_loop(text, symbols) };
    for other in loops.chain(std::iter::once_with(|| exact_loop(text, symbols)).flatten()) {
        let Some(better) = best.or(other) else { break };
        best = better;
    }
    Some(best)
}

fn exact_loop(text: &[u32], symbols: &[Symbol]) -> Option<Loop> {
    // Two equal ops in a row are no loop.
    let (run, period) = longest_repeat(text).filter(|(run, _)| run.len() >= LEAST_ROUNDS)?;
    let round = &text[run.end - period..run.end];
    let mut counts = vec![0u8; symbols.len()];
    round.iter().for_each(|&it| counts[it as usize] = counts[it as usize].saturating_add(1));
    let once = round.iter().copied().filter(|&it| counts[it as usize] == 1);
    let once = once.max_by_key(|&it| symbols[it as usize].kind);
    let has = |kind| round.iter().any(|&it| symbols[it as usize].kind == kind);
    let rounds = run.len() / period;
    Some(Loop {
        landmark: once.map_or(Landmark::Repeat(run), Landmark::Symbol),
        kind: once.map_or(Kind::Collective, |it| symbols[it as usize].kind),
        cover: rounds * period,
        rounds,
        has_inner_loop: counts.iter().any(|&count| usize::from(count) >= INNER_ROUNDS),
        has_sync: has(Kind::Sync),
        has_launch: has(Kind::Launch),
        has_message: has(Kind::Message),
    })
}
