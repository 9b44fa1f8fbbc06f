//! What the text of `replay` says of a soak.

use commtrace_analysis::replay::Status;
use commtrace_analysis::soak::{Bandwidth, Fault, Soak, Wrong};
use commtrace_schemas::OpKind;

use crate::units::{count, number, seconds};
use crate::{plain, ranks};

/// Of the ranks that found wrong data, the text lists so many.
const MAX_WRONG: usize = 8;

pub fn text(soak: &Soak) -> String {
    let ending = if soak.interrupted { ", until it was interrupted" } else { "" };
    let (rounds, time) = (count(soak.rounds as usize, "clean round"), span(soak.elapsed_s));
    let mut lines = vec![format!("soak with seed {}: {rounds} in {time}{ending}", soak.seed)];
    lines.extend(bandwidth(&soak.bandwidth).map(|text| format!("  bandwidth {text}")));
    lines.extend(soak.fault.iter().flat_map(|it| fault(it, soak.launched)));
    lines.iter().map(|line| plain(line) + "\n").collect()
}

/// A time that may be hours.
pub fn span(time_s: f64) -> String {
    match time_s.round() as u64 {
        whole @ 3600.. => format!("{} h {} min", whole / 3600, whole % 3600 / 60),
        whole @ 60.. => format!("{} min {} s", whole / 60, whole % 60),
        _ => seconds(time_s),
    }
}

pub fn rate(gb_per_s: f64) -> String {
    if gb_per_s < 0.1 { format!("{} MB/s", number(gb_per_s * 1e3)) } else { format!("{} GB/s", number(gb_per_s)) }
}

fn bandwidth(bandwidth: &Bandwidth) -> Option<String> {
    let whole = rate(bandwidth.gb_per_s?);
    let Some(((first, last), drift)) = bandwidth.first_gb_per_s.zip(bandwidth.last_gb_per_s).zip(bandwidth.drift)
    else {
        return Some(format!("{whole}; too few rounds to tell a drift"));
    };
    let (first, last, drift) = (rate(first), rate(last), drift * 100.0);
    Some(format!("{whole}; drift {drift:+.1}%, from {first} in the first quarter to {last} in the last"))
}

fn fault(fault: &Fault, launched: usize) -> Vec<String> {
    let what = match fault.kind {
        Status::Hung if fault.wrong.is_empty() => "hung",
        Status::Hung => "hung, and had wrong data",
        Status::WrongData => "had wrong data",
        Status::Failed | Status::Completed => "failed",
    };
    let who = format!("{} {}", if fault.ranks.len() == 1 { "rank" } else { "ranks" }, ranks(&fault.ranks));
    let name = fault.wrong.first().and_then(|wrong| wrong.name.as_deref());
    let place = name
        .or(fault.op.map(OpKind::name))
        .zip(fault.key)
        .map_or_else(String::new, |(op, key)| format!(" in {op} {key} on {who}"));
    let mut lines = vec![format!("round {}, whose own seed is {}, {what}{place}", fault.round, fault.round_seed)];
    lines.extend(fault.wrong.iter().take(MAX_WRONG).map(wrong));
    if let rest @ 1.. = fault.wrong.len().saturating_sub(MAX_WRONG) {
        lines.push(format!("  and {}, which --json lists", count(rest, "more rank")));
    }
    lines.extend(fault.trace.iter().map(|path| format!("its trace is {path}")));
    let launcher =
        if launched > 1 { format!(", under the same launcher with its {launched} processes") } else { String::new() };
    lines.extend([format!("to run that round alone{launcher}:"), format!("  {}", fault.command)]);
    lines
}

fn wrong(Wrong { rank, key, op, name, element, offset, sender }: &Wrong) -> String {
    let op = name.as_deref().unwrap_or(op.name());
    let sender = sender.map_or_else(String::new, |sender| format!(", which came from rank {sender}"));
    format!("  rank {rank}: {op} {key} is first wrong at byte offset {offset}, in element {element}{sender}")
}
