use commtrace_recorder::{BatchKind, Caller, OsThread};
use commtrace_schemas::OpKind::{AllReduce, Recv, Send};
use commtrace_schemas::{Op, Rank, Record};

use crate::rig::Rig;

fn ops<T>(rig: &Rig, field: impl Fn(Op) -> T) -> Vec<T> {
    rig.records(|record| if let Record::Op(op) = record { Some(field(op)) } else { None })
}

#[test]
fn each_group_counts_collectives_and_p2p_ops_apart() {
    let rig = Rig::new();
    let (world, pair) = (rig.group("gloo", &[0, 1, 2, 3]), rig.group("gloo", &[0, 3]));
    for (group, kind) in [(world, AllReduce), (pair, Send), (pair, AllReduce), (world, Recv), (pair, Recv)] {
        rig.issue(group, kind, Caller::default(), None);
    }
    let keys = [(1, false, world), (1, true, pair), (1, false, pair), (1, true, world), (2, true, pair)];
    assert_eq!(ops(&rig, |op| op.key), keys.map(Into::into));
    assert_eq!(ops(&rig, |op| op.peer), [None, Some(Rank(3)), None, Some(Rank(1)), Some(Rank(3))]);
}

#[test]
fn a_counted_batch_takes_only_its_own_threads_ops_and_only_so_many() {
    let rig = Rig::new();
    let (group, main) = (rig.group("gloo", &[0, 1]), Caller::default());
    let other = Caller { thread: rig.recorder.thread(OsThread(2), None), ..main };
    rig.recorder.open_batch(group, main.thread, BatchKind::Counted(2));
    for caller in [main, other, main, main] {
        rig.issue(group, Send, caller, None);
    }
    assert_eq!(ops(&rig, |op| (op.key.seq, op.member)), [(1, Some(0)), (2, None), (1, Some(1)), (3, None)]);
}

#[test]
fn a_groups_first_batch_is_whole_in_the_shard_before_its_first_member_is_entered() {
    let rig = Rig::new();
    let (group, caller) = (rig.group("nccl", &[0, 1]), Caller::default());
    let member = |kind| Op { kind, peer: Some(Rank(1)), ..Op::default() };
    let whole = [(Send, Some(0), false), (Recv, Some(1), false)];
    rig.recorder.announce_batch(group, || Some(vec![member(Send), member(Recv)]));
    rig.recorder.open_batch(group, caller.thread, BatchKind::Block);
    for kind in [Send, Recv] {
        rig.recorder.enter_op(group, caller, &mut vec![member(kind)]).unwrap();
        assert_eq!(ops(&rig, |op| (op.kind, op.member, op.same_call)), whole);
    }
    rig.recorder.announce_batch(group, || panic!("only the first batch is asked for its members"));
}

#[test]
fn a_failed_member_ends_its_block() {
    let rig = Rig::new();
    let (group, caller) = (rig.group("nccl", &[0, 1]), Caller::default());
    rig.recorder.open_batch(group, caller.thread, BatchKind::Block);
    let mut ticket = rig.recorder.enter_op(group, caller, &mut vec![Op { kind: Send, ..Op::default() }]).unwrap();
    rig.recorder.leave_op(caller.thread, &mut ticket, None, true);
    rig.issue(group, Send, caller, None);
    assert_eq!(ops(&rig, |op| (op.key.seq, op.member)), [(1, Some(0)), (2, None)]);
}

#[test]
fn a_panic_stops_the_recording_and_leaves_the_rank_not_stuck() {
    let rig = Rig::new();
    rig.recorder.enter_creation(rig.group("gloo", &[0, 1]), Caller::default());
    assert!(rig.is_stuck());
    assert_eq!(rig.recorder.contain(|| -> u8 { panic!("a bug") }), None);
    assert!(!rig.recorder.is_active());
    let reasons = rig.records(|record| if let Record::End(end) = record { end.reason } else { None });
    assert!(reasons[0].starts_with("its recording stopped"));
    assert_eq!(rig.status().stuck_since_ns, None);
}
