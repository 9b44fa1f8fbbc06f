use std::sync::Arc;

use commtrace_recorder::device::Twin;
use commtrace_recorder::{Caller, Timing, lock};
use commtrace_schemas::OpKind::AllReduce;
use commtrace_schemas::shard::now_ns;
use commtrace_schemas::{Done, GraphId, Op, PgId, Record, ThreadId};

use crate::rig::{DEFAULT, Rig, SIDE, TWIN, on, until};

struct Captured {
    rig: Rig,
    group: PgId,
    graph: GraphId,
    twin: Arc<Twin>,
}

impl Captured {
    /// A kernel, an op, a kernel and an op, which makes four points.
    fn new() -> Self {
        let rig = Rig::with(|settings| settings.timing = Timing::Auto);
        let group = rig.group("nccl", &[0, 1]);
        lock(&rig.gpu.0).captures.insert(SIDE, 77);
        let graph = rig.recorder.begin_capture(on(SIDE));
        for _ in 0..2 {
            lock(&rig.gpu.0).nodes += 1;
            let op = Op { kind: AllReduce, ..Op::default() };
            let mut ticket = rig.recorder.enter_op(group, on(SIDE), &mut vec![op]).unwrap();
            lock(&rig.gpu.0).nodes += 1;
            rig.recorder.leave_op(ThreadId(0), &mut ticket, Some(SIDE), false);
        }
        let twin = rig.recorder.make_twin(graph, on(SIDE).stream.unwrap()).unwrap();
        assert!(rig.recorder.end_capture(graph));
        lock(&rig.gpu.0).captures.clear();
        let this = Self { rig, group, graph, twin };
        assert!(!this.launch(DEFAULT));
        this.rig.gpu.complete(DEFAULT);
        this.twin.prepare(on(DEFAULT).stream.unwrap());
        this
    }

    /// Whether the twin took the graph's place. The launch has begun, and not ended.
    fn launch(&self, stream: usize) -> bool {
        let launch = self.rig.recorder.enter_launch(self.graph, Some(&self.twin), on(stream));
        self.rig.gpu.complete(stream);
        self.rig.recorder.leave_launch(ThreadId(0), &launch, false);
        launch.twin() == Some(TWIN)
    }

    fn ops_done(&self) -> Vec<Done> {
        self.rig.records(|record| if let Record::Done(done) = record { done.key.map(|_| done) } else { None })
    }
}

#[test]
fn a_twins_events_give_each_op_its_times() {
    let it = Captured::new();
    assert!(it.launch(DEFAULT));
    std::thread::sleep(std::time::Duration::from_millis(20));
    let end_ns = now_ns();
    for (point, early_us) in [9000, 8000, 3000, 1000].into_iter().enumerate() {
        it.rig.gpu.complete_at(TWIN + point, end_ns - early_us * 1000);
    }
    it.rig.gpu.complete_at(DEFAULT, end_ns);
    until(|| it.ops_done().len() == 2);
    let [first, second] = &it.ops_done()[..] else { unreachable!() };
    assert_eq!(
        [first, second].map(|it| (it.launch, it.duration_ns)),
        [(Some(2), Some(1_000_000)), (Some(2), Some(2_000_000))]
    );
    assert_eq!(second.done_ns.unwrap() - first.done_ns.unwrap(), 7_000_000);
}

#[test]
fn a_twin_that_hangs_shows_how_far_it_came() {
    let it = Captured::new();
    assert!(it.launch(DEFAULT));
    (0..3).for_each(|point| it.rig.gpu.complete(TWIN + point));
    until(|| !it.ops_done().is_empty());
    assert!(it.rig.is_stuck());
    assert_eq!(Vec::from_iter(it.ops_done().iter().map(|done| done.key.unwrap().seq)), [1]);
}

#[test]
fn a_twin_does_not_run_on_a_new_stream_or_before_it_has_been_read() {
    let it = Captured::new();
    assert!(!it.launch(SIDE));
    let twins = (0..40).filter(|_| {
        let launch = it.rig.recorder.enter_launch(it.graph, Some(&it.twin), on(SIDE));
        it.rig.recorder.leave_launch(ThreadId(0), &launch, false);
        launch.twin().is_some()
    });
    assert_eq!(twins.count(), 1);
}

#[test]
fn slow_launches_are_timed_by_their_number_however_soon_the_last_was_read() {
    let it = Captured::new();
    let is_twins = |_: &u64| {
        std::thread::sleep(std::time::Duration::from_millis(30));
        let (before, is_twins) = (it.ops_done().len(), it.launch(DEFAULT));
        (0..4).for_each(|point| it.rig.gpu.complete(TWIN + point));
        it.rig.gpu.complete(DEFAULT);
        until(|| !is_twins || it.ops_done().len() > before);
        is_twins
    };
    assert_eq!(Vec::from_iter((2..=9).filter(is_twins)), [2, 4, 6, 8]);
}

#[test]
fn a_twin_lets_go_of_a_group_that_is_destroyed() {
    let it = Captured::new();
    assert!(lock(&it.rig.gpu.0).is_instantiated);
    it.rig.recorder.enter_destruction(it.group, Caller::default());
    assert!(!lock(&it.rig.gpu.0).is_instantiated && !it.launch(DEFAULT));
}
