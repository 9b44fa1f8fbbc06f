use commtrace_recorder::{Caller, SyncTarget, Ticket, WaitMode, lock};
use commtrace_schemas::OpKind::{AllReduce, Recv, Send};
use commtrace_schemas::{OpKey, Record, StepSource, ThreadId};

use crate::rig::{DEFAULT, LIBRARY, Rig, SIDE, on, until};

fn done(rig: &Rig) -> Vec<(Option<OpKey>, Option<u64>)> {
    rig.records(|record| if let Record::Done(done) = record { Some((done.key, done.launch)) } else { None })
}

fn wait(rig: &Rig, ticket: &Ticket, caller: Caller) {
    rig.recorder.enter_wait(ticket, caller, WaitMode::default());
    rig.recorder.waited(ticket, caller.stream);
    rig.recorder.leave(caller.thread, false);
}

#[test]
fn an_op_is_done_when_its_own_stream_says_so() {
    let rig = Rig::new();
    let group = rig.group("nccl", &[0, 1]);
    let hung = rig.issue(group, AllReduce, on(DEFAULT), Some(DEFAULT));
    let passing = rig.issue(group, Send, on(DEFAULT), Some(LIBRARY));
    rig.gpu.complete(LIBRARY);
    until(|| !done(&rig).is_empty());
    assert!(rig.is_stuck());
    assert_eq!(done(&rig), [(Some(passing.key), None)]);
    rig.gpu.complete(DEFAULT);
    until(|| done(&rig).last() == Some(&(Some(hung.key), None)));
    assert!(!rig.is_stuck());
}

#[test]
fn an_async_op_is_stuck_only_once_something_needs_it() {
    let rig = Rig::new();
    let posted = rig.issue(rig.group("nccl", &[0, 1]), Recv, on(DEFAULT), Some(LIBRARY));
    assert!(!rig.is_stuck());
    std::thread::scope(|scope| {
        scope.spawn(|| rig.recorder.synchronize(SyncTarget::Device, Caller::default()));
        until(|| rig.is_stuck());
        rig.gpu.complete(LIBRARY);
    });
    let again = rig.issue(posted.key.pg_id, Recv, on(DEFAULT), Some(LIBRARY));
    wait(&rig, &again, on(DEFAULT));
    assert!(rig.is_stuck());
}

#[test]
fn an_op_on_an_unseen_stream_is_followed_from_its_wait() {
    let rig = Rig::new();
    let ticket = rig.issue(rig.group("nccl", &[0, 1]), AllReduce, on(DEFAULT), None);
    wait(&rig, &ticket, on(SIDE));
    rig.gpu.complete(SIDE);
    until(|| done(&rig) == [(Some(ticket.key), None)]);
}

#[test]
fn ops_that_complete_out_of_order_are_each_done_once() {
    let rig = Rig::new();
    let group = rig.group("nccl", &[0, 1]);
    let keys = [SIDE, LIBRARY, SIDE, LIBRARY, SIDE].map(|stream| rig.issue(group, Send, on(DEFAULT), Some(stream)).key);
    for (stream, order) in [(LIBRARY, &[1, 3][..]), (SIDE, &[1, 3, 0, 2, 4])] {
        rig.gpu.complete(stream);
        until(|| done(&rig).into_iter().eq(order.iter().map(|&at| (Some(keys[at]), None))));
    }
}

#[test]
fn a_block_has_one_marker_and_markers_are_reused() {
    let rig = Rig::new();
    let group = rig.group("nccl", &[0, 1]);
    for round in 1..=3 {
        rig.issue_block(group);
        rig.gpu.complete(LIBRARY);
        until(|| done(&rig).len() == round);
    }
    assert_eq!(lock(&rig.gpu.0).events.len(), 1);
}

#[test]
fn a_captured_op_completes_with_its_graphs_launches() {
    let rig = Rig::timed();
    let group = rig.group("nccl", &[0, 1]);
    lock(&rig.gpu.0).captures.insert(SIDE, 77);
    let graph = rig.recorder.begin_capture(on(SIDE));
    let captured = rig.issue(group, AllReduce, on(SIDE), Some(SIDE));
    wait(&rig, &captured, on(SIDE));
    rig.recorder.record_event(100, SIDE, ThreadId(0));
    rig.recorder.wait_event(100, SIDE, ThreadId(0), &mut rig.recorder.before_stream_wait(SIDE));
    rig.recorder.step(StepSource::User, on(SIDE));
    let eager = rig.issue(group, AllReduce, on(DEFAULT), Some(DEFAULT));
    lock(&rig.gpu.0).captures.clear();
    assert!(rig.recorder.end_capture(graph));
    for _ in 0..2 {
        rig.recorder.leave_launch(ThreadId(0), &rig.recorder.enter_launch(graph, None, on(DEFAULT)), false);
    }
    rig.gpu.complete(DEFAULT);
    until(|| done(&rig) == [(Some(eager.key), None), (None, Some(1)), (None, Some(2))]);
    assert_eq!(
        rig.records(|record| if let Record::Op(op) = record { Some(op.graph) } else { None }),
        [Some(graph), None]
    );
}

#[test]
fn an_events_id_is_reused_once_the_event_is_gone() {
    let rig = Rig::new();
    let (recorder, thread) = (&rig.recorder, ThreadId(0));
    recorder.record_event(100, DEFAULT, thread);
    recorder.record_event(200, DEFAULT, thread);
    recorder.forget_event(100);
    recorder.wait_event(100, SIDE, thread, &mut None);
    recorder.record_event(300, DEFAULT, thread);
    recorder.record_event(400, DEFAULT, thread);
    recorder.wait_event(200, SIDE, thread, &mut None);
    let ids = rig.records(|record| match record {
        Record::EventRecord(record) => Some(("record", record.event.0)),
        Record::StreamWait(wait) => Some(("wait", wait.event.0)),
        _ => None,
    });
    assert_eq!(ids, [("record", 0), ("record", 1), ("record", 0), ("record", 2), ("wait", 1)]);
}
