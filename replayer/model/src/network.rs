//! How long an op takes on some cluster, from times that were measured there.
//!
//! Times are kept as curves over size, one for each kind, number of ranks and number of nodes. A curve is read at the
//! size that puts as many bytes on the busiest link as the op does, which carries it over to other kinds and numbers of
//! ranks. What is left of the difference between two curves is mostly latency. Within a node that grows with the ranks,
//! as a ring's does, and across nodes with their logarithm, as a tree's does.

use std::collections::BTreeMap;

use commtrace_schemas::OpKind;

use crate::sim::Nodes;
use crate::{MatchedOpId, Plan, Transfers};

/// How far off a time may be, as a share: for one that was measured, and more for each step away from that.
pub const DOUBT_MEASURED: f64 = 0.05;
const DOUBT_BETWEEN: f64 = 0.05;
const DOUBT_A_DOUBLING: f64 = 0.1;
const DOUBT_OTHER_KIND: f64 = 0.3;
const DOUBT_OTHER_REACH: f64 = 2.0;

/// All of an op that its time depends on, but its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OpShape {
    /// A message is a `send`.
    pub kind: OpKind,
    pub ranks: usize,
    pub nodes: usize,
}

/// What turns algbw into the rate on the busiest link.
pub fn bus_factor(kind: OpKind, ranks: usize) -> f64 {
    let others = (ranks as f64 - 1.0) / ranks as f64;
    match kind {
        OpKind::AllReduce => 2.0 * others,
        OpKind::AllGather | OpKind::ReduceScatter | OpKind::AllToAll | OpKind::Gather | OpKind::Scatter => others,
        _ => 1.0,
    }
}

impl OpShape {
    /// By sequence, with `send` for each kind.
    pub fn of_sequences(plan: &Plan, nodes: &Nodes) -> Vec<Self> {
        let shape = |ranks: &[_]| Self { kind: OpKind::Send, ranks: ranks.len(), nodes: nodes.of(ranks).len() };
        plan.matched_ops.sequences.iter().map(|sequence| shape(plan.ranks_in(sequence))).collect()
    }

    /// The bytes on its busiest link for each of its own. In an all-to-all, all of a node's ranks send their own.
    fn link_factor(self) -> f64 {
        let (ranks, per_node) = (self.ranks as f64, self.ranks.div_ceil(self.nodes) as f64);
        match self.kind {
            OpKind::AllToAll if self.nodes > 1 => per_node * (ranks - per_node) / ranks,
            kind => bus_factor(kind, self.ranks),
        }
    }
}

/// Why a time is not between measured ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Extrapolation {
    /// Nothing was measured within a node, or nothing across nodes.
    Reach {
        across_nodes: bool,
    },
    Kind {
        wanted: OpKind,
        taken: OpKind,
    },
    Ranks {
        wanted: usize,
        nearest: usize,
    },
    /// The op is larger than any that was measured.
    Size {
        kind: OpKind,
    },
}

#[derive(Clone, Debug, Default)]
pub struct Estimate {
    pub latency_ns: f64,
    pub total_ns: f64,
    /// It may be off by a factor of 1 more than this.
    pub doubt: f64,
    pub extrapolations: Vec<Extrapolation>,
}

#[derive(Clone, Debug, Default)]
pub struct Network {
    /// By size, the sum of the times and how many they are.
    measured: BTreeMap<OpShape, BTreeMap<u64, (f64, f64)>>,
    /// Two gloo ranks have one socket for both directions, on which one's request can queue behind its own data. More
    /// ranks do not. By such shape, the sums of its ops' times without that and with it.
    gloo_pairs: BTreeMap<OpShape, [f64; 2]>,
    /// The most ranks that any run had on one node.
    pub ranks_per_node: usize,
}

/// A network's curves, as link bytes and times that never fall.
pub struct Curves {
    curves: Vec<(OpShape, Vec<(f64, f64)>)>,
    /// Within a node, and across nodes.
    latencies: [Option<f64>; 2],
    gloo_pairs: BTreeMap<OpShape, [f64; 2]>,
}

impl Network {
    /// An op of no more than this takes its latency and nothing else.
    pub const TINY_BYTES: u64 = 1024;

    pub fn add(&mut self, shape: OpShape, bytes: u64, ns: f64) {
        if shape.ranks > 1 {
            // Sizes that vary with the data are rounded, to within 3%.
            let step = (bytes >> 5).checked_ilog2().map_or(1, |bits| 1u64 << bits);
            let (sum, count) = self.measured.entry(shape).or_default().entry(bytes / step * step).or_default();
            (*sum, *count) = (*sum + ns * (bytes / step * step).max(1) as f64 / bytes.max(1) as f64, *count + 1.0);
        }
    }

    /// Adds a run's ops, with the times of [`Transfers::alone`].
    pub fn add_run(&mut self, plan: &Plan, alone: &Transfers, nodes: &Nodes) {
        let shapes = OpShape::of_sequences(plan, nodes);
        let is_sound = |id: &MatchedOpId| plan.matched(*id).is_full() && !alone.op(*id).is_in_graph;
        // A first op takes too long, and one that may have moved unseen too short.
        let is_usual = |id: &MatchedOpId| !plan.matched(*id).is_first && !alone.op(*id).may_be_hidden;
        let has_usual = alone.ids().filter(is_sound).any(|id| is_usual(&id));
        for id in alone.ids().filter(is_sound).filter(|id| !has_usual || is_usual(id)) {
            let (op, Some(ns)) = (alone.op(id), alone.total_ns(id)) else { continue };
            let shape = OpShape { kind: op.kind, ..shapes[plan.matched(id).sequence_index] };
            self.add(shape, op.bytes, ns as f64);
            if shape.ranks == 2 && op.is_on_host {
                let [first_ns, last_ns] = self.gloo_pairs.entry(shape).or_default();
                (*first_ns, *last_ns) = (*first_ns + alone.wire_ns[id.index()] as f64, *last_ns + ns as f64);
            }
        }
        let mut counts = BTreeMap::<u32, usize>::new();
        nodes.0.iter().for_each(|&node| *counts.entry(node).or_default() += 1);
        self.ranks_per_node = counts.into_values().fold(self.ranks_per_node, usize::max);
    }

    pub fn is_empty(&self) -> bool {
        self.measured.is_empty()
    }

    pub fn curves(&self) -> Curves {
        let curve = |(&shape, points): (&OpShape, &BTreeMap<u64, (f64, f64)>)| {
            let points =
                points.iter().map(|(&bytes, &(sum, count))| (bytes as f64 * shape.link_factor(), sum / count, count));
            (shape, rising(points))
        };
        let curves = Vec::from_iter(self.measured.iter().map(curve));
        let latency = |across_nodes: bool| {
            let near = curves.iter().filter(|(shape, _)| (shape.nodes > 1) == across_nodes);
            near.map(|(_, points)| points[0])
                .filter(|it| it.0 <= 2.0 * Network::TINY_BYTES as f64)
                .map(|it| it.1)
                .reduce(f64::min)
        };
        let latencies = [false, true].map(latency);
        Curves { curves, latencies, gloo_pairs: self.gloo_pairs.clone() }
    }
}

/// A time that is above a larger op's had some other cause, unless it was measured more often than that one.
fn rising(points: impl DoubleEndedIterator<Item = (f64, f64, f64)>) -> Vec<(f64, f64)> {
    let mut kept = Vec::<(f64, f64, f64)>::new();
    for (bytes, ns, count) in points.rev() {
        while kept.pop_if(|larger| larger.1 < ns && 2.0 * larger.2 < count).is_some() {}
        kept.push((bytes, kept.last().map_or(ns, |larger| larger.1.min(ns)), count));
    }
    kept.into_iter().rev().map(|(bytes, ns, _)| (bytes, ns)).collect()
}

impl Curves {
    /// What the least op takes, as far as one was measured.
    fn latency_of(&self, shape: OpShape, points: &[(f64, f64)]) -> f64 {
        match points.first() {
            Some(&(bytes, ns)) if bytes <= 2.0 * Network::TINY_BYTES as f64 => ns,
            first => self.latencies[usize::from(shape.nodes > 1)].unwrap_or(0.0).min(first.map_or(f64::MAX, |it| it.1)),
        }
    }

    /// The latency and the time on one curve.
    fn read(&self, (shape, points): &(OpShape, Vec<(f64, f64)>), link_bytes: f64) -> [f64; 2] {
        let (latency, next) = (self.latency_of(*shape, points), points.partition_point(|it| it.0 < link_bytes));
        let (from, to) = match points.get(next) {
            Some(&to) => (next.checked_sub(1).map_or((0.0, latency), |at| points[at]), to),
            None => ((0.0, latency), points[next - 1]),
        };
        [latency, if to.0 > from.0 { from.1 + (to.1 - from.1) * (link_bytes - from.0) / (to.0 - from.0) } else { to.1 }]
    }

    /// There must be a curve.
    pub fn estimate(&self, shape: OpShape, bytes: u64) -> Estimate {
        if shape.ranks < 2 {
            return Estimate::default();
        }
        let (link_bytes, across_nodes) = (bytes as f64 * shape.link_factor(), shape.nodes > 1);
        let mut estimate = Estimate { doubt: DOUBT_MEASURED, ..Estimate::default() };
        let mut doubt = |more: f64, why: Option<Extrapolation>| {
            estimate.doubt += more;
            estimate.extrapolations.extend(why);
        };
        // A curve of tiny ops says nothing of a large one.
        let largest = |points: &[(f64, f64)]| points[points.len() - 1].0;
        let is_too_short = |points: &[(f64, f64)]| link_bytes > 64.0 * largest(points).max(Network::TINY_BYTES as f64);
        let unlikeness = |(other, points): &(OpShape, Vec<_>)| {
            (
                (other.nodes > 1) != across_nodes,
                is_too_short(points),
                other.kind != shape.kind,
                other.kind != OpKind::AllReduce,
                other.kind,
            )
        };
        let best = self.curves.iter().map(unlikeness).min().expect("there is a curve");
        let mut curves = Vec::from_iter(self.curves.iter().filter(|curve| unlikeness(curve) == best));
        if best.0 {
            doubt(DOUBT_OTHER_REACH, Some(Extrapolation::Reach { across_nodes }));
        }
        if best.2 && shape.kind != OpKind::Barrier {
            doubt(DOUBT_OTHER_KIND, Some(Extrapolation::Kind { wanted: shape.kind, taken: best.4 }));
        }
        curves.sort_by_key(|(other, _)| (other.ranks, other.nodes.abs_diff(shape.nodes)));
        curves.dedup_by_key(|(other, _)| other.ranks);
        let above = curves.partition_point(|(other, _)| other.ranks < shape.ranks).clamp(1, curves.len().max(2) - 1);
        let (low, high) = (curves[above - 1], curves[above.min(curves.len() - 1)]);
        let [wanted, from, to] = [shape.ranks, low.0.ranks, high.0.ranks].map(|ranks| (ranks as f64).log2());
        let nearest = if wanted - from <= to - wanted { low } else { high };
        if !(from..=to).contains(&wanted) {
            let doublings = (wanted - (nearest.0.ranks as f64).log2()).abs();
            let why = Extrapolation::Ranks { wanted: shape.ranks, nearest: nearest.0.ranks };
            doubt(DOUBT_A_DOUBLING * doublings, Some(why).filter(|_| shape.kind != OpKind::Send));
        } else if nearest.0.ranks != shape.ranks {
            doubt(DOUBT_BETWEEN, None);
        }
        if link_bytes > 4.0 * largest(&nearest.1).max(Network::TINY_BYTES as f64) {
            doubt(DOUBT_A_DOUBLING, Some(Extrapolation::Size { kind: shape.kind }));
        }
        let [low_ns, high_ns, near_ns] = [low, high, nearest].map(|curve| {
            let pair = self.gloo_pairs.get(&curve.0).filter(|[_, last_ns]| shape.ranks > 2 && *last_ns > 0.0);
            let [latency_ns, ns] = self.read(curve, link_bytes);
            [latency_ns, pair.map_or(ns, |[first_ns, last_ns]| (ns * first_ns / last_ns).max(latency_ns))]
        });
        let scale = |doublings: f64| if across_nodes { doublings } else { doublings.exp2() };
        let [wanted, from, to] = [wanted, from, to].map(scale);
        let across_ranks = |part: usize| match () {
            _ if from == to => near_ns[part] + near_ns[0] * (wanted / from - 1.0),
            _ if (from..=to).contains(&wanted) => {
                low_ns[part] + (high_ns[part] - low_ns[part]) * (wanted - from) / (to - from)
            }
            _ => {
                let slope = (high_ns[part] - low_ns[part]).max(0.0) / (to - from);
                (near_ns[part] + slope * (wanted - wanted.clamp(from, to))).max(near_ns[part] / 2.0)
            }
        };
        let total_ns = across_ranks(1);
        Estimate { latency_ns: across_ranks(0).min(total_ns), total_ns, ..estimate }
    }
}
