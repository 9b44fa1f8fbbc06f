//! The text of `replay --find-slow`.

use commtrace_analysis::list;
use commtrace_analysis::replay::find_slow::{Culprit, Fault, Mark, Report, SampleOp, Scope, TrialRow, Verdict};

use crate::plain;
use crate::table::{or_dash, short_table};
use crate::units::{bytes, count, ms, number};

/// The most trials, culprits, and names in a list that are printed.
const ROWS: usize = 40;
const CULPRITS: usize = 50;
const NAMES: usize = 8;

pub fn text(report: &Report) -> String {
    let setup = &report.setup;
    let shared = if setup.shared_gpus { ", which share GPUs" } else { "" };
    let (hosts, ranks) = (count(setup.hosts.len(), "host"), count(setup.ranks_per_host, "rank"));
    let head = [
        format!("{hosts} with {ranks} each{shared}, on {}, in {}", setup.backend, count(report.rounds, "round")),
        format!("each pair of hosts runs {}", list(&Vec::from_iter(setup.sample.iter().map(sample_op)))),
    ];
    let mut lines = Vec::from_iter(report.typical_ms.map(|typical| {
        format!("a typical pair takes {}, and a slow one over {} times that", ms(typical), report.factor)
    }));
    lines.push(links(report));
    lines.extend(report.tier_ms.map(|tier| {
        let (links, time) = (report.tier_links, ms(tier));
        format!("{links} links take about {time}: so many are a tier of the network, and only slower ones are named")
    }));
    let unsettled = if report.verdict == Verdict::Failed { &[][..] } else { &report.unsettled };
    for (label, culprits) in
        [("INTERMITTENT", &report.intermittent[..]), ("UNSETTLED", unsettled), ("BAD", &report.named)]
    {
        lines.extend(culprits.iter().take(CULPRITS).map(|it| format!("{label} {}", culprit(it, report))));
        lines.extend((culprits.len() > CULPRITS).then(|| format!("and {} more", culprits.len() - CULPRITS)));
    }
    lines.extend(limit(report).map(str::to_owned));
    lines.push(verdict(report));
    let join = |lines: &[String]| String::from_iter(lines.iter().map(|line| format!("{}\n", plain(line))));
    format!("{}\n{}\n{}", join(&head), trials(report), join(&lines))
}

fn sample_op(op: &SampleOp) -> String {
    let scope = match op.scope {
        Scope::All => "",
        Scope::Rail => " rank to rank",
        Scope::Host => " within each host",
    };
    format!("{} × {} of {}{scope}", op.count, op.kind, bytes(op.bytes))
}

/// All trials, or if they are many those that were not fast.
fn trials(report: &Report) -> String {
    let is_shown = |trial: &&TrialRow| report.trials.len() <= ROWS || trial.result != Mark::Fast;
    let shown = Vec::from_iter(report.trials.iter().filter(is_shown));
    let row = |trial: &&TrialRow| {
        let ratio = trial.ms.zip(report.typical_ms).map(|(time, typical)| number(time / typical));
        let result = format!("{:?}", trial.result).to_lowercase();
        vec![trial.round.to_string(), trial.hosts.join(" + "), result, or_dash(trial.ms.map(ms)), or_dash(ratio)]
    };
    let header = ["round", "hosts", "result", "time", "× typical"];
    let table = (!shown.is_empty()).then(|| short_table(&header, 3, shown.iter().map(row), ROWS, "more"));
    let fast = report.trials.len() - shown.len();
    table.unwrap_or_default()
        + &if fast > 0 { format!("{fast} fast trials, which --json lists\n") } else { String::new() }
}

fn some(names: &[String]) -> String {
    let more = (names.len() > NAMES).then(|| format!("{} more", names.len() - NAMES));
    list(&Vec::from_iter(names.iter().take(NAMES).cloned().chain(more)))
}

fn links(report: &Report) -> String {
    let (all, tried) = (report.links, report.links_tried);
    let others = if report.slow_hosts.is_empty() { "" } else { " between the hosts that are not named" };
    let listed = report.links_not_tried.iter().flatten().map(|link| link.join(" + "));
    let rest = match Vec::from_iter(listed) {
        _ if tried == all => return format!("tried every link{others}"),
        listed if listed.is_empty() => "--json has those that were".to_owned(),
        listed => format!("not tried: {}", some(&listed)),
    };
    format!("tried {tried} of the {all} links{others}; {rest}; --all-links tries all")
}

fn culprit(culprit: &Culprit, report: &Report) -> String {
    let who = format!("{} {}", if culprit.hosts.len() == 1 { "host" } else { "link" }, culprit.hosts.join(" + "));
    let error = culprit.error.as_ref().map_or_else(String::new, |error| format!(": {error}"));
    let what = match (culprit.fault, culprit.median_ms.zip(report.typical_ms)) {
        (Fault::Absent, _) => return format!("{who} could not take part{error}"),
        (Fault::Hung, _) => "hung".to_owned(),
        (Fault::Slow, Some((time, typical))) => format!("took {}, {} times as long", ms(time), number(time / typical)),
        (Fault::Failed | Fault::Slow, _) => "failed".to_owned(),
    };
    let with = if culprit.partners.is_empty() { String::new() } else { format!(" with {}", some(&culprit.partners)) };
    format!("{who} {what} ({}{with}){error}", count(culprit.trials, "trial"))
}

/// What so few hosts cannot show.
fn limit(report: &Report) -> Option<&'static str> {
    match (report.setup.hosts.len(), report.verdict) {
        (2, Verdict::Named) if report.slow_hosts.is_empty() => {
            Some("with two hosts, a bad link cannot be told from a bad host at either end")
        }
        (3, Verdict::Named) if !report.slow_hosts.is_empty() => {
            Some("with three hosts, a bad host cannot be told from two bad links")
        }
        (3, Verdict::Alike) => Some("with three hosts, two slow ones would slow every pair, and look alike too"),
        _ => None,
    }
}

fn verdict(report: &Report) -> String {
    match report.verdict {
        Verdict::Named => format!("leave out: --exclude={}", report.exclude.join(",")),
        Verdict::Alike => "ALIKE: no host, and no link that was tried, is slower than the others".to_owned(),
        Verdict::Unsettled => {
            "nobody is named, and not all are cleared; run it again, with a higher --repeat".to_owned()
        }
        Verdict::TooFew => {
            "the pair works, and has no other to be compared with; a slow host or link shows only among three"
                .to_owned()
        }
        Verdict::Failed => {
            let error = report.trials.iter().find_map(|trial| trial.error.as_deref());
            let why = error.unwrap_or("check NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME, or raise --hang-timeout");
            format!("FAILED: no pair of hosts completed, so no one host is to blame: {why}")
        }
    }
}
