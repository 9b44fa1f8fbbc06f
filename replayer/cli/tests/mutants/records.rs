//! A job's records, call by call, so that they can be edited.

use std::collections::{BTreeMap, HashMap};

use commtrace_model::Job;
use commtrace_schemas::{Done, Entry, Group, Op, OpKey, Rank, Record, Run, Trace, Wait, Waited};

#[derive(Clone)]
pub struct Records {
    pub run: Run,
    pub groups: Vec<Group>,
    pub ranks: Vec<RankRecords>,
}

#[derive(Clone, Default)]
pub struct RankRecords {
    /// All that comes before its first call, and its stacks.
    pub context: Vec<Entry>,
    pub calls: Vec<Call>,
    pub end: Vec<Entry>,
}

/// A call, with all that became of it and any step mark after it.
#[derive(Clone)]
pub struct Call {
    pub step: usize,
    pub entries: Vec<Entry>,
}

impl Call {
    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.entries.iter().filter_map(|it| if let Record::Op(op) = &it.record { Some(op) } else { None })
    }

    pub fn ops_mut(&mut self) -> impl Iterator<Item = &mut Op> {
        self.entries.iter_mut().filter_map(|it| if let Record::Op(op) = &mut it.record { Some(op) } else { None })
    }

    pub fn waits_for(&self, key: OpKey) -> bool {
        matches!(self.entries[0].record, Record::Wait(Wait { key: Some(own), .. }) if own == key)
    }

    /// Takes out the marks after it, and which threads work for which.
    pub fn take_context(&mut self) -> Vec<Entry> {
        self.entries.extract_if(.., |it| matches!(it.record, Record::Step(_) | Record::Thread(_))).collect()
    }
}

pub fn key_of(record: &mut Record) -> Option<&mut OpKey> {
    match record {
        Record::Op(Op { key, .. }) => Some(key),
        Record::Wait(Wait { key, .. }) | Record::Done(Done { key, .. }) | Record::Waited(Waited { key, .. }) => {
            key.as_mut()
        }
        _ => None,
    }
}

impl Records {
    pub fn of(job: Job) -> Self {
        let ends = Vec::from_iter(job.ranks.iter().map(|it| Vec::from_iter(it.steps.iter().map(|step| step.calls))));
        let trace = job.into_trace();
        let ranks = trace.ranks().zip(ends).map(|(rank, ends)| RankRecords::of(trace.read_rank(rank), &ends)).collect();
        Self { run: trace.run.clone(), groups: trace.groups.clone(), ranks }
    }

    pub fn job(&self) -> Job {
        let entries = |rank: &RankRecords| {
            let calls = rank.calls.iter().flat_map(|call| &call.entries);
            rank.context.iter().chain(calls).chain(&rank.end).cloned().collect()
        };
        let ranks = BTreeMap::from_iter((0..).map(Rank).zip(self.ranks.iter().map(entries)));
        Job::of(&Trace::from_records(self.run.clone(), self.groups.clone(), ranks))
    }
}

impl RankRecords {
    /// `ends` says after how many calls each step ends.
    fn of(entries: Vec<Entry>, ends: &[usize]) -> Self {
        use Record::*;
        let mut this = Self::default();
        for entry in entries {
            let begins_call = match &entry.record {
                Op(op) => this.calls.last().and_then(|call| call.ops().next()).is_none_or(|first| first.key != op.key),
                it => {
                    matches!(it, Wait(_) | NewGroup(_) | DestroyGroup(_) | EventRecord(_) | StreamWait(_) | HostSync(_))
                }
            };
            let step = ends.partition_point(|&end| end <= this.calls.len());
            this.calls.extend(begins_call.then(|| Call { step, entries: Vec::new() }));
            match (&entry.record, this.calls.last_mut()) {
                (End(_), _) => this.end.push(entry),
                (Stack(_), _) | (_, None) => this.context.push(entry),
                (_, Some(call)) => call.entries.push(entry),
            }
        }
        this
    }

    /// Gives the ops the numbers that a recorder would have.
    pub fn renumber(&mut self) {
        let (mut counters, mut keys) = (HashMap::<_, u64>::new(), HashMap::new());
        for key in self.calls.iter_mut().flat_map(|call| &mut call.entries).filter_map(|it| key_of(&mut it.record)) {
            let next = || *counters.entry((key.pg_id, key.is_p2p)).and_modify(|seq| *seq += 1).or_insert(1);
            key.seq = *keys.entry(*key).or_insert_with(next);
        }
    }
}
