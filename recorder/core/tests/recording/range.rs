use commtrace_recorder::{Stepper, Steps, lock};
use commtrace_schemas::OpKind::AllReduce;
use commtrace_schemas::StepSource::{Optimizer, User};
use commtrace_schemas::{Record, ThreadId};

use crate::rig::{DEFAULT, Rig, SIDE, on, until};

fn limited(start: u64, end: u64, watches_hangs: bool) -> Rig {
    let hang_timeout = watches_hangs.then_some(std::time::Duration::MAX);
    Rig::with(|settings| (settings.steps, settings.hang_timeout) = (Steps { start, end: Some(end) }, hang_timeout))
}

/// The records that tell of the range, in a word or two each.
fn outline(rig: &Rig) -> String {
    let words = rig.records(|record| match record {
        Record::Counts(it) => Some(format!("counts({}, {}, {})", it.steps, it.groups[0].collectives, it.launches)),
        Record::Op(op) => Some(format!("{}{}", if op.graph.is_some() { "captured" } else { "op" }, op.key.seq)),
        Record::Done(done) => Some(format!("done{}", done.key.map(|key| key.seq).or(done.launch)?)),
        Record::Step(_) | Record::GraphLaunch(_) => Some(record.event().to_owned()),
        _ => None,
    });
    words.join(" ")
}

#[test]
fn a_range_has_the_graphs_and_counts_from_before_it_and_its_last_completions() {
    let rig = limited(3, 4, false);
    let group = rig.group("nccl", &[0, 1]);
    lock(&rig.gpu.0).captures.insert(SIDE, 77);
    let graph = rig.recorder.begin_capture(on(SIDE));
    rig.issue(group, AllReduce, on(SIDE), Some(SIDE));
    lock(&rig.gpu.0).captures.clear();
    rig.recorder.end_capture(graph);
    for _ in 0..6 {
        rig.recorder.leave_launch(ThreadId(0), &rig.recorder.enter_launch(graph, None, on(DEFAULT)), false);
        rig.recorder.step(Optimizer, on(DEFAULT));
    }
    assert_eq!(lock(&rig.gpu.0).events.len(), 1, "only the launch in the range is followed");
    rig.gpu.complete(DEFAULT);
    until(|| !rig.recorder.is_active());
    assert_eq!(outline(&rig), "captured1 counts(2, 3, 3) step graph_launch step done4");
}

#[test]
fn the_jobs_own_marks_overrule_an_optimizers() {
    let rig = limited(2, 9, false);
    let group = rig.group("gloo", &[0, 1]);
    for _ in 0..3 {
        for _ in 0..3 {
            rig.issue(group, AllReduce, Default::default(), None);
            rig.recorder.step(Optimizer, on(DEFAULT));
        }
        rig.recorder.step(User, on(DEFAULT));
    }
    assert_eq!(outline(&rig), "counts(1, 6, 0) step op7 step op8 step op9 step step");
}

#[test]
fn a_range_runs_from_the_last_mark_of_one_step_to_that_of_another() {
    let rig = limited(2, 4, false);
    let group = rig.group("gloo", &[0, 1]);
    for id in [0, 1].repeat(6) {
        rig.issue(group, AllReduce, Default::default(), None);
        rig.recorder.stepped(Stepper { source: Optimizer, id, duration_ns: 0 }, on(DEFAULT));
    }
    assert_eq!(outline(&rig), "counts(1, 4, 0) step op5 step op6 step op7 step op8 step");
}

#[test]
fn a_hang_after_the_range_reaches_the_supervisor_and_not_the_trace() {
    let rig = limited(0, 1, true);
    let group = rig.group("nccl", &[0, 1]);
    for _ in 0..2 {
        rig.issue(group, AllReduce, on(DEFAULT), Some(DEFAULT));
        rig.recorder.step(User, on(DEFAULT));
    }
    assert!(rig.is_stuck());
    rig.gpu.complete(DEFAULT);
    until(|| !rig.is_stuck());
    assert_eq!(outline(&rig), "op1 step done1");
    assert_eq!(rig.records(|record| matches!(record, Record::Stall(_)).then_some(())), []);
}
