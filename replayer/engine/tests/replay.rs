//! What a replay decides, with no process around it.

use std::cell::RefCell;

use commtrace_analysis::replay::Status;
use commtrace_engine::cluster::Cluster;
use commtrace_engine::replay::versus::{Turn, take_turns};
use commtrace_engine::replay::{BackendChoice, Hardware, Log, Outcome, Prepared, Request, Size};
use commtrace_engine::soak::Soak;
use commtrace_engine::{Error, Watcher};
use commtrace_model::Job;
use commtrace_schemas::{Dtype, End, EndState, Entry, Group, Op, OpKey, OpKind, Rank, Return, Run, Trace};

#[derive(Default)]
struct Said(RefCell<Vec<String>>);

impl Log for Said {
    fn note(&self, text: &str) {
        self.0.borrow_mut().push(format!("note: {text}"));
    }

    fn warn(&self, text: &str) {
        self.0.borrow_mut().push(format!("warning: {text}"));
    }
}

/// Each rank runs its count of all-reduces, and ends in this way.
fn all_reduces(counts: &[u64], state: EndState) -> Trace {
    let call = |seq| {
        let (key, count) = (OpKey { seq, ..OpKey::default() }, Some(8));
        let (kind, dtype) = (OpKind::AllReduce, Dtype::Float32);
        let op = Op { key, kind, dtype, in_count: count, out_count: count, ..Op::default() };
        [Entry::untimed(op), Entry::untimed(Return::default())]
    };
    let records = |&count| (1..=count).flat_map(call).chain([Entry::untimed(End::new(state))]).collect();
    let world_size = counts.len() as u32;
    let ranks = Vec::from_iter((0..world_size).map(Rank));
    let records = ranks.iter().copied().zip(counts.iter().map(records)).collect();
    Trace::from_records(Run { world_size, ..Run::default() }, vec![Group { ranks, ..Group::default() }], records)
}

fn on_cpu() -> Request {
    Request { hardware: Hardware { backend: BackendChoice::Cpu, ..Hardware::default() }, ..Request::default() }
}

fn replay(trace: Trace, size: &Size, request: &Request) -> Result<(Outcome, Vec<String>), Error> {
    let (said, cluster) = (Said::default(), Cluster::alone());
    let (job, assumptions) = size.apply(trace, Job::of, &said)?;
    let outcome = Prepared::new(request, job, assumptions, &cluster, &said)?.run(&Watcher::default())?;
    Ok((outcome, said.0.into_inner()))
}

fn refusal(trace: Trace, size: &Size, request: &Request) -> String {
    replay(trace, size, request).err().expect("it is refused").to_string()
}

#[test]
fn a_job_is_resized_repeated_and_verified() {
    let (size, request) =
        (Size { ranks: Some(4), ..Size::default() }, Request { rounds: 5, verify: Some(1), ..on_cpu() });
    let (Outcome { report, .. }, _) = replay(all_reduces(&[3, 3], EndState::Finished), &size, &request).unwrap();
    assert_eq!((report.status, report.verified), (Status::Completed, true));
    assert_eq!((report.world_size, report.ops_replayed), (4, 4 * 3 * 5));
    assert!(!report.assumptions.is_empty());
}

#[test]
fn a_job_that_was_cut_short_runs_to_its_last_whole_point() {
    let (outcome, said) = replay(all_reduces(&[3, 2], EndState::Running), &Size::default(), &on_cpu()).unwrap();
    assert_eq!((outcome.report.status, outcome.report.ops_replayed), (Status::Completed, 4));
    assert_eq!(said, ["warning: the job was cut short, so it is replayed up to its last whole point, without 1 op"]);
}

#[test]
fn a_hang_is_reproduced_once_and_is_neither_resized_nor_soaked() {
    let hung = || all_reduces(&[3, 2], EndState::Stalled);
    let (outcome, said) = replay(hung(), &Size::default(), &Request { rounds: 2, ..on_cpu() }).unwrap();
    assert_eq!(outcome.report.status, Status::Hung);
    assert!(outcome.diagnosis.unwrap().has_error());
    assert_eq!(said, ["warning: the job did not finish, so it is replayed once"]);
    assert!(refusal(hung(), &Size { ranks: Some(4), ..Size::default() }, &on_cpu()).contains("the job is at fault"));
    let soak = Request { soak: Some(Soak::default()), ..on_cpu() };
    assert!(refusal(hung(), &Size::default(), &soak).starts_with("a soak repeats a job that finished"));
}

#[test]
fn a_soak_verifies_and_counts_its_rounds() {
    let request = Request { soak: Some(Soak::default()), rounds: 7, ..on_cpu() };
    let (outcome, _) = replay(all_reduces(&[2, 2], EndState::Finished), &Size::default(), &request).unwrap();
    assert_eq!(outcome.trace().run.replay_options["jitter"], "1000us");
    assert_eq!((outcome.report.verified, outcome.report.soak.unwrap().rounds), (true, 7));
}

#[test]
fn arms_alternate_and_a_fault_ends_them_after_its_pair() {
    let mut turns = Vec::new();
    let ending = take_turns(5, |arm, pair| {
        turns.push((arm, pair));
        Ok::<_, ()>(if (arm, pair) == (1, 2) { Turn::AtFault } else { Turn::Completed })
    });
    assert_eq!((ending, turns), (Ok(Turn::AtFault), vec![(0, 1), (1, 1), (1, 2), (0, 2)]));
}
