//! Runs as figures for the services that keep a history: Bencher and github-action-benchmark.

use std::collections::BTreeMap;

use commtrace_analysis::compare::{Profile, Quantity, figures, step_time, step_times};
use commtrace_model::StepKind;
use commtrace_schemas::text::harmless;
use serde_json::{Map, Value, json};

use crate::units;

/// Bencher Metric Format. The step time is Bencher's own `latency`, in ns, and each group or kind of step is a benchmark
/// of its own.
pub fn bencher(name: &str, runs: &[Profile]) -> String {
    let mut benchmarks = BTreeMap::<_, Map<_, _>>::new();
    let of_kind = |kind: Option<StepKind>| kind.map_or_else(|| name.to_owned(), |kind| format!("{name}/{kind}"));
    for figure in figures(runs) {
        let (measure, scale) = match figure.quantity {
            Quantity::StepTime => ("latency", 1e6),
            Quantity::OpTime => ("time-in-ops", 1e6),
            Quantity::Bandwidth => ("bus-bandwidth", 1.0),
            Quantity::StartUpTime => ("start-up-time", 1e9),
            Quantity::StartUpMemory => ("communicator-memory", 1.0),
        };
        let mut metric = json!({ "value": figure.value * scale });
        if let Some([low, high]) = figure.spread {
            (metric["lower_value"], metric["upper_value"]) = (json!(low * scale), json!(high * scale));
        }
        let benchmark = figure.pg_id.map_or_else(|| of_kind(figure.step_kind), |pg_id| format!("{name}/group {pg_id}"));
        benchmarks.entry(benchmark).or_default().insert(measure.to_owned(), metric);
    }
    for (kind, time) in step_times(runs) {
        for (measure, ms) in [("mean-step-time", time.mean_step_ms), ("p99-step-time", time.p99_step_ms)] {
            let Some(ms) = ms else { continue };
            benchmarks.entry(of_kind(kind)).or_default().insert(measure.to_owned(), json!({ "value": ms * 1e6 }));
        }
    }
    harmless(&format!("{:#}\n", json!(benchmarks))).into_owned()
}

/// The JSON of github-action-benchmark's `customSmallerIsBetter`. A bandwidth is therefore given as the time for a GB.
pub fn github_benchmark(name: &str, runs: &[Profile]) -> String {
    let setup = runs.iter().take(1).flat_map(|run| {
        ["backend", "device", "world size", "nccl"].map(|what| Some(format!("{what}: {}", run.setup.get(what)?)))
    });
    // The action alerts on every entry, and a p99 is too noisy for that.
    let step = units::step_time(step_time(runs)).map(|time| format!("a step: {time}"));
    let extra = Vec::from_iter(step.into_iter().chain(setup.flatten())).join("\n");
    let entries = figures(runs).into_iter().map(|figure| {
        let (what, unit, convert): (_, _, fn(f64) -> f64) = match (figure.quantity, figure.pg_id) {
            (_, Some(pg_id)) => (format!("bus time of group {pg_id}"), "ms/GB", |rate| 1e3 / rate),
            (it @ Quantity::StartUpTime, _) => (it.name().to_owned(), "s", |seconds| seconds),
            (it @ Quantity::StartUpMemory, _) => (it.name().to_owned(), "MiB", |bytes| bytes / f64::from(1 << 20)),
            (it, _) => (it.name().to_owned(), "ms", |ms| ms),
        };
        let what = figure.step_kind.iter().fold(what, |what, kind| format!("{what} of {kind}"));
        let mut entry =
            json!({ "name": format!("{name}: {what}"), "unit": unit, "value": convert(figure.value), "extra": extra });
        if let Some([low, high]) = figure.spread {
            entry["range"] = json!(format!("± {:.3}", (convert(high) - convert(low)).abs() / 2.0));
        }
        entry
    });
    harmless(&format!("{:#}\n", Value::from_iter(entries))).into_owned()
}
