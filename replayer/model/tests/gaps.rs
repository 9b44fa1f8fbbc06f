//! From recorded times to what a replay spends. Times here are in µs.

use commtrace_model::{Instr, Job, Options, Pace, Plan};
use commtrace_schemas::{
    Device, Done, Dtype, Entry, EventId, EventRecord, Group, HostSync, Op, OpKey, OpKind, PgId, Process, Rank, Reached,
    Record, Return, Run, Step, StreamId, StreamWait, ThreadId, Wait, Waited,
};

const US: u64 = 1_000;

/// One rank's records.
#[derive(Default)]
struct Log {
    entries: Vec<Entry>,
    ops: u64,
}

impl Log {
    fn on_gpu() -> Self {
        let device = Device { tracks_completion: true, ..Device::default() };
        Self { entries: vec![Entry::untimed(device)], ops: 0 }
    }

    fn at(&mut self, us: u64, record: impl Into<Record>) -> &mut Self {
        self.entries.push(Entry { t_ns: Some(us * US), record: record.into() });
        self
    }

    fn back(&mut self, us: u64) -> &mut Self {
        self.at(us, Return::default())
    }

    fn key(&self) -> OpKey {
        OpKey { seq: self.ops, is_p2p: false, pg_id: PgId(0) }
    }

    fn op(&mut self, us: u64, is_async: bool, stream: u32) -> &mut Self {
        self.ops += 1;
        let op = Op { kind: OpKind::AllReduce, dtype: Dtype::Float32, in_count: Some(4), is_async, ..Op::default() };
        self.at(us, Op { key: self.key(), stream: StreamId(stream), ..op })
    }

    /// When the last op's stream reached it, and when it was ready and done.
    fn ran(&mut self, [reached, ready, done]: [u64; 3]) -> &mut Self {
        let [done_ns, duration_ns, queued_ns] = [done, done - ready, ready - reached].map(|us| Some(us * US));
        self.at(done, Done { key: Some(self.key()), done_ns, duration_ns, queued_ns, ..Done::default() })
    }

    fn wait(&mut self, us: u64) -> &mut Self {
        self.at(us, Wait { key: Some(self.key()), ..Wait::default() })
    }

    fn reached(&mut self, call: u64, us: u64, passed: bool) -> &mut Self {
        self.at(us, Reached { call_ns: call * US, lag_ns: (us - call) * US, passed })
    }
}

/// What each lane of rank 0 does that takes time.
fn lanes(backend: &str, logs: Vec<Log>, pace: Pace) -> Vec<String> {
    let ranks = (0..logs.len() as u32).map(Rank).collect();
    let group = Group { ranks, backend: Some(backend.to_owned()), ..Group::default() };
    let job = Job::new(Run::default(), vec![group], logs.into_iter().map(|log| log.entries));
    let plan = Plan::new(&job, &Options { pace: Some(pace), ..Options::default() });
    let word = |instr| match instr {
        Instr::Pause(ns) => Some(format!("host {}", ns / US)),
        Instr::Compute(_, stream, ns) => Some(format!("s{stream} {}", ns / US)),
        Instr::Launch(_) => Some("op".to_owned()),
        Instr::Block(_) => Some("block".to_owned()),
        Instr::After(..) => Some("after".to_owned()),
        _ => None,
    };
    let words = plan.programs[0].lanes.iter().map(|lines| Vec::from_iter(lines.iter().filter_map(|it| word(it.instr))));
    words.map(|words| words.join(", ")).collect()
}

fn spent(backend: &str, log: Log) -> String {
    lanes(backend, vec![log], Pace::default()).remove(0)
}

#[test]
fn time_blocked_on_the_host_is_no_gap() {
    let mut log = Log::default();
    log.op(0, false, 0).back(5000).op(5200, true, 0).back(5240).wait(5500).back(9000).at(9100, Step::default());
    assert_eq!(spent("gloo", log), "op, block, host 220, op, host 280, block, host 100");
}

#[test]
fn a_long_launch_is_the_hosts_own_time_only_after_many_ops_in_a_short_time() {
    let cases = [(800, 100, "host 3100, op, host 3000"), (800, 1000, "host 1000, op"), (100, 100, "host 100, op")];
    for (ops, apart, end) in cases {
        let mut log = Log::on_gpu();
        (0..ops).for_each(|op| _ = log.op(op * apart, false, 0).back(op * apart));
        log.op(ops * apart, false, 0).back(ops * apart + 6000);
        assert!(spent("nccl", log).ends_with(end), "{ops} ops, {apart} µs apart");
    }
}

#[test]
fn a_replay_leaves_out_what_the_recorders_timing_events_cost_the_host() {
    let spent = |hook: Option<&str>, without_timing_cost| {
        let mut log = Log::on_gpu();
        log.entries.push(Entry::untimed(Process { hook: hook.map(str::to_owned), ..Process::default() }));
        log.op(0, false, 0).back(12).ran([6, 6, 13]).op(100, false, 0).back(160).ran([130, 130, 161]);
        log.op(270, false, 0).back(290);
        log.at(300, Done { key: Some(log.key()), ..Done::default() }).at(400, Step::default());
        lanes("nccl", vec![log], Pace { without_timing_cost, ..Pace::default() }).remove(0)
    };
    assert_eq!(spent(Some("native"), true), "op, host 120, op, host 140, op, host 120");
    for as_recorded in [spent(Some("native"), false), spent(None, true)] {
        assert_eq!(as_recorded, "op, host 124, op, host 150, op, host 120");
    }
}

#[test]
fn a_stream_computes_between_its_calls_and_not_while_it_waits() {
    let mut log = Log::on_gpu();
    log.at(0, Step::default()).op(100, true, 0).back(100).ran([3000, 3500, 9000]).wait(200).back(200);
    log.at(0, Waited { key: Some(log.key()), stalled_ns: 4000 * US, reached_ns: Some(5000 * US) });
    log.at(300, Step::default()).reached(300, 9700, false);
    assert_eq!(spent("nccl", log), "host 100, s0 2900, op, s0 2000, host 100, s0 700, host 100");
}

#[test]
fn a_side_stream_takes_its_own_gaps() {
    let (event, side) = (EventId(0), StreamId(2));
    for (passed, at, expected) in [(false, 1200, "s0 200, "), (true, 8004, ""), (true, 8600, "s0 7600, ")] {
        let mut log = Log::on_gpu();
        log.at(10, EventRecord { event, ..EventRecord::default() }).reached(10, 1000, false);
        log.at(11, StreamWait { event, stream: side, ..StreamWait::default() }).reached(11, 12, false);
        log.op(12, false, 2).back(12).ran([1050, 1050, 8000]);
        log.at(13, EventRecord { event, stream: side, ..EventRecord::default() }).reached(13, 8000, false);
        log.at(14, StreamWait { event, ..StreamWait::default() }).reached(14, at, passed);
        assert_eq!(spent("nccl", log), format!("s0 990, host 1, s2 50, host 1, op, host 1, {expected}host 1"));
    }
}

#[test]
fn a_sync_waits_for_compute_only_after_its_ops_are_done() {
    for (is_timed, back, expected) in [
        (true, 7000, "op, s0 2000, host 50, block, host 30"),
        (true, 5020, "op, host 50, block, host 50"),
        (false, 7000, "op, host 50, block, host 30"),
    ] {
        let mut log = Log::on_gpu();
        log.op(0, false, 0).back(0);
        if is_timed {
            log.ran([0, 0, 5000]);
        }
        log.at(50, HostSync::default()).back(back).at(back + 30, Step::default());
        assert_eq!(spent("nccl", log), expected);
    }
}

#[test]
fn a_host_that_the_driver_stopped_waits_for_the_op_and_not_for_its_time() {
    for (reached, expected) in [(30_000, "host 1000, block, host 500"), (11_000, "host 10500")] {
        let mut log = Log::on_gpu();
        log.op(0, false, 0).back(0).ran([1000, 1000, 10_000]).op(10_500, false, 0).back(10_500);
        log.ran([reached, reached, reached + 10]);
        assert_eq!(spent("nccl", log), format!("s0 1000, op, {expected}, s0 {}, op", reached - 10_500));
    }
}

#[test]
fn where_no_return_is_recorded_the_last_ranks_arrival_ends_the_wait() {
    let (mut prompt, mut late) = (Log::default(), Log::default());
    prompt.op(0, false, 0).op(52_000, false, 0);
    late.op(50_000, false, 0).op(100_000, false, 0);
    assert_eq!(lanes("nccl", vec![prompt, late], Pace::default())[0], "op, block, host 2000, op");
}

#[test]
fn the_last_arrival_is_taken_on_each_hosts_own_clock() {
    let on_host = |host: &str, ahead: u64, times: [u64; 3]| {
        let (mut log, [first, second, third]) = (Log::default(), times.map(|us| us + ahead));
        log.at(ahead, Process { host: Some(host.to_owned()), ..Process::default() });
        log.op(first, false, 0).ran([first, first, first + 10]).op(second, false, 0).op(third, false, 0);
        log
    };
    let logs = vec![on_host("a", 0, [0, 10, 52_000]), on_host("b", 7_000_000, [0, 50_000, 100_000])];
    assert_eq!(lanes("nccl", logs, Pace::default())[0], "op, block, op, block, host 2000, op");
}

#[test]
fn a_thread_that_wakes_every_few_steps_keeps_in_step() {
    let mut log = Log::default();
    let (writer, sync) = (ThreadId(1), HostSync { thread: ThreadId(1), ..HostSync::default() });
    for step in 1..=4 {
        log.at(step * 1000, Step::default());
        if step % 2 == 0 {
            log.at(step * 1000 + 70, sync.clone()).at(step * 1000 + 70, Return { thread: writer, failed: false });
        }
    }
    assert_eq!(lanes("gloo", vec![log], Pace::default())[1], "after, host 70, after, host 70");
}

#[test]
fn gaps_are_scaled_and_then_capped() {
    let mut log = Log::default();
    log.at(0, Step::default()).at(100, Step::default()).at(1_000_000, Step::default());
    assert_eq!(
        lanes("gloo", vec![log], Pace { scales: vec![0.5], max_gap_ns: Some(300 * US), ..Pace::default() }),
        ["host 50, host 300"]
    );
}
