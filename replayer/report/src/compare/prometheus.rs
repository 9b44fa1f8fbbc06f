//! Runs, and how they compared, in Prometheus's text format: for a Pushgateway, or node_exporter's textfile collector.

use std::collections::BTreeMap;

use commtrace_analysis::compare::{Comparison, Profile, Quantity, Verdict, figures, step_times, unfit};
use commtrace_model::StepKind;

use crate::plain;

/// For each gauge its help, and its samples' lines.
struct Gauges<'a> {
    benchmark: &'a str,
    all: BTreeMap<&'static str, (&'static str, String)>,
}

impl Gauges<'_> {
    fn add(&mut self, (name, help): (&'static str, &'static str), labels: &[(&str, &str)], value: f64) {
        let quoted = |text: &str| plain(text).replace('\\', r"\\").replace('"', "\\\"");
        let labels = [("benchmark", self.benchmark)].into_iter().chain(labels.iter().copied());
        let labels = Vec::from_iter(labels.map(|(label, text)| format!("{label}=\"{}\"", quoted(text)))).join(",");
        self.all.entry(name).or_insert((help, String::new())).1 += &format!("commtrace_{name}{{{labels}}} {value}\n");
    }
}

fn labels_of(kind: Option<StepKind>) -> Vec<(&'static str, &'static str)> {
    let StepKind { phase, graph_mode } = kind.unwrap_or_default();
    phase.map(|it| ("phase", it.name())).into_iter().chain(graph_mode.map(|it| ("graph_mode", it.name()))).collect()
}

/// `runs` are the new side of the comparison, if there is one.
pub fn prometheus(name: &str, runs: &[Profile], comparison: Option<&Comparison>) -> String {
    let mut gauges = Gauges { benchmark: name, all: BTreeMap::new() };
    for figure in figures(runs) {
        let (gauge, scale) = match figure.quantity {
            Quantity::StepTime => (("step_seconds", "The median step, after warm-up."), 1e-3),
            Quantity::OpTime => (("ops_seconds", "The mean rank's time in the ops of a run without steps."), 1e-3),
            Quantity::Bandwidth => (("bus_bandwidth_bytes_per_second", "A group's bus bandwidth."), 1e9),
            Quantity::StartUpTime => (("start_up_seconds", "The time for creating and connecting communicators."), 1.0),
            Quantity::StartUpMemory => {
                (("communicator_memory_bytes", "What communicators take on the mean rank."), 1.0)
            }
        };
        let group = figure.pg_id.map(|pg_id| pg_id.to_string());
        let labels = group.as_deref().map_or_else(|| labels_of(figure.step_kind), |group| vec![("group", group)]);
        gauges.add(gauge, &labels, figure.value * scale);
    }
    for (kind, time) in step_times(runs) {
        let Some((mean, p99)) = time.mean_step_ms.zip(time.p99_step_ms) else { continue };
        gauges.add(("mean_step_seconds", "The mean step, after warm-up."), &labels_of(kind), mean / 1e3);
        gauges.add(
            ("p99_step_seconds", "The 99th percentile of the steps after warm-up."),
            &labels_of(kind),
            p99 / 1e3,
        );
    }
    if let Some(run) = runs.last() {
        let known = ["backend", "device", "world size", "nccl", "cuda", "driver", "torch"].into_iter();
        let setup = known.filter_map(|what| Some((what.replace(' ', "_"), run.setup.get(what)?)));
        let word = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '_' };
        let own = run
            .labels
            .iter()
            .map(|(key, value)| (format!("label_{}", String::from_iter(key.chars().map(word))), value));
        let labels = BTreeMap::from_iter(setup.chain(own));
        let labels = Vec::from_iter(labels.iter().map(|(label, value)| (label.as_str(), value.as_str())));
        gauges.add(("run_info", "What the run ran on, and its labels."), &labels, 1.0);
        let is_fit = runs.iter().all(|run| unfit(run).is_empty());
        gauges.add(
            ("run_fit", "1 if it finished, skipped nothing, did not fall back and shared no GPU."),
            &[],
            is_fit.into(),
        );
        if let Some(ns) = run.started_ns {
            gauges.add(("run_start_timestamp_seconds", "When the run began."), &[], ns as f64 / 1e9);
        }
    }
    if let Some(comparison) = comparison {
        gauges.add(("passed", "1 if the gate passed."), &[], comparison.passed.into());
        for verdict in [Verdict::Regression, Verdict::Improvement, Verdict::Same, Verdict::Inconclusive] {
            let is_it = verdict == comparison.verdict;
            gauges.add(("verdict", "1 for the comparison's verdict."), &[("verdict", verdict.name())], is_it.into());
        }
        if let Some(change) = comparison.step_change {
            gauges.add(("step_change_ratio", "The change in step time. 0.12 is 12% slower."), &[], change);
        }
        for (bound, value) in ["lower", "upper"].into_iter().zip(comparison.interval.into_iter().flatten()) {
            gauges.add(("step_change_bound_ratio", "The 95% interval of that change."), &[("bound", bound)], value);
        }
    }
    let family =
        |(name, (help, lines))| format!("# HELP commtrace_{name} {help}\n# TYPE commtrace_{name} gauge\n{lines}");
    gauges.all.into_iter().map(family).collect()
}
