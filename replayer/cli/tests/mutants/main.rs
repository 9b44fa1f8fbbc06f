//! Plants one fault in a trace of a real job, on a random rank and step, and lets the model find where each rank would stop.
//! `check` has to name that rank and line. `MUTANTS`, `FIRST` and `SEED` plant more, or other ones, and `--nocapture` shows
//! the table.

mod plant;
mod records;
mod stop;

use std::collections::BTreeMap;
use std::path::Path;

use commtrace_analysis::findings::{CheckOptions, Finding, check};
use commtrace_model::Job;
use commtrace_schemas::Trace;
use plant::{FAULTS, Fault, Planted};
use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};
use rayon::prelude::*;
use records::Records;

const JOBS: [&str; 5] = ["ddp", "tensor_parallel", "hsdp", "interleaved", "experts"];
const BACKENDS: [&str; 2] = ["gloo", "nccl"];

#[derive(Clone, Copy, Default)]
struct Score {
    mutants: usize,
    right: usize,
    proved: usize,
    /// Those in which a rank without a fault is named as proved.
    unjust: usize,
}

impl Score {
    fn of(planted: &Planted, findings: &[Finding]) -> Self {
        let blaming = || findings.iter().enumerate().filter(|(at, it)| *at == 0 || it.is_error()).map(|(_, it)| it);
        let is_just = |finding: &Finding| finding.culprits.iter().all(|&rank| rank == planted.rank);
        let is_shown =
            |it: &Finding| !it.culprits.is_empty() && it.line().is_some_and(|line| planted.lines.contains(&line));
        let is_right = findings.first().is_some_and(is_shown) && blaming().all(is_just);
        Self {
            mutants: 1,
            right: is_right.into(),
            proved: (is_right && findings[0].is_proved()).into(),
            unjust: blaming().any(|it| it.is_proved() && !is_just(it)).into(),
        }
    }

    fn add(&mut self, other: Self) {
        self.mutants += other.mutants;
        self.right += other.right;
        self.proved += other.proved;
        self.unjust += other.unjust;
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect("it is a number"))
}

fn load(backend: &str, name: &str) -> Records {
    let path = format!("../../tests/corpus/traces/{backend}/parallelisms.{name}.msgpack");
    Records::of(Job::of(
        &Trace::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join(path), None).expect("it is in the corpus"),
    ))
}

/// A swap that changes nothing for any other rank is no fault, and another is planted. It must get no error.
fn mutant(healthy: &Records, fault: Fault, random: &mut TestRng) -> Option<(Planted, Vec<Finding>)> {
    (0..8).find_map(|_| {
        let (records, planted) = plant::plant(healthy, fault, &mut |below| random.random_range(0..below))?;
        let (job, has_hung) = stop::where_ranks_would(records, &planted);
        let findings = check(&job, &CheckOptions::default()).findings;
        let is_harmless = !has_hung && !planted.mixes_data;
        assert!(!is_harmless || !findings.iter().any(Finding::is_error), "{planted:?}: {findings:#?}");
        (!is_harmless).then_some((planted, findings))
    })
}

#[test]
fn a_fault_in_a_real_trace_gets_its_rank_and_line() {
    let jobs =
        Vec::from_iter(JOBS.iter().flat_map(|&name| BACKENDS.map(|it| (format!("{name} on {it}"), load(it, name)))));
    let (wanted, seed) = (setting("MUTANTS", 5500), setting("SEED", 1));
    let one = |number: u64| {
        let ((name, healthy), fault) =
            (&jobs[number as usize % jobs.len()], FAULTS[number as usize / jobs.len() % FAULTS.len()]);
        let mut random =
            TestRng::from_seed(RngAlgorithm::ChaCha, [seed, number, 0, 0].map(u64::to_le_bytes).as_flattened());
        let (planted, findings) = mutant(healthy, fault, &mut random)?;
        let score = Score::of(&planted, &findings);
        if score.right == 0 || score.unjust > 0 {
            let told =
                findings.iter().take(2).map(|it| (it.kind.name(), it.confidence, &it.culprits, it.line(), &it.message));
            println!("missed {number} of {name}: {fault:?} {planted:?}: {:?}", Vec::from_iter(told));
        }
        let when = if planted.step < 2 { "in the first two steps" } else { "in a later step" };
        Some((
            [format!("job: {name}"), format!("fault: {fault:?}"), format!("time: {when}"), "total".to_owned()],
            score,
        ))
    };
    let mut table = BTreeMap::<_, Score>::new();
    for (rows, score) in Vec::from_par_iter((setting("FIRST", 0)..wanted).into_par_iter().filter_map(one)) {
        rows.into_iter().for_each(|row| table.entry(row).or_default().add(score));
    }
    println!("| | Mutants | Right rank and line | Of those, proved | Innocent rank proved |\n|---|--:|--:|--:|--:|");
    for (row, Score { mutants, right, proved, unjust }) in &table {
        let percent = |part: usize, all: usize| 100.0 * part as f64 / all.max(1) as f64;
        println!(
            "| {row} | {mutants} | {:.1}% | {:.1}% | {unjust} |",
            percent(*right, *mutants),
            percent(*proved, *right)
        );
    }
    let total = table["total"];
    assert!(11 * total.mutants as u64 >= 10 * wanted, "only {} faults could be planted", total.mutants);
    assert_eq!(total.unjust, 0);
    assert!(100 * total.right >= 99 * total.mutants, "{} of {} are right", total.right, total.mutants);
}
