//! Long programs, and what a bounded shard would keep of a trace.

use commtrace_engine::{Backend, Replay, RunConfig, Watcher};
use commtrace_model::{Job, Options, Plan};
use commtrace_schemas::tally::Tally;
use commtrace_schemas::{Entry, Rank, Record, Step, StepSource, Trace, jsonl};
use proptest::prelude::*;

use crate::program::{Call, Program, healthy};

/// About how many events a long program has: enough for a tail that has been widened once to be worth trying.
const EVENTS: usize = 720;

#[derive(Clone)]
pub struct Long {
    pub program: Program,
    /// How many events a step has, if the steps are marked.
    pub step: Option<usize>,
    /// Whether its trace is that of a run on the `cpu` backend, which has returns and times, and stops where it hangs.
    pub is_run: bool,
}

/// A failure prints the trace, which says more.
impl std::fmt::Debug for Long {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ranks, steps of {:?}, run: {}", self.program.ranks.len(), self.step, self.is_run)
    }
}

/// A healthy program whose loop goes round many more times.
pub fn long() -> impl Strategy<Value = Long> {
    (healthy(), any::<[bool; 2]>()).prop_map(|(mut program, [has_steps, is_run])| {
        let (round, rounds) = (program.events, EVENTS / program.events);
        for rank in &mut program.ranks {
            let barrier = rank.calls.pop().expect("each rank ends with one");
            let later = |call: &Call, by: usize| Call { event: call.event + by * round, ..call.clone() };
            let calls = (0..rounds).flat_map(|by| rank.calls.iter().map(move |call| later(call, by)));
            rank.calls = calls.chain([later(&barrier, rounds - 1)]).collect();
        }
        program.events *= rounds;
        Long { program, step: has_steps.then_some(round), is_run }
    })
}

impl Long {
    pub fn with_trace<T>(&self, work: impl FnOnce(&Trace) -> T) -> T {
        let written = edited(&self.program.trace(), |rank, entries| {
            let (mut calls, mut steps, mut marked) = (self.program.ranks[rank.index()].calls.iter(), 0, Vec::new());
            for entry in entries {
                let call = matches!(entry.record, Record::Op(_)).then(|| calls.next()).flatten();
                while call.zip(self.step).is_some_and(|(call, step)| steps < call.event / step) {
                    marked.push(Entry::untimed(Step { source: StepSource::User, ..Step::default() }));
                    steps += 1;
                }
                marked.push(entry);
            }
            marked
        });
        if self.is_run { work(&replay(&written).trace) } else { work(&written) }
    }
}

fn edited(trace: &Trace, edit: impl Fn(Rank, Vec<Entry>) -> Vec<Entry>) -> Trace {
    let ranks = trace.ranks().map(|rank| (rank, edit(rank, trace.read_rank(rank))));
    Trace::from_records(trace.run.clone(), trace.groups.clone(), ranks.collect())
}

/// `lose` says how many of its records a rank drops, given how many it has.
pub fn without_oldest(trace: &Trace, lose: impl Fn(Rank, usize) -> usize) -> Trace {
    edited(trace, |rank, mut entries| {
        let (rest, mut tally) = (entries.split_off(lose(rank, entries.len())), Tally::default());
        if !entries.is_empty() {
            trace.groups.iter().for_each(|group| tally.join(group, rank));
            entries.iter().for_each(|entry| tally.observe_at(entry.t_ns, &entry.record));
            entries.retain(|entry| entry.record.is_lasting());
            entries.push(Entry::untimed(tally.counts()));
        }
        entries.extend(rest);
        entries
    })
}

pub fn replay(trace: &Trace) -> Replay {
    let (job, options) = (Job::of(trace), Options::default());
    Backend::Cpu
        .replay(&job, &Plan::new(&job, &options), &options, RunConfig::default(), &Watcher::default())
        .expect("the replay starts")
}

pub fn lines(trace: &Trace) -> String {
    let mut text = Vec::new();
    jsonl::write(trace, &mut text).expect("memory takes any write");
    String::from_utf8_lossy(&text).into_owned()
}
