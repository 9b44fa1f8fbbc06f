//! The text of `why`.

use commtrace_analysis::fold_numbers;
use commtrace_analysis::why::{Cause, Kind, PathPart, Spent, Why, listed, some_ranks};

use crate::findings::paragraph;
use crate::table::short_table;
use crate::units::{ms, step_source, step_time};
use crate::{plain, ranks};

const MAX_PATH_ROWS: usize = 8;

pub fn text(why: &Why) -> String {
    let mean_ms = why.step_time.mean_step_ms.unwrap_or(0.0);
    let mut parts = vec![headline(why) + "\n"];
    parts.extend(crate::kinds::times(&why.step_kinds));
    parts.extend(why.causes.iter().map(|cause| {
        let share = 100.0 * cause.gain_ms / mean_ms;
        let title = plain(&format!("{} ({share:.0}%): {}", ms(cause.gain_ms), title(cause)));
        let paragraphs = [message(cause), format!("Try: {}", cause.advice)];
        paragraphs.iter().fold(title + "\n", |text, more| text + &paragraph("  ", "  ", more))
    }));
    let row = |part: &PathPart| {
        vec![path_part(part), path_ranks(part), ms(part.ms), format!("{:.0}%", 100.0 * part.ms / why.simulated_step_ms)]
    };
    let shown = Vec::from_iter(why.critical_path.iter().filter(|part| part.ms >= why.simulated_step_ms / 200.0));
    parts.push(short_table(
        &["critical path", "ranks", "a step", "share"],
        2,
        shown.into_iter().map(row),
        MAX_PATH_ROWS,
        "more",
    ));
    let error = 100.0 * (why.simulated_step_ms / mean_ms - 1.0);
    let source = why.step_source.map(|source| format!(", {}", step_source(source, why.origin))).unwrap_or_default();
    let basis = match why.steps {
        Some([start, end]) => format!("Steps {start}..{end}{source}"),
        None => "The trace has no whole steps, so all of it counts as one".to_owned(),
    };
    let last = format!("{basis}. Simulated as recorded: {} ({error:+.1}%).\n", ms(why.simulated_step_ms));
    parts.push(why.notes.iter().fold(last, |text, note| format!("{text}note: {}\n", plain(note))));
    parts.join("\n")
}

pub(crate) fn headline(why: &Why) -> String {
    let takes = format!("A step takes {}.", step_time(why.step_time).unwrap_or_default());
    let times = why.step_time.mean_step_ms.unwrap_or(0.0) / why.mended_step_ms;
    match why.causes.iter().any(|cause| cause.kind != Kind::ExposedCommunication) {
        true => format!(
            "{takes} With its losses mended it would take {}, {times:.2} times as fast.",
            ms(why.mended_step_ms)
        ),
        false => format!("{takes} No rank, pause or imbalance costs 1% of that."),
    }
}

/// `slow_rank on rank 2 (node7) at train.py:41`.
pub(crate) fn title(cause: &Cause) -> String {
    let hosts = listed(cause.hosts.join(", "), cause.hosts.len(), "host");
    let hosts = if hosts.is_empty() { hosts } else { format!(" ({hosts})") };
    let on = if cause.ranks.is_empty() { String::new() } else { format!(" on {}{hosts}", some_ranks(&cause.ranks)) };
    format!("{}{on}{}", cause.kind.name(), cause.site.as_ref().map(|site| format!(" at {site}")).unwrap_or_default())
}

pub(crate) fn message(Cause { message, steps, is_partial, .. }: &Cause) -> String {
    if *is_partial { format!("{message} It is in {}.", step_list(steps)) } else { message.clone() }
}

pub(crate) fn path_ranks(part: &PathPart) -> String {
    if part.ranks.is_empty() { "-".to_owned() } else { listed(ranks(&part.ranks), part.ranks.len(), "rank") }
}

/// `steps 3, 6, 16-31`, or `40 steps`.
pub(crate) fn step_list(steps: &[usize]) -> String {
    let folded = fold_numbers(steps.iter().copied());
    listed(format!("step{} {folded}", if steps.len() == 1 { "" } else { "s" }), steps.len(), "step")
}

pub(crate) fn path_part(PathPart { spent, kind, site, line, .. }: &PathPart) -> String {
    let at = site.as_ref().map(|site| format!(" at {site}")).unwrap_or_default();
    let call = match (kind, site) {
        (Some(kind), _) => format!("{kind}{at}"),
        (None, Some(_)) => format!("the call{at}"),
        (None, None) => "a step's end or a call with no site".to_owned(),
    };
    match (spent, line) {
        (Spent::Transfer, _) => format!("transfer of {call}"),
        (Spent::Graph, _) => format!("graph launch{at}"),
        (Spent::Device, _) => format!("device, before {call}"),
        (Spent::Host, Some(line)) => format!("host, mostly at {line}"),
        (Spent::Host, None) => format!("host, before {call}"),
    }
}
