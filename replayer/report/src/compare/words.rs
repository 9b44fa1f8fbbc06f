//! The sentences of a comparison. They hold text from traces, so each form escapes them in its own way.

use commtrace_analysis::compare::{
    Cause, Change, Comparison, Edit, LONE_OP_NOISE, Measure, OpCost, Profile, Quantity, RankChange, Verdict, What,
    step_time,
};
use commtrace_schemas::{PgId, Rank, Site};

use crate::ranks;
pub(super) use crate::units::ms;
use crate::units::{self, bytes, count, number, seconds};
use crate::why::step_list;

/// The slow steps of so many runs are told.
const MAX_SLOW_RUNS: usize = 6;

/// `+12.0%`.
pub fn percent(share: f64) -> String {
    format!("{:+.1}%", (share * 1e3).round() / 10.0 + 0.0)
}

/// `5%`, `0.25%`.
pub(super) fn limit(share: f64) -> String {
    format!("{}%", (share * 1e6).round() / 1e4)
}

pub(super) fn signed_ms(change: f64) -> String {
    let sign = if change > 0.0 { "+" } else { "-" };
    if change.abs() < 1e-6 { "0".to_owned() } else { format!("{sign}{}", ms(change.abs())) }
}

pub(super) fn amount(quantity: Quantity, value: f64) -> String {
    match quantity {
        Quantity::StepTime | Quantity::OpTime => ms(value),
        Quantity::Bandwidth => format!("{} GB/s", number(value)),
        Quantity::StartUpTime => seconds(value),
        Quantity::StartUpMemory => size(value),
    }
}

pub(super) fn size(value: f64) -> String {
    bytes(value.round() as u64)
}

/// A count that may be a mean.
pub(super) fn times(value: f64) -> String {
    if (value - value.round()).abs() < 0.005 { format!("{value:.0}") } else { number(value) }
}

pub(super) fn interval(change: &Change) -> Option<String> {
    change.interval.map(|[low, high]| format!("{} to {}", percent(low), percent(high)))
}

/// `step time +12.0% (95% interval +9.0% to +15.0%), from 10.0 ms to 11.2 ms`.
pub(super) fn measure(measure: &Measure) -> String {
    let Some(change) = &measure.change else {
        let why = match measure.quantity {
            Quantity::StartUpMemory => "a run does not say how much its communicators took",
            Quantity::Bandwidth => "the runs have no times for ops of the same size",
            Quantity::StepTime => "the runs have no steps of the same phase and size",
            _ => "a run has no times for its steps or its ops",
        };
        return format!("{} cannot be compared, since {why}", measure.name());
    };
    let interval =
        interval(change).map_or("too few steps for an interval".to_owned(), |it| format!("95% interval {it}"));
    let [base, new] = [change.base, change.new].map(|value| amount(measure.quantity, value));
    format!("{} {} ({interval}), from {base} to {new}", measure.name(), percent(change.change))
}

/// The verdict, and the measure that gave it.
pub fn headline(comparison: &Comparison) -> String {
    let verdict = comparison.verdict;
    let mut deciding = comparison.measures.iter().filter(|it| it.verdict == Some(verdict));
    let first = deciding.next().unwrap_or(comparison.time());
    let word = if verdict == Verdict::Regression { "REGRESSION" } else { verdict.name() };
    let more = match (verdict, deciding.count()) {
        _ if !comparison.comparable => "; but the runs are not comparable".to_owned(),
        (Verdict::Regression, others @ 1..) => format!("; and {}", count(others, "other gate")),
        _ => String::new(),
    };
    let measured = format!("{}{more}", measure(first));
    match comparison.new.iter().chain(&comparison.base).find(|run| !run.health.is_whole()) {
        Some(run) => {
            let ending = if run.health.fault.is_some() { "hung or failed" } else { "did not finish" };
            let so_far = first.change.map(|_| format!(". Until then, {measured}"));
            format!("{word}: {} {ending}{}", run.name, so_far.unwrap_or_default())
        }
        None if verdict == Verdict::Inconclusive && first.change.is_some() && comparison.comparable => {
            format!("{word}: {measured}; more runs or more steps would settle it")
        }
        None => format!("{word}: {measured}"),
    }
}

/// What was measured, and what was assumed.
pub(super) fn basis(comparison: &Comparison) -> Vec<String> {
    let by_step = comparison.time().quantity == Quantity::StepTime;
    let mut lines = vec![side("base", &comparison.base, by_step), side("new", &comparison.new, by_step)];
    let with_slow_steps =
        comparison.base.iter().chain(&comparison.new).filter(|run| by_step && !run.slow_steps.is_empty());
    lines.extend(
        with_slow_steps.take(MAX_SLOW_RUNS).map(|run| format!("Slow in {}: {}.", run.name, step_list(&run.slow_steps))),
    );
    if comparison.unlike_steps > 0 {
        let steps = count(comparison.unlike_steps, "new step");
        lines.push(format!("Left out, since the base has none of the same kind and size: {steps}."));
    }
    lines.extend(comparison.explained_kind.map(|kind| {
        format!("Steps are compared like with like, in the base's mix. The causes and the ops are of {kind}.")
    }));
    let Some(Change { noise, .. }) = comparison.time().change else { return lines };
    if let Some(run) = comparison.base.iter().chain(&comparison.new).find(|run| !run.has_op_times()) {
        lines.push(format!("{} has no times for its ops, so a change cannot be traced to them.", run.name));
    }
    if !by_step {
        let why = "The runs have no steps that match, so they are compared op by op";
        lines.push(format!("{why}. An op that a run has once is assumed to vary by {}.", limit(LONE_OP_NOISE)));
    }
    lines.push(match noise.assumed {
        true => format!(
            "Equal runs are assumed to differ by {} (--run-noise). Four runs or more in all measure it.",
            limit(noise.between_runs)
        ),
        false => format!("The runs of a side differ by {:.1}%, as a standard deviation.", noise.between_runs * 100.0),
    });
    lines
}

fn side(which: &str, runs: &[Profile], by_step: bool) -> String {
    let range = |number: fn(&Profile) -> usize| {
        let (least, most) = (runs.iter().map(number).min().unwrap_or(0), runs.iter().map(number).max().unwrap_or(0));
        (if least < most { format!("{least} to ") } else { String::new() }, most)
    };
    let ((from, steps), (warm_from, warm)) = (range(|run| run.step_times_ms.len()), range(|run| run.warm_up_steps));
    let name = if let [only] = runs { only.name.clone() } else { count(runs.len(), "run") };
    let time = units::step_time(step_time(runs)).map(|time| format!(" of {time}")).unwrap_or_default();
    let source = runs.first().and_then(|run| Some(format!(", {}", units::step_source(run.step_source?, run.origin))));
    let source = source.unwrap_or_default();
    let steps = format!(", {from}{}{time} after {warm_from}{warm} of warm-up{source}", count(steps, "step"));
    let setup = ["backend", "device"].map(|what| runs.first()?.setup.get(what).map(|it| format!(", {it}")));
    format!("{which}: {name}{}{}", String::from_iter(setup.into_iter().flatten()), if by_step { &steps } else { "" })
}

/// `+3.10 ms: all_reduce at train.py:41 on group 0 was resized from 4 MiB to 16 MiB`.
pub fn cause(comparison: &Comparison, cause: &Cause) -> String {
    let pick = |more, less| if cause.change_ms > 0.0 { more } else { less };
    let at = |site: &Option<Site>| site.as_ref().map(|site| format!(" at {site}")).unwrap_or_default();
    let each = if comparison.time().quantity == Quantity::StepTime { " a step" } else { "" };
    let what = match &cause.what {
        What::Transfer { kind, name, site, groups, edit, base, new } => {
            let number = |cost: &OpCost| format!("{}{each}, of {}", times(cost.count), size(cost.bytes));
            let how = match edit {
                Edit::Resized => format!("was resized from {} to {}", size(base.bytes), size(new.bytes)),
                Edit::Added => format!("was added: {}", number(new)),
                Edit::Removed => format!("was removed: {}", number(base)),
                // The time that shows can also change with what hides it.
                Edit::Unchanged if (new.transfer_ms - base.transfer_ms) / cause.change_ms < 0.5 => {
                    format!("is {} hidden behind compute", pick("less", "better"))
                }
                Edit::Unchanged if base.transfer_ms == 0.0 => "now holds its ranks up".to_owned(),
                Edit::Unchanged => {
                    let (how, [base_ms, new_ms]) =
                        (pick("more slowly", "faster"), [base, new].map(|it| ms(it.transfer_ms)));
                    format!("transfers its {} {how}: {new_ms}{each}, from {base_ms}", size(new.bytes))
                }
            };
            format!("{}{}{} {how}", units::op(*kind, name), at(site), on_groups(groups))
        }
        What::Waiting { site } => format!("ranks wait {} for each other{}", pick("longer", "less"), at(site)),
        What::Loss { cause, ranks, site, steps, message, .. } => {
            let on = if ranks.is_empty() { String::new() } else { format!(" on {}", who(ranks)) };
            let when = if steps.is_empty() { String::new() } else { format!(", in {}", step_list(steps)) };
            format!(
                "{}{}{on}{}{when}. {}{message}",
                pick("", "less "),
                cause.name(),
                at(site),
                pick("", "In the base: ")
            )
        }
        What::Compute { ranks } => {
            let place = ranks.first().map(|most| {
                let by = if ranks.len() == 1 { "by" } else { "by up to" };
                format!(" on {}, {by} {}", who(ranks), ms(most.compute_change_ms.abs()))
            });
            format!("compute {}{}", pick("grew", "shrank"), place.unwrap_or_default())
        }
        What::Graphs => format!("graph launches take {}, in compute or in communication", pick("longer", "less time")),
    };
    format!("{}: {what}", signed_ms(cause.change_ms))
}

fn on_groups(groups: &[PgId]) -> String {
    match groups {
        [] => String::new(),
        [only] => format!(" on group {only}"),
        _ if groups.len() > 4 => format!(" on {} groups", groups.len()),
        _ => format!(" on groups {}", Vec::from_iter(groups.iter().map(PgId::to_string)).join(", ")),
    }
}

/// `ranks 8-15 (node1)`.
fn who(changes: &[RankChange]) -> String {
    let all: Vec<Rank> = changes.iter().map(|it| it.rank).collect();
    let host = changes[0].host.as_ref().filter(|_| changes.iter().all(|it| it.host == changes[0].host));
    let noun = if all.len() == 1 { "rank" } else { "ranks" };
    format!("{noun} {}{}", ranks(&all), host.map(|host| format!(" ({host})")).unwrap_or_default())
}
