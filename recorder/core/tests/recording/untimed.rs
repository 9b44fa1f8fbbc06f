use commtrace_recorder::device::{Driver, Event, LibraryEvent};
use commtrace_recorder::{BatchKind, Repeat, Ticket, Timing, lock};
use commtrace_schemas::OpKind::AllReduce;
use commtrace_schemas::{Op, PgId, Record, StepSource, ThreadId};

use crate::rig::{DEFAULT, LIBRARY, Rig, SIDE, on, until};

fn done(rig: &Rig) -> Vec<u64> {
    let mut done = rig.records(|record| if let Record::Done(done) = record { Some(done.key?.seq) } else { None });
    done.sort_unstable();
    done
}

fn op() -> Vec<Op> {
    vec![Op { kind: AllReduce, is_async: true, in_count: Some(8), ..Op::default() }]
}

/// The library records `event`, or a new one, after the op.
fn leave(rig: &Rig, mut ticket: Ticket, stream: usize, event: Option<Event>) -> Event {
    assert!(ticket.takes_library_event);
    let event = rig.gpu.mark(on(stream).stream.unwrap(), event, false).unwrap();
    rig.recorder.leave_op_at(ThreadId(0), &mut ticket, stream, LibraryEvent::new(event.0));
    event
}

fn issue(rig: &Rig, group: PgId, stream: usize, event: Option<Event>) -> Event {
    leave(rig, rig.recorder.enter_op(group, on(DEFAULT), &mut op()).unwrap(), stream, event)
}

fn first(rig: &Rig, group: PgId) -> Repeat {
    let mut repeat = None;
    let ticket = rig.recorder.enter_op_to_repeat(group, on(DEFAULT), &mut op(), Some(&mut repeat));
    leave(rig, ticket.unwrap(), LIBRARY, None);
    repeat.unwrap()
}

#[test]
fn the_librarys_event_tells_which_op_hangs() {
    let rig = Rig::new();
    let group = rig.group("nccl", &[0, 1]);
    (0..2).for_each(|_| _ = issue(&rig, group, LIBRARY, None));
    rig.gpu.complete(LIBRARY);
    issue(&rig, group, LIBRARY, None);
    until(|| done(&rig) == [1, 2]);
    assert_eq!(lock(&rig.gpu.0).events.len(), 3, "the recorder has made no event");
}

#[test]
fn an_op_is_complete_once_the_library_lets_go_of_its_event() {
    let rig = Rig::new();
    let (group, paused) = (rig.group("nccl", &[0, 1]), rig.recorder.guard_capture());
    let [reused, deleted] = [LIBRARY, LIBRARY + 1].map(|stream| issue(&rig, group, stream, None));
    issue(&rig, group, SIDE, Some(reused));
    rig.recorder.delete_event(deleted.0);
    lock(&rig.gpu.0).forbidden.push(deleted.0);
    drop(paused);
    until(|| done(&rig) == [1, 2]);
    rig.gpu.complete(SIDE);
    until(|| done(&rig) == [1, 2, 3]);
}

#[test]
fn no_event_of_the_librarys_is_asked_about_while_an_op_is_captured() {
    let rig = Rig::new();
    let (group, capture) = (rig.group("nccl", &[0, 1]), rig.recorder.guard_capture());
    let event = issue(&rig, group, LIBRARY, None);
    // The answer would be an error, after which the op is followed no further.
    lock(&rig.gpu.0).forbidden.push(event.0);
    rig.issue(group, AllReduce, on(SIDE), Some(SIDE));
    rig.gpu.complete(SIDE);
    until(|| done(&rig) == [2]);
    lock(&rig.gpu.0).forbidden.clear();
    drop(capture);
    rig.gpu.complete(LIBRARY);
    until(|| done(&rig) == [1, 2]);
}

#[test]
fn an_op_that_is_entered_again_leaves_the_same_records() {
    const OPS: usize = 20_000;
    let records = |is_short: bool| {
        let rig = Rig::new();
        let (group, stream) = (rig.group("nccl", &[0, 1]), on(DEFAULT).stream.unwrap());
        let (mut repeat, mut anew) = (first(&rig, group), 0);
        for _ in 1..OPS {
            match is_short.then(|| rig.recorder.enter_again(&repeat, stream)).flatten() {
                Some(ticket) => _ = leave(&rig, ticket, LIBRARY, None),
                None => (repeat, anew) = (first(&rig, group), anew + 1),
            }
        }
        let records = rig.records(|it| matches!(it, Record::Op(_) | Record::Return(_)).then_some(it));
        let counts =
            rig.records(|record| if let Record::Counts(it) = record { it.groups.first().cloned() } else { None });
        (records, counts, anew)
    };
    let [(short, short_counts, anew), (long, long_counts, _)] = [true, false].map(records);
    assert!(short == long && short.len() == 2 * OPS && anew < OPS / 5);
    // Segments end where the times' bytes put them, so each count is checked against its own number of ops.
    let digest_of = |count: u64| {
        let mut tally = commtrace_schemas::tally::Tally::default();
        long.iter().take(2 * count as usize).for_each(|record| tally.observe(record));
        tally.counts().groups[0].digest
    };
    assert!(!short_counts.is_empty());
    assert!(short_counts.iter().chain(&long_counts).all(|it| it.digest == digest_of(it.collectives)));
}

#[test]
fn an_op_on_another_stream_or_in_a_batch_is_no_repeat() {
    let rig = Rig::new();
    let group = rig.group("nccl", &[0, 1]);
    let repeat = first(&rig, group);
    assert!(rig.recorder.enter_again(&repeat, on(SIDE).stream.unwrap()).is_none());
    rig.recorder.open_batch(group, ThreadId(0), BatchKind::Block);
    assert!(rig.recorder.enter_again(&repeat, on(DEFAULT).stream.unwrap()).is_none());
}

#[test]
fn each_step_has_its_end_timed_and_a_sample_its_ops() {
    let rig = Rig::with(|settings| settings.timing = Timing::Auto);
    let group = rig.group("nccl", &[0, 1]);
    for _ in 0..256 {
        (0..40).for_each(|_| _ = rig.issue(group, AllReduce, on(DEFAULT), Some(DEFAULT)));
        rig.recorder.step(StepSource::User, on(DEFAULT));
    }
    rig.gpu.complete(DEFAULT);
    until(|| rig.records(|it| matches!(it, Record::Reached(_)).then_some(())).len() == 256);
    let mut timed = rig.records(|it| if let Record::Done(it) = it { it.duration_ns.and(it.key) } else { None });
    timed.sort_by_key(|key| key.seq);
    let steps = Vec::from_iter(timed.chunk_by(|a, b| (a.seq - 1) / 40 == (b.seq - 1) / 40).map(<[_]>::len));
    assert!(steps.iter().all(|&ops| ops == 40) && (48..128).contains(&steps.len()), "{steps:?}");
    assert_eq!(done(&rig).len(), 256 * 40);
}
