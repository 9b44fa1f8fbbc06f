//! The graph of who waits for whom. Its nodes are standstills, and an edge leads to what holds an absent rank.

use std::collections::VecDeque;

use commtrace_plan::{Absence, CommKind, Obstacle, Standstill};
use commtrace_schemas::{PgId, Rank};
use petgraph::algo::kosaraju_scc;
use petgraph::graphmap::DiGraphMap;
use rustc_hash::{FxHashMap, FxHashSet};

use super::case::{Case, Spot};
use super::words;

pub(super) struct Waits<'a> {
    case: Case<'a>,
    pub standstills: &'a [Standstill],
    graph: DiGraphMap<usize, ()>,
    pub knots: Vec<Knot<'a>>,
    /// The obstacles that are in any knot.
    pub knotted: FxHashSet<Obstacle>,
}

/// The calls in which ranks wait at a standstill.
pub(super) fn waiting(standstill: &Standstill) -> Vec<Spot> {
    standstill.present.iter().filter_map(|&(rank, call)| Some((rank, call?))).collect()
}

impl<'a> Waits<'a> {
    pub fn new(case: Case<'a>, standstills: &'a [Standstill]) -> Self {
        let mut waits =
            Self { case, standstills, graph: DiGraphMap::new(), knots: Vec::new(), knotted: FxHashSet::default() };
        for (from, standstill) in standstills.iter().enumerate() {
            for &obstacle in standstill.absent.iter().flat_map(|absence| &absence.held_by) {
                if let Some(to) = waits.index_of(obstacle) {
                    waits.graph.add_edge(from, to, ());
                }
            }
        }
        waits.knots = waits.find_knots();
        waits.knotted = waits.knots.iter().flat_map(|knot| &knot.standstills).map(|place| place.obstacle).collect();
        waits
    }

    fn index_of(&self, obstacle: Obstacle) -> Option<usize> {
        self.standstills.binary_search_by_key(&obstacle, |standstill| standstill.obstacle).ok()
    }

    /// Where an absent rank waits instead.
    pub fn holding(&self, absence: &Absence) -> impl Iterator<Item = &'a Standstill> {
        absence.held_by.iter().filter_map(|&obstacle| Some(&self.standstills[self.index_of(obstacle)?]))
    }

    /// Where any of a standstill's absent ranks waits instead, each place once.
    pub fn holding_any(&self, standstill: &Standstill) -> Vec<&'a Standstill> {
        let mut places: Vec<_> = standstill.absent.iter().flat_map(|absence| self.holding(absence)).collect();
        places.sort_by_key(|place| place.obstacle);
        places.dedup_by_key(|place| place.obstacle);
        places
    }

    pub fn group(&self, standstill: &Standstill) -> PgId {
        self.case.plan.comm(standstill.obstacle.comm(self.case.plan)).pg_id
    }

    /// Whether it is a send or a receive, and so needs just one other rank.
    pub fn is_message(&self, standstill: &Standstill) -> bool {
        match standstill.obstacle {
            Obstacle::Connect(comm) => matches!(self.case.plan.comm(comm).kind, CommKind::Pair | CommKind::Channel),
            Obstacle::FirstUse(id) | Obstacle::Meeting(id) => self.case.plan.meeting(id).message.is_some(),
        }
    }

    /// The ranks that wait at `place` and are therefore absent from `other`.
    pub fn torn(&self, place: &Standstill, other: &Standstill) -> Vec<Spot> {
        let held = other.absent.iter().filter(|absence| absence.held_by.contains(&place.obstacle));
        let held: FxHashSet<_> = held.map(|absence| absence.rank).collect();
        waiting(place).into_iter().filter(|(rank, _)| held.contains(rank)).collect()
    }

    /// Each set of standstills that wait for each other, with its cycles of two, or else with one longer cycle.
    fn find_knots(&self) -> Vec<Knot<'a>> {
        let at = |indices: &[usize]| indices.iter().map(|&index| &self.standstills[index]).collect::<Vec<_>>();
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
            Some(Knot { standstills: at(&component), cycles })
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
    pub fn describe(&self, standstill: &Standstill) -> String {
        let present: Vec<Rank> = standstill.present.iter().map(|&(rank, _)| rank).collect();
        let absent = standstill.absent_ranks();
        let whom = if absent.is_empty() { String::new() } else { format!(" for {}", words::ranks(&absent)) };
        let creation = || format!("the creation of {}", self.case.group_name(self.group(standstill)));
        let call = waiting(standstill).first().map_or_else(creation, |&spot| self.case.what_and_where(spot));
        let first_use = if matches!(standstill.obstacle, Obstacle::Meeting(_)) { "" } else { ", to connect" };
        format!("{} {}{whom} in {call}{first_use}", words::ranks(&present), words::verb("wait", present.len()))
    }

    /// A line for each of the first few standstills, and a count of the rest.
    pub fn describe_all(&self, standstills: &[&Standstill]) -> Vec<String> {
        const SHOWN: usize = 8;
        let mut rest = standstills.iter();
        let mut lines: Vec<_> = rest.by_ref().take(SHOWN).map(|standstill| self.describe(standstill)).collect();
        lines.dedup(); // a batch can wait for one rank twice
        let rest: Vec<_> = rest.flat_map(|standstill| waiting(standstill)).collect();
        lines.extend((!rest.is_empty()).then(|| format!("further ops hold up {}", words::ranks_at(&rest))));
        lines
    }
}

pub(super) struct Knot<'a> {
    pub standstills: Vec<&'a Standstill>,
    /// In each, every standstill waits for the next, and the last for the first.
    pub cycles: Vec<Vec<&'a Standstill>>,
}
