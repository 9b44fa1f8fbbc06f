//! From one rank's records to its history and its program.

use commtrace_model::{Instr, Job, Options, Plan, Return};
use commtrace_schemas::{
    self as records, Dtype, End, EndState, Entry, Group, Lost, Op, OpKey, OpKind, PgId, Rank, Record, Run, StackId,
    Step, StepSource, Wait,
};

fn job(records: Vec<Record>) -> Job {
    let groups = [0, 1].map(|id| Group { pg_id: PgId(id), ranks: vec![Rank(0)], ..Group::default() });
    let entries = (0..).zip(records).map(|(t_ns, record)| Entry { t_ns: Some(t_ns), record });
    let entries = entries.chain([Entry::untimed(End::new(EndState::Finished))]).collect();
    Job::new(Run { world_size: 1, ..Run::default() }, groups.into(), std::iter::once(entries))
}

fn key(seq: u64, is_p2p: bool, pg_id: u32) -> OpKey {
    OpKey { seq, is_p2p, pg_id: PgId(pg_id) }
}

fn op(key: OpKey) -> Op {
    let (kind, peer) = if key.is_p2p { (OpKind::Send, Some(Rank(0))) } else { (OpKind::AllReduce, None) };
    Op { key, kind, peer, dtype: Dtype::Float32, in_count: Some(4), is_async: true, ..Op::default() }
}

fn wait(key: OpKey) -> Record {
    Wait { key: Some(key), ..Wait::default() }.into()
}

#[test]
fn a_wait_finds_its_op_by_the_whole_key() {
    let keys = [key(1, false, 0), key(1, true, 0), key(1, false, 1), key(1, true, 1)];
    let waits = keys.into_iter().chain([key(2, false, 0)]).map(wait);
    let job = job(keys.into_iter().map(|key| op(key).into()).chain(waits).collect());
    let targets: Vec<_> = job.ranks[0]
        .calls
        .iter()
        .filter(|call| call.wait().is_some())
        .map(|wait| wait.target_id().map(|call| call.index()))
        .collect();
    assert_eq!(targets, [Some(0), Some(1), Some(2), Some(3), None]);
}

#[test]
fn a_batch_is_one_call_which_is_open_until_its_last_member_returns() {
    let member = || op(key(1, true, 0)).into();
    let job = job(vec![member(), records::Return::default().into(), member()]);
    let [call] = Vec::from_iter(job.ranks[0].calls.iter())[..] else { panic!("{:?}", job.ranks[0].calls) };
    assert_eq!((call.issue().unwrap().ops.len(), call.returned()), (2, Return::Open));
}

#[test]
fn each_op_keeps_its_algorithm_and_protocol() {
    let said = [(Some("TREE"), Some("LL")), (None, None), (Some("RING"), None), (Some("TREE"), Some("LL"))];
    let done = |(seq, (algorithm, protocol)): (u64, (Option<&str>, Option<&str>))| records::Done {
        key: Some(key(seq, false, 0)),
        algorithm: algorithm.map(str::to_owned),
        protocol: protocol.map(str::to_owned),
        ..Default::default()
    };
    let (ops, done) = ((1..=4).map(|seq| op(key(seq, false, 0)).into()), Vec::from_iter((1..).zip(said).map(done)));
    let written = job(ops.chain(done.iter().rev().map(|it| it.clone().into())).collect()).into_trace();
    let found = written.read_rank(Rank(0)).into_iter().map(|entry| entry.record);
    assert!(found.filter(|record| matches!(record, Record::Done(_))).eq(done.into_iter().map(Record::from)));
}

#[test]
fn a_history_stops_at_a_hole() {
    let job = job(vec![op(key(1, false, 0)).into(), Lost::default().into(), op(key(9, false, 0)).into()]);
    assert_eq!((job.op_count(), job.ranks[0].end.state), (1, EndState::Unknown));
}

#[test]
fn the_users_step_marks_count_before_an_optimizers() {
    let step = |source| Step { source, ..Step::default() }.into();
    let job = job(vec![step(StepSource::Optimizer), step(StepSource::User), step(StepSource::Optimizer)]);
    assert_eq!(job.ranks[0].steps.iter().map(|step| step.t_ns).collect::<Vec<_>>(), [Some(1)]);
}

#[test]
fn without_marks_call_sites_give_the_steps() {
    let sites = [9, 1, 2, 1, 2, 1, 2, 8];
    let calls = (1..).zip(sites).flat_map(|(seq, site)| {
        [Op { stack: Some(StackId(site)), ..op(key(seq, false, 0)) }.into(), wait(key(seq, false, 0))]
    });
    let job = job(calls.collect());
    assert_eq!(job.ranks[0].step_source, StepSource::Pattern);
    assert_eq!(job.ranks[0].steps.iter().map(|step| step.calls).collect::<Vec<_>>(), [6, 10, 14]);
}

#[test]
fn a_program_blocks_the_host_only_where_the_job_did_and_reuses_its_marks() {
    let blocking = Wait { key: Some(key(100, false, 0)), blocks: true, ..Wait::default() };
    let calls = (1..=100).flat_map(|seq| [op(key(seq, false, 0)).into(), wait(key(seq, false, 0))]);
    let plan = Plan::new(&job(calls.chain([blocking.into()]).collect()), &Options::default());
    let blocks = plan.programs[0].lanes[0].iter().filter(|line| matches!(line.instr, Instr::Block(_)));
    assert_eq!((blocks.count(), plan.programs[0].queues), (1, 2));
    assert!(plan.programs[0].marks <= 2);
}
