use commtrace_recorder::{Caller, WaitMode, lock};
use commtrace_schemas::OpKind::{AllReduce, Recv, Send};
use commtrace_schemas::shard::now_ns;
use commtrace_schemas::{Done, Op, OpKind, PgId, Rank, Reached, Record, StepSource, ThreadId, Waited};

use crate::rig::{DEFAULT, LIBRARY, Rig, SIDE, on, until};

fn done(rig: &Rig) -> Vec<Done> {
    rig.records(|record| if let Record::Done(done) = record { Some(done) } else { None })
}

fn waited(rig: &Rig) -> Vec<Waited> {
    rig.records(|record| if let Record::Waited(waited) = record { Some(waited) } else { None })
}

fn reached(rig: &Rig) -> Vec<Reached> {
    rig.records(|record| if let Record::Reached(reached) = record { Some(reached) } else { None })
}

fn later() -> u64 {
    std::thread::sleep(std::time::Duration::from_millis(2));
    now_ns()
}

/// Lets a stream reach what it holds a little later, and returns when that was.
fn complete(rig: &Rig, stream: usize) -> u64 {
    let now = later();
    rig.gpu.complete_at(stream, now);
    now
}

#[test]
fn an_op_is_ready_when_its_caller_and_its_communicator_are() {
    let rig = Rig::timed();
    let group = rig.group("nccl", &[0, 1]);
    rig.issue(group, AllReduce, on(DEFAULT), Some(LIBRARY));
    rig.issue(group, AllReduce, on(DEFAULT), Some(SIDE));
    // This later marker sets the clock. Else the caller's stream could pass for idle, depending on when a poll falls.
    let stepped = later();
    rig.recorder.step(StepSource::User, on(DEFAULT));
    let called = complete(&rig, DEFAULT);
    until(|| !reached(&rig).is_empty());
    let [first, second] = [LIBRARY, SIDE].map(|stream| complete(&rig, stream));
    until(|| done(&rig).len() == 2);
    let times: Vec<_> = done(&rig).iter().map(|done| (done.queued_ns.unwrap(), done.duration_ns.unwrap())).collect();
    assert_eq!(times, [(0, first - called), (first - called, second - first)]);
    assert!((stepped..=second).contains(&done(&rig)[1].done_ns.unwrap()));
}

#[test]
fn waits_in_a_row_share_the_stall_between_them() {
    let rig = Rig::timed();
    let group = rig.group("nccl", &[0, 1]);
    let tickets = [LIBRARY, LIBRARY + 1, LIBRARY + 2].map(|ran_on| rig.issue(group, Send, on(DEFAULT), Some(ran_on)));
    complete(&rig, DEFAULT);
    complete(&rig, LIBRARY);
    for (index, ticket) in tickets.iter().enumerate() {
        rig.recorder.enter_wait(ticket, on(DEFAULT), WaitMode { follows_wait: index > 0, ..WaitMode::default() });
    }
    rig.recorder.leave(ThreadId(0), false);
    let [waiting, second, third] = [DEFAULT, LIBRARY + 1, LIBRARY + 2].map(|stream| complete(&rig, stream));
    until(|| waited(&rig).len() == 3);
    let stalls: Vec<_> = waited(&rig).iter().map(|waited| (waited.key.unwrap().seq, waited.stalled_ns)).collect();
    assert_eq!(stalls, [(1, 0), (2, second - waiting), (3, third - second)]);
}

#[test]
fn a_stream_wait_is_timed_from_before_it_where_the_hook_can_tell() {
    let rig = Rig::timed();
    let (recorder, thread) = (&rig.recorder, ThreadId(0));
    recorder.record_event(100, SIDE, thread);
    recorder.wait_event(100, DEFAULT, thread, &mut recorder.before_stream_wait(DEFAULT));
    recorder.wait_event(100, DEFAULT, thread, &mut None);
    recorder.step(StepSource::User, on(DEFAULT));
    complete(&rig, SIDE);
    complete(&rig, DEFAULT);
    until(|| reached(&rig).len() == 4);
    let mut reached = reached(&rig);
    reached.sort_by_key(|reached| reached.call_ns);
    assert_eq!(Vec::from_iter(reached.iter().map(|reached| reached.passed)), [false, false, true, false]);
}

#[test]
fn events_go_back_to_the_pool() {
    let rig = Rig::timed();
    let group = rig.group("nccl", &[0, 1]);
    for round in 1..=5 {
        rig.issue_block(group);
        rig.recorder.forgo(rig.recorder.before_stream_wait(DEFAULT).unwrap());
        complete(&rig, DEFAULT);
        complete(&rig, LIBRARY);
        until(|| done(&rig).len() == round);
    }
    // Three a round, the clock's own, and two that may still have been on their way back.
    assert!(lock(&rig.gpu.0).events.len() <= 6);
    assert!(done(&rig).iter().all(|done| done.duration_ns.is_some()));
}

#[test]
fn without_timing_only_completion_is_kept() {
    let rig = Rig::new();
    let ticket = rig.issue(rig.group("nccl", &[0, 1]), AllReduce, on(DEFAULT), Some(LIBRARY));
    rig.recorder.enter_wait(&ticket, on(DEFAULT), WaitMode::default());
    rig.recorder.record_event(100, DEFAULT, ThreadId(0));
    rig.recorder.step(StepSource::User, on(DEFAULT));
    complete(&rig, LIBRARY);
    until(|| !done(&rig).is_empty());
    assert_eq!(done(&rig), [Done { key: Some(ticket.key), ..Done::default() }]);
    assert_eq!(lock(&rig.gpu.0).events.len(), 1);
}

#[test]
fn each_first_use_accounts_for_the_memory_that_it_takes() {
    let rig = Rig::new();
    let call = |pg_id: PgId, kind: OpKind, caller: Caller, takes: u64| {
        let op = Op { kind, peer: kind.is_p2p().then_some(Rank(1)), ..Op::default() };
        let mut ticket = rig.recorder.enter_op(pg_id, caller, &mut vec![op]).unwrap();
        lock(&rig.gpu.0).used_memory += takes;
        rig.recorder.leave_op(caller.thread, &mut ticket, None, false);
    };
    let (group, on_host) = (rig.group("nccl", &[0, 3]), rig.group("gloo", &[0, 3]));
    for (kind, takes) in [(AllReduce, 100), (AllReduce, 1), (Send, 20), (Recv, 1)] {
        call(group, kind, on(DEFAULT), takes);
        call(on_host, kind, Caller::default(), 1);
    }
    let made = rig.records(|record| match record {
        Record::Communicator(made) => Some((made.pg_id, made.peer, made.memory_bytes)),
        _ => None,
    });
    assert_eq!(made, [(group, None, Some(100)), (group, Some(Rank(3)), Some(20))]);
}
