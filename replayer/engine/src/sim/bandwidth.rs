//! How much of a recorded transfer was spent on its bytes, so that another bandwidth changes it.

use commtrace_analysis::conditions::Turns;
use commtrace_model::network::Network;
use commtrace_model::{Job, MatchedOpId, Plan, Transfers};
use commtrace_schemas::OpKind;
use rustc_hash::FxHashMap;

/// How many times as long a byte may take as in a quick, large op. NCCL's protocol for small ones sends twice the bytes.
const MOST_COST: f64 = 2.0;
/// A latency often rests on one or two ops. An op within this factor of it shows no cost of its bytes.
const LATENCY_ERROR: f64 = 1.5;

pub(super) struct Bandwidth<'a> {
    plan: &'a Plan,
    alone: &'a Transfers,
    turns: Option<Turns>,
    /// By sequence and kind: of the ops of at least half the largest size, the one at the lower quartile of cost.
    quick: FxHashMap<(usize, OpKind), Sample>,
}

#[derive(Clone, Copy)]
struct Sample {
    bytes: f64,
    ns: f64,
}

impl<'a> Bandwidth<'a> {
    /// Takes [`Transfers::alone`].
    pub fn new(job: &Job, plan: &'a Plan, alone: &'a Transfers) -> Self {
        let mut samples = FxHashMap::<_, Vec<Sample>>::default();
        for (id, op) in alone.ids().map(|id| (id, alone.op(id))).filter(|(_, op)| !op.is_in_graph && !op.may_be_hidden)
        {
            let sample = alone.total_ns(id).map(|ns| Sample { bytes: op.bytes.max(1) as f64, ns: ns as f64 });
            samples.entry((plan.matched(id).sequence_index, op.kind)).or_default().extend(sample);
        }
        let quick = |(key, mut samples): (_, Vec<Sample>)| {
            let most = samples.iter().map(|it| it.bytes).reduce(f64::max)?;
            samples.retain(|it| it.bytes >= most / 2.0);
            let quartile = samples.len() / 4;
            Some((
                key,
                *samples.select_nth_unstable_by(quartile, |a, b| (a.ns / a.bytes).total_cmp(&(b.ns / b.bytes))).1,
            ))
        };
        Self { plan, alone, turns: Turns::of(job), quick: samples.into_iter().filter_map(quick).collect() }
    }

    fn turns(&self, id: MatchedOpId) -> Option<Turns> {
        self.turns.filter(|_| !self.alone.op(id).is_on_host)
    }

    /// Whether it took no longer than its ranks' turns on a shared GPU do, so that it shows nothing of the network.
    pub fn is_within_turns(&self, id: MatchedOpId) -> bool {
        let op = self.alone.op(id);
        let is_within = self.turns(id).zip(op.total_ns).is_some_and(|(turns, ns)| ns as f64 <= turns.round_ns);
        is_within && op.bytes > Network::TINY_BYTES
    }

    /// From 0 to 1, for an op that takes `ns`.
    pub fn share(&self, id: MatchedOpId, ns: f64, latency_ns: f64) -> f64 {
        let op = self.alone.op(id);
        if op.bytes <= Network::TINY_BYTES || self.is_within_turns(id) {
            return 0.0;
        }
        // Tiny ops wait for whole turns, but a long one's data moves during them.
        let latency_ns = self.turns(id).map_or(latency_ns, |turns| turns.mean_wait_ns);
        // What its bytes do not explain is overhead, or a delay on a host.
        let quick = self.quick.get(&(self.plan.matched(id).sequence_index, op.kind)).zip(self.alone.total_ns(id));
        let most = quick.map_or(1.0, |(quick, own_ns)| {
            MOST_COST * op.bytes as f64 * (quick.ns - LATENCY_ERROR * latency_ns) / quick.bytes / own_ns as f64
        });
        (1.0 - latency_ns / ns).min(most).max(0.0)
    }
}
