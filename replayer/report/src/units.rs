//! Sizes, times and counts, to about three digits, and what ops are called.

pub use commtrace_analysis::count;
use commtrace_schemas::OpKind;

/// `name` is that of a custom op.
pub(crate) fn op(kind: OpKind, name: &Option<String>) -> String {
    name.as_ref().map_or_else(|| kind.to_string(), |name| format!("{name} (custom)"))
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

pub fn number(value: f64) -> String {
    let decimals = match value {
        100.0.. => 0,
        10.0.. => 1,
        0.1.. => 2,
        _ => 3,
    };
    format!("{value:.decimals$}")
}
