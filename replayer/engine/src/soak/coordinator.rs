//! The one place that says whether a soak has another round.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use commtrace_analysis::soak::Meter;
use commtrace_model::Plan;
use commtrace_schemas::Rank;
use serde::{Deserialize, Serialize};

use super::Soak;
use crate::{Ending, Watcher, WrongData};

/// After Ctrl-C, the round in flight gets this long to end, so that the last round's trace is whole.
const GRACE: Duration = Duration::from_secs(1);

/// What a rank hands in at the end of a round.
#[derive(Serialize, Deserialize)]
pub(crate) struct RoundResult {
    /// For each op, in the order of launch: its size in bytes, and its share of its launch's time in ns.
    pub ops: Vec<[u64; 2]>,
    pub wrong: Option<WrongData>,
}

/// How far a soak got.
pub struct Soaked {
    /// How many rounds began. The run's trace is that of the last.
    pub rounds: u32,
    pub elapsed: Duration,
    /// Of the clean rounds.
    pub meter: Meter,
    /// The first wrong element of each rank that found one, in the last round.
    pub wrong: Vec<WrongData>,
}

pub(crate) struct Coordinator<'a> {
    plan: &'a Plan,
    soak: Soak,
    meter: Meter,
    most_rounds: u32,
    began: Instant,
    /// Set when the ranks have stopped.
    elapsed: Duration,
    watcher: &'a Watcher<'a>,
    cancelled_at: Option<Instant>,
    was_cut_short: bool,
    /// Those that have begun.
    rounds: u32,
    /// Of this round: how many results are in, and for each matched op its largest size and least time.
    results: usize,
    matched_ops: Vec<Option<[u64; 2]>>,
    wrong: BTreeMap<Rank, WrongData>,
}

impl<'a> Coordinator<'a> {
    pub fn new(plan: &'a Plan, soak: Soak, most_rounds: u32, watcher: &'a Watcher<'a>) -> Self {
        Self {
            plan,
            soak,
            meter: Meter::default(),
            most_rounds,
            began: Instant::now(),
            elapsed: Duration::ZERO,
            watcher,
            cancelled_at: None,
            was_cut_short: false,
            rounds: 1,
            results: 0,
            matched_ops: vec![None; plan.matched_ops.len()],
            wrong: BTreeMap::new(),
        }
    }

    /// Comes when the ranks are ready to run.
    pub fn start_clock(&mut self) {
        self.began = Instant::now();
    }

    /// Comes when they have stopped, and before they are taken down.
    pub fn stop_clock(&mut self) {
        self.elapsed = self.began.elapsed();
    }

    /// At the last result of a round, says whether another round follows.
    pub fn take(&mut self, rank: Rank, result: RoundResult) -> Option<bool> {
        let parts = self.plan.program(rank).launches.iter().flat_map(|launch| &launch.parts);
        for (part, [bytes, ns]) in parts.zip(result.ops) {
            let known = self.matched_ops[part.matched.index()].get_or_insert([bytes, ns]);
            *known = [known[0].max(bytes), known[1].min(ns)];
        }
        self.found(result.wrong);
        self.results += 1;
        (self.results == self.plan.programs.len()).then(|| self.end_round())
    }

    /// Takes in wrong data, which may be from a rank that never ended its round.
    pub fn found(&mut self, wrong: Option<WrongData>) {
        self.wrong.extend(wrong.map(|wrong| (wrong.rank, wrong)));
    }

    /// Whether the user has stopped the soak, and its round has had its time to end.
    pub fn gives_up(&mut self) -> bool {
        self.watcher.cancelled.load(Relaxed) && self.cancelled_at.get_or_insert_with(Instant::now).elapsed() > GRACE
    }

    /// Turns how the ranks ended into how the soak did.
    pub fn conclude(self, ending: &mut Ending) -> Soaked {
        let wrong: Vec<_> = self.wrong.into_values().collect();
        match (&*ending, wrong.first()) {
            (Ending::Completed | Ending::Cancelled, Some(first)) => *ending = Ending::WrongData(first.clone()),
            (Ending::Completed, None) if self.was_cut_short => *ending = Ending::Cancelled,
            _ => {}
        }
        Soaked { rounds: self.rounds, elapsed: self.elapsed, meter: self.meter, wrong }
    }

    fn end_round(&mut self) -> bool {
        if !self.wrong.is_empty() {
            return false;
        }
        // Each op counts once, with the time that it took once its last rank was ready.
        let ops = self.matched_ops.iter_mut().filter_map(Option::take).filter(|&[bytes, _]| bytes > 0);
        let [bytes, ns] = ops.fold([0, 0], |sums: [u64; 2], op| [0, 1].map(|at| sums[at].saturating_add(op[at])));
        let ended = self.began.elapsed();
        self.meter.add(ended.as_secs_f64(), bytes, ns);
        (self.watcher.on_round)(&self.meter, ended);
        let is_over = self.rounds == self.most_rounds || self.soak.duration.is_some_and(|limit| ended >= limit);
        self.was_cut_short = !is_over && self.watcher.cancelled.load(Relaxed);
        let goes_on = !is_over && !self.was_cut_short;
        (self.rounds, self.results) = (self.rounds + u32::from(goes_on), 0);
        goes_on
    }
}
