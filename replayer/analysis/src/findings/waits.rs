//! The graph of who waits for whom. Its nodes are blocked calls, and an edge leads to what holds an absent rank.

use std::collections::VecDeque;

use commtrace_model::{Absence, BlockReason, Blocked, CommKind};
use commtrace_schemas::{PgId, Rank};
use petgraph::algo::kosaraju_scc;
use petgraph::graphmap::DiGraphMap;
use rustc_hash::{FxHashMap, FxHashSet};

use super::case::{Case, Spot};
use super::words;

pub(super) struct Waits<'a> {
    case: Case<'a>,
    pub all_blocked: &'a [Blocked],
    graph: DiGraphMap<usize, ()>,
    pub knots: Vec<Knot<'a>>,
    /// What ranks are blocked by in any knot.
    pub knotted: FxHashSet<BlockReason>,
}

/// The calls in which the blocked ranks wait.
pub(super) fn waiting(blocked: &Blocked) -> Vec<Spot> {
    blocked.present.iter().filter_map(|&(rank, call)| Some((rank, call?))).collect()
}

impl<'a> Waits<'a> {
    pub fn new(case: Case<'a>, all_blocked: &'a [Blocked]) -> Self {
        let mut waits =
            Self { case, all_blocked, graph: DiGraphMap::new(), knots: Vec::new(), knotted: FxHashSet::default() };
        for (from, blocked) in all_blocked.iter().enumerate() {
            for &reason in blocked.absent.iter().flat_map(|absence| &absence.held_by) {
                if let Some(to) = waits.index_of(reason) {
                    waits.graph.add_edge(from, to, ());
                }
            }
        }
        waits.knots = waits.find_knots();
        waits.knotted = waits.knots.iter().flat_map(|knot| &knot.all_blocked).map(|place| place.reason).collect();
        waits
    }

    fn index_of(&self, reason: BlockReason) -> Option<usize> {
        self.all_blocked.binary_search_by_key(&reason, |blocked| blocked.reason).ok()
    }

    /// Where an absent rank waits instead.
    pub fn holding(&self, absence: &Absence) -> impl Iterator<Item = &'a Blocked> {
        absence.held_by.iter().filter_map(|&reason| Some(&self.all_blocked[self.index_of(reason)?]))
    }

    /// Where any of a blocked call's absent ranks waits instead, each place once.
    pub fn holding_any(&self, blocked: &Blocked) -> Vec<&'a Blocked> {
        let mut places: Vec<_> = blocked.absent.iter().flat_map(|absence| self.holding(absence)).collect();
        places.sort_by_key(|place| place.reason);
        places.dedup_by_key(|place| place.reason);
        places
    }

    pub fn group(&self, blocked: &Blocked) -> PgId {
        self.case.plan.comm(blocked.reason.comm(self.case.plan)).pg_id
    }

    /// Whether it is a send or a receive, and so needs just one other rank.
    pub fn is_message(&self, blocked: &Blocked) -> bool {
        match blocked.reason {
            BlockReason::Connect(comm) => matches!(self.case.plan.comm(comm).kind, CommKind::Pair | CommKind::Channel),
            BlockReason::FirstUse(id) | BlockReason::MatchedOp(id) => self.case.plan.matched(id).message.is_some(),
        }
    }

    /// The ranks that wait at `place` and are therefore absent from `other`.
    pub fn torn(&self, place: &Blocked, other: &Blocked) -> Vec<Spot> {
        let held = other.absent.iter().filter(|absence| absence.held_by.contains(&place.reason));
        let held: FxHashSet<_> = held.map(|absence| absence.rank).collect();
        waiting(place).into_iter().filter(|(rank, _)| held.contains(rank)).collect()
    }

    /// Each set of blocked calls that wait for each other, with its cycles of two, or else with one longer cycle.
    fn find_knots(&self) -> Vec<Knot<'a>> {
        let at = |indices: &[usize]| indices.iter().map(|&index| &self.all_blocked[index]).collect::<Vec<_>>();
        let mut components = kosaraju_scc(&self.graph);
        components.iter_mut().for_each(|component| component.sort_unstable());
        components.sort_unstable();
        let knot = |component: Vec<usize>| {
            let mutual = |&a: &usize| {
                self.graph.neighbors(a).filter(move |&b| a < b && self.graph.contains_edge(b, a)).map(move |b| [a, b])
            };
            let mut cycles: Vec<_> = component.iter().flat_map(mutual).map(|pair| at(&pair)).collect();
            if cycles.is_empty() {
                cycles.push(at(&self.shortest_cycle(&component)?));
            }
            Some(Knot { all_blocked: at(&component), cycles })
        };
        components.into_iter().filter_map(knot).collect()
    }

    /// The shortest cycle through the first node of a sorted component.
    fn shortest_cycle(&self, component: &[usize]) -> Option<Vec<usize>> {
        let (mut came_from, mut queue) = (FxHashMap::default(), VecDeque::from([component[0]]));
        while let Some(node) = queue.pop_front() {
            for next in self.graph.neighbors(node).filter(|next| component.binary_search(next).is_ok()) {
                if next == component[0] {
                    let mut cycle: Vec<_> =
                        std::iter::successors(Some(node), |at| came_from.get(at).copied()).collect();
                    cycle.reverse();
                    return Some(cycle);
                }
                came_from.entry(next).or_insert_with(|| {
                    queue.push_back(next);
                    node
                });
            }
        }
        None
    }

    /// `ranks 0-1 wait for rank 2 in all_reduce(…) on group 0 at train.py:41`.
    pub fn describe(&self, blocked: &Blocked) -> String {
        let present: Vec<Rank> = blocked.present.iter().map(|&(rank, _)| rank).collect();
        let absent = blocked.absent_ranks();
        let whom = if absent.is_empty() { String::new() } else { format!(" for {}", words::ranks(&absent)) };
        let creation = || format!("the creation of {}", self.case.group_name(self.group(blocked)));
        let call = waiting(blocked).first().map_or_else(creation, |&spot| self.case.what_and_where(spot));
        let first_use = if matches!(blocked.reason, BlockReason::MatchedOp(_)) { "" } else { ", to connect" };
        format!("{} {}{whom} in {call}{first_use}", words::ranks(&present), words::verb("wait", present.len()))
    }

    /// A line for each of the first few blocked calls, and a count of the rest.
    pub fn describe_all(&self, all_blocked: &[&Blocked]) -> Vec<String> {
        const SHOWN: usize = 8;
        let mut rest = all_blocked.iter();
        let mut lines: Vec<_> = rest.by_ref().take(SHOWN).map(|blocked| self.describe(blocked)).collect();
        lines.dedup(); // a batch can wait for one rank twice
        let rest: Vec<_> = rest.flat_map(|blocked| waiting(blocked)).collect();
        lines.extend((!rest.is_empty()).then(|| format!("further ops hold up {}", words::ranks_at(&rest))));
        lines
    }
}

pub(super) struct Knot<'a> {
    pub all_blocked: Vec<&'a Blocked>,
    /// In each, every blocked call waits for the next, and the last for the first.
    pub cycles: Vec<Vec<&'a Blocked>>,
}
