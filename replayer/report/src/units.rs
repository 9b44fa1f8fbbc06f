//! Sizes, times and counts, to about three digits, and what ops and steps are called.

pub use commtrace_analysis::count;
use commtrace_analysis::steps::StepTime;
use commtrace_schemas::{OpKind, Origin, StepSource};

/// `name` is that of a custom op.
pub(crate) fn op(kind: OpKind, name: &Option<String>) -> String {
    name.as_ref().map_or_else(|| kind.to_string(), |name| format!("{name} (custom)"))
}

/// ` (tp)`, or nothing.
pub(crate) fn in_brackets(text: Option<&str>) -> String {
    text.map_or_else(String::new, |text| format!(" ({text})"))
}

/// `145 ms on average (median 109 ms, p99 340 ms)`.
pub fn step_time(time: StepTime) -> Option<String> {
    let [mean, median, p99] = [time.mean_step_ms?, time.step_ms?, time.p99_step_ms?].map(|ms| seconds(ms / 1e3));
    Some(format!("{mean} on average (median {median}, p99 {p99})"))
}

/// How the steps of a trace with this origin are known.
pub(crate) fn step_source(source: StepSource, origin: Origin) -> &'static str {
    match (source, origin) {
        (StepSource::Pattern, _) => "found from the pattern of ops",
        (StepSource::Optimizer, _) => "marked by the optimizer",
        (_, Origin::Imported) => "marked by the profiler",
        (StepSource::Framework, _) => "marked by the framework",
        (_, Origin::Recorded) => "marked by commtrace.step()",
        (_, Origin::Replayed) => "marked as in the job",
        _ => "marked in the trace",
    }
}

pub fn bytes(bytes: u64) -> String {
    let power = bytes.checked_ilog(1024).unwrap_or(0);
    let (unit, value) = (["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize], 1024u64.pow(power));
    if bytes.is_multiple_of(value) {
        format!("{} {unit}", bytes / value)
    } else {
        format!("{} {unit}", number(bytes as f64 / value as f64))
    }
}

pub fn seconds(seconds: f64) -> String {
    match seconds {
        1.0.. => format!("{} s", number(seconds)),
        1e-3.. => format!("{} ms", number(seconds * 1e3)),
        _ => format!("{} µs", number(seconds * 1e6)),
    }
}

pub(crate) fn ms(ms: f64) -> String {
    if ms == 0.0 { "0".to_owned() } else { seconds(ms / 1e3) }
}

pub fn number(value: f64) -> String {
    let decimals = match value {
        100.0.. => 0,
        10.0.. => 1,
        0.1.. => 2,
        _ => 3,
    };
    format!("{value:.decimals$}")
}
