//! The list of all runs, sorted into series that measure the same thing, with the figures that their trends show.

use std::collections::BTreeMap;
use std::slice::from_ref;

use commtrace_analysis::compare::{Options, Profile, SlowestGroup, mismatches, slowest_groups};
use commtrace_analysis::kinds::main_kind;
use commtrace_schemas::{Origin, PgId};
use serde::Serialize;
use serde_json::{Value, json};

use super::pack::pack;
use super::pairs::Pairs;
use super::{Run, Settings};
use crate::units::{self, count, in_brackets};

/// A run with more timed groups than this has a line for each purpose instead.
const MAX_LINES: usize = 8;
const MAX_LABELS: usize = 32;

/// One choice of the bandwidth chart: a group, or the slowest of the groups that have one purpose.
#[derive(Serialize)]
pub(super) struct Line {
    pub name: String,
    #[serde(skip)]
    pub groups: Vec<PgId>,
    slowest: PgId,
    busbw: f64,
    /// The same if each op took the 99th percentile of its times.
    busbw_p99: f64,
}

/// In about `budget` bytes.
pub(super) fn index(runs: &[Run], settings: &Settings, budget: usize) -> String {
    let series = series(runs);
    let listed = Vec::from_iter(runs.iter().zip(&series).map(|(run, &series)| entry(run, series)));
    let mut pairs = Pairs::of(runs, &series, settings);
    loop {
        let packed = pack(&json!({
            "threshold": percentage(settings.compare.threshold),
            "bandwidth_threshold": percentage(settings.bandwidth_threshold),
            "flags": flags(settings),
            "runs": listed,
            "pairs": pairs,
        }));
        if packed.len() <= budget || !pairs.shrink() {
            return packed;
        }
    }
}

fn percentage(share: f64) -> f64 {
    (share * 1e6).round() / 1e4
}

/// What `commtrace compare` needs to be told to judge as the page does.
fn flags(Settings { compare, steps, .. }: &Settings) -> String {
    let is_usual = compare.threshold == Options::default().threshold;
    let end = |end: Option<usize>| end.map_or_else(String::new, |end| end.to_string());
    let flags = [
        (!is_usual).then(|| format!(" --threshold {}", percentage(compare.threshold))),
        compare.run_noise.map(|noise| format!(" --run-noise {}", percentage(noise))),
        steps.map(|steps| format!(" --steps {}..{}", steps.start, end(steps.end))),
    ];
    flags.into_iter().flatten().collect()
}

/// The number of each run's series. It joins the first whose latest sound run it is comparable with.
fn series(runs: &[Run]) -> Vec<usize> {
    let mut latest = Vec::<&Profile>::new();
    let place = runs.iter().map(|run| {
        let found = latest.iter().position(|&it| mismatches(from_ref(it), from_ref(&run.profile)).is_empty());
        match found {
            Some(at) if run.error.is_none() => latest[at] = &run.profile,
            Some(_) => {}
            None => latest.push(&run.profile),
        }
        found.unwrap_or(latest.len() - 1)
    });
    place.collect()
}

fn entry(run: &Run, series: usize) -> Value {
    let profile = &run.profile;
    // The trend of all steps would follow the mix of requests.
    let main = main_kind(&profile.step_kinds);
    let source = profile.step_source.map(|it| units::step_source(it, profile.origin).to_owned());
    let source = source.map(|source| main.iter().fold(source, |source, it| format!("for {}, {source}", it.kind)));
    let time = main.map_or(profile.step_time, |it| it.step_time);
    let step = profile.step_spread_ms.map(|[low_ms, high_ms]| {
        let (ms, mean_ms, p99_ms) = (time.step_ms, time.mean_step_ms, time.p99_step_ms);
        json!({"ms": ms, "mean_ms": mean_ms, "p99_ms": p99_ms, "low_ms": low_ms, "high_ms": high_ms, "source": source})
    });
    json!({
        "name": profile.name,
        "path": run.path,
        "about": about(profile),
        "series": series,
        "started_ms": profile.started_ns.map(|ns| ns / 1_000_000),
        "labels": BTreeMap::from_iter(profile.labels.iter().take(MAX_LABELS)),
        "world_size": profile.world_size,
        "steps": profile.warm_up_steps + profile.step_times_ms.len(),
        "step": step,
        "lines": lines(profile),
        "error": run.error,
        "warnings": run.warnings,
    })
}

/// `8 ranks replayed on nccl, NVIDIA H100, sharing GPUs`.
fn about(profile: &Profile) -> String {
    let origin = if profile.origin == Origin::Unknown { String::new() } else { format!(" {}", profile.origin) };
    let parts = [
        profile.setup.get("backend").map(|backend| format!(" on {backend}")),
        profile.setup.get("device").map(|device| format!(", {device}")),
        profile.health.shared_gpus.then(|| ", sharing GPUs".to_owned()),
    ];
    count(profile.world_size as usize, "rank") + &origin + &String::from_iter(parts.into_iter().flatten())
}

/// Those with the most time in ops come first.
pub(super) fn lines(profile: &Profile) -> Vec<Line> {
    let line = |SlowestGroup { purpose, groups, pg_id, busbw, busbw_p99 }| {
        let name = match Vec::len(&groups) {
            1 => format!("group {pg_id}"),
            many => format!("the slowest of {many} groups"),
        };
        Line { name: name + &in_brackets(purpose), groups, slowest: pg_id, busbw, busbw_p99 }
    };
    slowest_groups(profile, MAX_LINES).into_iter().map(line).collect()
}
