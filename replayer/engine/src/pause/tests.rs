//! The gaps that a replay schedules, neither shorter nor longer, by the fake clock. Times here are in µs.

use std::time::Duration;

use commtrace_model::{Job, Options, Pace, Plan};
use commtrace_schemas::{Compute, Dtype, Entry, Group, Op, OpKey, OpKind, PgId, Rank, Record, Return, Run};

use super::{Pacer, clock};
use crate::{Backend, Ending, RunConfig, Watcher};

const US: u64 = 1_000;
/// One that is spent awake, one sleep, and many sleeps.
const GAPS: [u64; 3] = [120, 20_000, 3_000_000];

fn all_reduce(seq: u64) -> Op {
    let key = OpKey { seq, is_p2p: false, pg_id: PgId(0) };
    Op { key, kind: OpKind::AllReduce, dtype: Dtype::Float32, in_count: Some(4), out_count: Some(4), ..Op::default() }
}

/// A rank whose host works for each of [`GAPS`] between two ops.
fn host_gaps() -> Vec<Entry> {
    let (mut entries, mut t_ns) = (Vec::new(), 0);
    for (seq, gap) in (1..).zip([0].iter().chain(&GAPS)) {
        t_ns += gap * US;
        let records = [all_reduce(seq).into(), Return::default().into()];
        entries.extend(records.map(|record| Entry { t_ns: Some(t_ns), record }));
    }
    entries
}

/// A rank whose stream does.
fn stream_gaps() -> Vec<Entry> {
    let mut entries = vec![Entry::untimed(all_reduce(1))];
    for (seq, gap) in (2..).zip(GAPS) {
        entries.push(Entry::untimed(Compute { duration_ns: gap * US, ..Compute::default() }));
        entries.push(Entry::untimed(all_reduce(seq)));
    }
    entries
}

/// The times between the completions of a replay on `cpu`.
fn replayed(backend: &str, entries: Vec<Entry>, pace: Option<Pace>) -> Vec<u64> {
    let _alone = clock::IN_USE.lock();
    let group = Group { ranks: vec![Rank(0)], backend: Some(backend.to_owned()), ..Group::default() };
    let (job, options) = (
        Job::new(Run { world_size: 1, ..Run::default() }, vec![group], [entries].into_iter()),
        Options { pace, ..Options::default() },
    );
    let replay = Backend::Cpu
        .replay(&job, &Plan::new(&job, &options), &options, RunConfig::default(), &Watcher::default())
        .unwrap();
    assert_eq!((replay.ending, replay.ops_completed), (Ending::Completed, 4));
    let mut done_ns = Vec::new();
    replay.trace.for_each_record(Rank(0), |entry| {
        if let Record::Done(done) = entry.record {
            done_ns.extend(done.done_ns);
        }
    });
    done_ns.windows(2).map(|pair| (pair[1] - pair[0]) / US).collect()
}

#[test]
fn a_replay_spends_each_gap_once_as_it_is_scaled_and_capped() {
    for (backend, entries) in [("gloo", host_gaps as fn() -> _), ("nccl", stream_gaps)] {
        assert_eq!(replayed(backend, entries(), Some(Pace::default())), GAPS, "{backend}");
        let pace = Pace { scales: vec![0.5], max_gap_ns: Some(700_000 * US), ..Pace::default() };
        assert_eq!(replayed(backend, entries(), Some(pace)), [60, 10_000, 700_000], "{backend}");
        assert_eq!(replayed(backend, entries(), None), [0; 3], "{backend}");
    }
}

#[test]
fn a_little_of_a_lanes_own_work_is_taken_off_its_next_pause() {
    let _alone = clock::IN_USE.lock();
    let mut pacer = Pacer::default();
    pacer.resume();
    for (work, was_stopped, expected) in [(1, false, 999), (150, false, 850), (9000, false, 800), (150, true, 1000)] {
        clock::sleep(Duration::from_micros(work));
        if was_stopped {
            pacer.resume();
        }
        let start_ns = clock::now_ns();
        pacer.pause(1000 * US, || Ok::<_, ()>(())).unwrap();
        assert_eq!(clock::now_ns() - start_ns, expected * US);
    }
}
