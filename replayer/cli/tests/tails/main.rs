//! Reading a part of a trace must give the verdict that all of it gives, and no finding of the cut's own making.
//! `PROPTEST_CASES` and `PROPTEST_RNG_SEED` run more programs, or other ones.

#[allow(dead_code, reason = "the tests of planted faults use the rest")]
#[path = "../planted_faults/faults.rs"]
mod faults;
mod old_faults;
#[path = "../planted_faults/program.rs"]
mod program;
mod traces;
mod written;

use std::cell::Cell;

use commtrace_analysis::findings::{CheckOptions, Kind};
use commtrace_analysis::tails::{check_tails_first, check_whole, excerpt, verdict};
use commtrace_engine::Ending;
use commtrace_schemas::{End, EndState, Rank, Trace};
use commtrace_transform::tail::aligned_trace;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};
use traces::{Long, lines, long, replay, without_oldest};

const OPTIONS: &CheckOptions = &CheckOptions { rocm: false, hang_timeout: None, data: false };
/// The programs have a few hundred ops, so their first tail is shorter than a real job's.
const FIRST_TAIL: u64 = 6;

fn seeded() -> ProptestConfig {
    let config = ProptestConfig::default();
    let rng_seed = if config.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { config.rng_seed };
    let cases = if std::env::var_os("PROPTEST_CASES").is_some() { config.cases } else { 48 };
    ProptestConfig { rng_seed, cases, failure_persistence: None, max_shrink_iters: 0, ..config }
}

/// A long program with a fault of some kind, or with one of its loop's ops skipped, at its end or anywhere. It comes
/// as it was written, with all ranks stalled at their ends, or as a run of it was recorded.
fn hung() -> impl Strategy<Value = Long> {
    let kind = proptest::option::weighted(0.7, select(faults::KINDS));
    (long(), kind, any::<([Index; 2], [bool; 2])>()).prop_map(|(mut long, kind, ([rank, place], [is_late, is_run]))| {
        let program = &mut long.program;
        let culprit = Rank(rank.index(program.ranks.len()) as u32);
        let event = program.events - place.index(if is_late { 3 } else { program.events });
        let calls = &mut program.ranks[culprit.index()].calls;
        match kind {
            Some(kind) => drop(faults::plant(program, kind, culprit, event)),
            None => drop(calls.remove(calls.partition_point(|call| call.event + 1 < event))),
        }
        let finished = program.ranks.iter_mut().filter(|rank| !is_run && rank.end.state == EndState::Finished);
        finished.for_each(|rank| rank.end = End::new(EndState::Stalled));
        Long { is_run, ..long }
    })
}

#[test]
fn tails_give_the_verdict_of_the_whole() {
    let (mut runner, from_tails) = (TestRunner::new(seeded()), Cell::new(0));
    let outcome = runner.run(&hung(), |long| {
        long.with_trace(|trace| {
            let (whole, first) = (check_whole(trace, OPTIONS), check_tails_first(trace, OPTIONS, FIRST_TAIL));
            from_tails.set(from_tails.get() + u32::from(first.is_tail));
            let (found, wanted) = (verdict(&first.diagnosis), verdict(&whole.diagnosis));
            prop_assert_eq!(found, wanted, "{:?}\n{:?}\n{}", first.left_out, first.diagnosis, lines(trace));
            Ok(())
        })
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
    assert!(from_tails.get() > runner.config().cases / 3, "only {} were judged by a tail", from_tails.get());
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn an_excerpt_gives_the_errors_of_the_whole(long in hung()) {
        long.with_trace(|trace| {
            let Ok(small) = excerpt(trace, 4, FIRST_TAIL) else { return Ok(()) };
            let [small, whole] = [&small.job.into_trace(), trace].map(|trace| check_whole(trace, OPTIONS).diagnosis);
            prop_assert_eq!(verdict(&small), verdict(&whole));
            prop_assert!(small.ops < whole.ops && small.notes.len() <= whole.notes.len(), "{:?}", small.notes);
            Ok(())
        })?;
    }

    #[test]
    fn a_healthy_job_that_lost_its_oldest_records_has_no_finding(long in long(), losses in any::<[Index; 8]>()) {
        long.with_trace(|trace| {
            let lose = |rank: Rank, len: usize| losses[rank.index()].index(len).saturating_sub(2 * len / 3);
            let (aligned, left_out) = aligned_trace(&without_oldest(trace, lose));
            let (left, all) = (assert_healthy(&aligned), check_whole(trace, OPTIONS).diagnosis.ops);
            let left_out = left_out.unwrap_or_default();
            prop_assert_eq!(left + left_out.ops as usize, all);
            prop_assert!(left_out.ops == 0 || left_out.is_settled);
            prop_assert!(3 * left > all, "little is left:\n{}", lines(&aligned));
            Ok(())
        })?;
    }
}

/// Asserts that a trace has no finding and no note, and replays to its end. Returns how many ops it has.
fn assert_healthy(trace: &Trace) -> usize {
    let diagnosis = commtrace_analysis::findings::check(&commtrace_model::Job::of(trace), OPTIONS);
    let of_program = diagnosis.findings.iter().filter(|finding| finding.kind != Kind::Straggler);
    assert!(of_program.count() + diagnosis.notes.len() == 0, "{diagnosis:?}\n{}", lines(trace));
    let run = replay(trace);
    assert_eq!((run.ending, run.ops_completed as usize), (Ending::Completed, diagnosis.ops), "{}", lines(trace));
    diagnosis.ops
}
