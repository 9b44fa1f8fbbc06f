//! Jobs that are read in part: without their repeats, or from the middle.

mod repeats;
mod resumed;

use std::collections::HashMap;

use commtrace_analysis::findings::{CheckOptions, Diagnosis, Kind, check};
use commtrace_model::Job;
use commtrace_schemas::{
    Dtype, End, EndState, Entry, Group, Op, OpKey, OpKind, PgId, Rank, Record, Return, Run, Trace, Wait,
};

/// One rank's records, a millisecond apart.
#[derive(Default)]
struct Log {
    entries: Vec<Entry>,
    seqs: HashMap<(u32, bool), u64>,
}

impl Log {
    fn now(&self) -> u64 {
        1_000_000 * self.entries.len() as u64
    }

    fn put(&mut self, record: impl Into<Record>) -> &mut Self {
        self.entries.push(Entry::at(self.now(), record));
        self
    }

    fn call(&mut self, record: impl Into<Record>) -> &mut Self {
        self.put(record).put(Return::default())
    }

    /// The next op on a group. It is not written yet.
    fn op(&mut self, pg_id: u32, kind: OpKind, count: u64) -> Op {
        let seq = *self.seqs.entry((pg_id, kind.is_p2p())).and_modify(|seq| *seq += 1).or_insert(1);
        let key = OpKey { seq, is_p2p: kind.is_p2p(), pg_id: PgId(pg_id) };
        Op { key, kind, dtype: Dtype::Float32, in_count: Some(count), out_count: Some(count), ..Op::default() }
    }

    fn all_reduce(&mut self, pg_id: u32) -> &mut Self {
        let op = self.op(pg_id, OpKind::AllReduce, 4);
        self.call(op)
    }

    fn end(&mut self, state: EndState) {
        self.put(End::new(state));
    }
}

fn wait(op: &Op) -> Wait {
    Wait { key: Some(op.key), graph: op.graph, ..Wait::default() }
}

/// Groups are given by their members.
fn trace(world_size: u32, groups: &[Vec<u32>], write: impl Fn(u32, &mut Log)) -> Trace {
    let group = |(id, ranks): (u32, &Vec<u32>)| Group {
        pg_id: PgId(id),
        ranks: ranks.iter().copied().map(Rank).collect(),
        ..Group::default()
    };
    let records = |rank| {
        let mut log = Log::default();
        write(rank, &mut log);
        (Rank(rank), log.entries)
    };
    let run = Run { world_size, ..Run::default() };
    Trace::from_records(run, (0..).zip(groups).map(group).collect(), (0..world_size).map(records).collect())
}

fn diagnose(job: &Job) -> Diagnosis {
    check(job, &CheckOptions { rocm: true, hang_timeout: None, data: false })
}

fn kinds(job: &Job) -> Vec<Kind> {
    diagnose(job).findings.iter().map(|finding| finding.kind).collect()
}
