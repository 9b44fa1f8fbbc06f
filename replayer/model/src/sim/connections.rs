//! The handshakes by which NCCL connects ranks within a launch.
//!
//! A launch takes its new peers in turns, by their distance around the communicator: first the rank one place on, to
//! which it sends, with the rank one place back, from which it receives. It goes through the turns twice, once to
//! exchange addresses and once to confirm, and in each it waits for those peers. So a rank confirms to its first peer
//! only when its last has answered, and batches whose messages would all get through can still hang at their first use.

use std::collections::VecDeque;

use commtrace_schemas::Rank;
use rustc_hash::FxHashMap;

use crate::{LaunchId, MatchedOpId, Plan};

pub const PASSES: usize = 2;

/// The partners that a launch waits for at one time.
pub struct Turn<T> {
    pub pass: usize,
    pub parts: Vec<T>,
}

/// The turns of a launch, from the [distance](Plan::distance) of each of its first uses.
pub fn turns<T: Copy>(mut parts: Vec<(usize, T)>) -> impl Iterator<Item = Turn<T>> {
    parts.sort_by_key(|&(distance, _)| distance);
    let alike = parts.chunk_by(|a, b| a.0 == b.0).map(|turn| turn.iter().map(|&(_, part)| part).collect());
    let alike: Vec<Vec<T>> = alike.collect();
    (0..PASSES).flat_map(move |pass| alike.clone().into_iter().map(move |parts| Turn { pass, parts }))
}

type Launch = (Rank, LaunchId);

#[derive(Default)]
pub(super) struct Connections {
    /// For a matched op and a pass, the launches that have come.
    came: FxHashMap<(MatchedOpId, usize), Vec<Launch>>,
    /// The launches that are not through, each with the turn that it is in and those after it.
    pending: FxHashMap<Launch, VecDeque<Turn<MatchedOpId>>>,
}

impl Connections {
    /// Begins a launch's handshakes. Returns the launches that are through thereby, which may include this one.
    pub fn begin(&mut self, plan: &Plan, launch: Launch) -> Vec<Launch> {
        let parts = plan.program(launch.0).launch(launch.1).parts.iter().filter(|part| part.first_use);
        // In a replay's later rounds they are connected.
        let matched_ops = parts.map(|part| part.matched).filter(|&id| !self.is_full(plan, id, PASSES - 1));
        let turns = VecDeque::from_iter(turns(matched_ops.map(|id| (plan.distance(plan.matched(id)), id)).collect()));
        let mut awake = vec![launch];
        turns.front().into_iter().for_each(|turn| self.come(plan, launch, turn, &mut awake));
        self.pending.insert(launch, turns);
        self.advance(plan, awake)
    }

    /// Lets a launch through without its partners. Returns the same.
    pub fn waive(&mut self, plan: &Plan, launch: Launch) -> Vec<Launch> {
        let Some(turns) = self.pending.get_mut(&launch).map(std::mem::take) else { return Vec::new() };
        let mut awake = vec![launch];
        turns.iter().skip(1).for_each(|turn| self.come(plan, launch, turn, &mut awake));
        self.advance(plan, awake)
    }

    /// The matched op in which a launch waits for a partner.
    pub fn awaited(&self, plan: &Plan, launch: Launch) -> Option<MatchedOpId> {
        let turn = self.pending.get(&launch)?.front()?;
        turn.parts.iter().copied().find(|&id| !self.is_full(plan, id, turn.pass))
    }

    /// The ranks that have come to the first pass of a matched op that lacks any.
    pub fn present(&self, plan: &Plan, matched: MatchedOpId) -> impl Iterator<Item = Rank> {
        let pass = (0..PASSES).find(|&pass| !self.is_full(plan, matched, pass));
        pass.and_then(|pass| self.came.get(&(matched, pass))).into_iter().flatten().map(|&(rank, _)| rank)
    }

    fn is_full(&self, plan: &Plan, matched: MatchedOpId, pass: usize) -> bool {
        self.came.get(&(matched, pass)).is_some_and(|came| came.len() >= plan.matched(matched).size())
    }

    fn come(&mut self, plan: &Plan, launch: Launch, turn: &Turn<MatchedOpId>, awake: &mut Vec<Launch>) {
        for &matched in &turn.parts {
            let came = self.came.entry((matched, turn.pass)).or_default();
            came.push(launch);
            if came.len() == plan.matched(matched).size() {
                awake.extend(came.iter());
            }
        }
    }

    fn advance(&mut self, plan: &Plan, mut awake: Vec<Launch>) -> Vec<Launch> {
        let mut through = Vec::new();
        while let Some(launch) = awake.pop() {
            if self.awaited(plan, launch).is_some() {
                continue;
            }
            let Some(mut turns) = self.pending.remove(&launch) else { continue };
            turns.pop_front();
            let Some(next) = turns.front() else {
                through.push(launch);
                continue;
            };
            self.come(plan, launch, next, &mut awake);
            self.pending.insert(launch, turns);
            awake.push(launch);
        }
        through
    }
}
