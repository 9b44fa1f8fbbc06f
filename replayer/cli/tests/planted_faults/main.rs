//! Plants one fault in a random healthy program. `check` has to name it, and has to agree with the `cpu` backend on
//! whether the program ends. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` run more programs, or other ones.

mod faults;
mod program;

use commtrace_analysis::findings::{CheckOptions, Diagnosis, Kind, check};
use commtrace_analysis::minimize::minimize;
use commtrace_engine::{Backend, Ending, Replay, RunConfig, Watcher};
use commtrace_model::{Job, Options, Plan};
use commtrace_schemas::{End, EndState, OpKey, Rank, Trace, jsonl};
use program::{Program, healthy};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

fn diagnose(job: &Job) -> Diagnosis {
    check(job, &CheckOptions::default())
}

fn replay(job: &Job) -> Replay {
    let options = Options::default();
    Backend::Cpu
        .replay(job, &Plan::new(job, &options), &options, RunConfig::default(), &Watcher::default())
        .expect("the replay starts")
}

fn lines(trace: &Trace) -> String {
    let mut text = Vec::new();
    jsonl::write(trace, &mut text).expect("memory takes any write");
    String::from_utf8_lossy(&text).into_owned()
}

/// A program, the kind of its fault and the ranks to blame.
fn faulty() -> impl Strategy<Value = (Program, Kind, Vec<Rank>)> {
    (healthy(), select(faults::KINDS), any::<[Index; 2]>()).prop_map(|(mut program, kind, [rank, event])| {
        let (culprit, event) = (Rank(rank.index(program.ranks.len()) as u32), event.index(program.events + 1));
        let culprits = faults::plant(&mut program, kind, culprit, event);
        (program, kind, culprits)
    })
}

fn seeded() -> ProptestConfig {
    let config = ProptestConfig::default();
    let rng_seed = if config.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { config.rng_seed };
    ProptestConfig { rng_seed, failure_persistence: None, ..config }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_healthy_program_has_no_finding_and_ends(program in healthy()) {
        let job = Job::of(&program.trace());
        let run = replay(&job);
        prop_assert_eq!(&run.ending, &Ending::Completed);
        for diagnosis in [diagnose(&job), diagnose(&Job::of(&run.trace))] {
            let of_program: Vec<_> = diagnosis.findings.iter().filter(|found| found.kind != Kind::Straggler).collect();
            prop_assert!(of_program.is_empty() && diagnosis.notes.is_empty(), "{diagnosis:#?}");
        }
    }

    #[test]
    fn a_planted_fault_is_the_only_finding((program, kind, culprits) in faulty()) {
        let findings = diagnose(&Job::of(&program.trace())).findings;
        let found: Vec<_> = findings.iter().map(|finding| (finding.kind, &finding.culprits)).collect();
        prop_assert_eq!(found, [(kind, &culprits)], "{:#?}", findings);
        if !matches!(kind, Kind::RankDied | Kind::RankStalled) {
            prop_assert_eq!(findings[0].line(), Some(format!("job.py:{}", faults::LINE)), "{:#?}", findings);
        }
    }

    #[test]
    fn check_and_the_cpu_backend_agree_on_whether_it_ends((program, kind, culprits) in faulty()) {
        let job = Job::of(&program.trace());
        let (has_error, run) = (diagnose(&job).has_error(), replay(&job));
        prop_assert_eq!(&run.ending, if has_error { &Ending::Hung } else { &Ending::Completed });
        // A hung run's own trace stops where its ranks did. That can hide which side left the common path.
        let of_run = diagnose(&Job::of(&run.trace));
        prop_assert_eq!(of_run.has_error(), has_error, "{:?}\n{}", of_run, lines(&run.trace));
        if !matches!(kind, Kind::MissingOp | Kind::ExtraOp | Kind::GroupOrder) {
            prop_assert_eq!(&of_run.findings[0].culprits, &culprits, "{:?}\n{}", of_run, lines(&run.trace));
        }
    }

    #[test]
    fn they_agree_on_a_scrambled_program_too(mut program in healthy(), edits in vec(any::<[Index; 4]>(), 1..6)) {
        edits.into_iter().for_each(|edit| faults::scramble(&mut program, edit));
        let job = Job::of(&program.trace());
        let (diagnosis, run) = (diagnose(&job), replay(&job));
        let expected = if diagnosis.has_error() { Ending::Hung } else { Ending::Completed };
        prop_assert_eq!(&run.ending, &expected, "{:?}\n{}", diagnosis, lines(&program.trace()));
        let of_run = diagnose(&Job::of(&run.trace));
        prop_assert_eq!(of_run.has_error(), diagnosis.has_error(), "{:?}\n{}", of_run, lines(&run.trace));
    }

    #[test]
    fn an_op_skipped_in_a_loop_is_found_in_the_hung_run(mut program in healthy(), [rank, call] in any::<[Index; 2]>()) {
        let culprit = rank.index(program.ranks.len());
        let calls = &mut program.ranks[culprit].calls;
        let is_repeat = |&at: &usize| calls[..at].iter().filter(|call| call.line == calls[at].line).count() >= 2;
        let size = |key: OpKey| if key.is_p2p { 2 } else { program.groups[key.pg_id.index()].ranks.len() };
        let in_crowd = |&at: &usize| size(calls[at].op.key) > 2;
        let repeats: Vec<_> = (0..calls.len()).filter(is_repeat).filter(in_crowd).collect();
        prop_assume!(!repeats.is_empty());
        calls.remove(*call.get(&repeats));
        let run = replay(&Job::of(&program.trace()));
        let first = diagnose(&Job::of(&run.trace)).findings.remove(0);
        prop_assert!(first.culprits.contains(&Rank(culprit as u32)), "{:?}\n{}", first, lines(&run.trace));
    }

    #[test]
    fn a_fault_shrinks_to_a_few_ops((program, kind, culprits) in faulty()) {
        let small = minimize(&Job::of(&program.trace()), &CheckOptions::default()).expect("there is a finding");
        let job = Job::of(&small.job.clone().into_trace());
        let first = diagnose(&job).findings.remove(0);
        prop_assert_eq!((first.kind, first.culprits), (kind, culprits));
        prop_assert!(small.job.op_count() <= 4 * program.ranks.len(), "{} ops are left", small.job.op_count());
    }

    #[test]
    fn an_interrupted_program_is_no_error_and_ends_once_cut(mut program in healthy(), stops in any::<[Index; 8]>()) {
        for (rank, stop) in program.ranks.iter_mut().zip(stops) {
            rank.calls.truncate(stop.index(rank.calls.len() + 1));
            rank.end = End { signal: Some(15), ..End::new(EndState::Died) };
        }
        let mut job = Job::of(&program.trace());
        let diagnosis = diagnose(&job);
        let kinds: Vec<_> = diagnosis.findings.iter().map(|finding| finding.kind).collect();
        prop_assert_eq!(kinds, [Kind::Interrupted], "{:#?}", diagnosis);

        let (dropped, run) = (job.cut_to_last_whole_point(), replay(&job));
        prop_assert_eq!((run.ending, run.ops_completed as usize + dropped), (Ending::Completed, diagnosis.ops));
        // Every event before the first that some rank missed is whole.
        let reached = |rank: &program::RankProgram| rank.calls.last().map_or(0, |call| call.event + 1);
        let whole = program.ranks.iter().map(reached).min().unwrap_or(0);
        let safe = program.ranks.iter().flat_map(|rank| &rank.calls).filter(|call| call.event < whole).count();
        prop_assert!(run.ops_completed as usize >= safe);
    }
}
