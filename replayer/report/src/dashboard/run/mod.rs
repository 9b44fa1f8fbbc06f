//! All that the page shows of one run, cut down to a number of bytes.

mod faults;
mod tables;
mod timeline;
mod window;

use commtrace_analysis::compare::{Profile, unfit};
use commtrace_analysis::findings::{Diagnosis, wait_graph};
use commtrace_analysis::time::timeline::Timeline;
use commtrace_analysis::time::{Lags, MeanSteps, Measures, Times};
use commtrace_analysis::why::Why;
use commtrace_model::{Options, Plan, StepRange};
use commtrace_schemas::Rank;
use serde::Serialize;
use serde_json::{Value, json};

use super::pack::pack;
use crate::ranks;

/// A timeline of more bars is slow to open, and with room for fewer no part of a run gets any smaller.
const MAX_BARS: usize = 200_000;
const MIN_BARS: usize = 80;
/// About what a bar takes in the page, with its share of all the rest.
const BAR_BYTES: usize = 18;

/// The first of a list, and how many there are in all.
#[derive(Serialize)]
pub(super) struct Head<T> {
    shown: Vec<T>,
    total: usize,
}

impl<T> Head<T> {
    pub fn of(items: impl ExactSizeIterator<Item = T>, most: usize) -> Self {
        Self { total: items.len(), shown: items.take(most).collect() }
    }
}

/// `rank 2`, or `ranks 0-1, 3`.
fn named(members: &[Rank]) -> String {
    format!("{} {}", if members.len() == 1 { "rank" } else { "ranks" }, ranks(members))
}

#[derive(Serialize)]
struct Detail {
    timeline: timeline::Lanes,
    #[serde(flatten)]
    rest: Value,
}

/// The run, packed into `budget` bytes. Its timeline begins with the `steps`, if they are chosen.
pub(super) fn detail(
    measures: &Measures<'_>,
    diagnosis: &Diagnosis,
    profile: &Profile,
    why: Option<&Why>,
    steps: StepRange,
    budget: usize,
) -> String {
    let job = measures.job;
    let plan = Plan::of_matched_ops(job, &Options::default());
    let times = Times::new(measures, &plan);
    let timeline = Timeline::new(&times);
    let error = diagnosis.findings.first().filter(|finding| finding.is_error());
    let graph = || error.filter(|_| !diagnosis.finished).map(|error| wait_graph::of(job, &error.culprits));
    let (graph, (costs, late)) = rayon::join(graph, || (times.costs(), Lags::of(&times, &timeline)));
    let (rates, shares) = (tables::rates(job, &profile.op_table), MeanSteps::of(measures));
    // A finding says better how the run ended.
    let doubts = &unfit(profile)[usize::from(error.is_some() && !profile.health.is_whole())..];

    let blamed = diagnosis.findings.iter().flat_map(|finding| finding.culprits.iter().take(4));
    let sides = error.iter().flat_map(|error| &error.columns).filter_map(|column| column.ranks.first());
    let waiters = graph.iter().flat_map(|graph| &graph.nodes).filter_map(|node| node.ranks.first());
    let latest = costs.late_ranks.iter().take(2).map(|late| &late.rank);
    let notable = Vec::from_iter(blamed.take(8).chain(sides.take(4)).chain(waiters.take(4)).chain(latest).copied());
    let wish = window::Wish { notable: &notable, error, steps };

    // All parts grow with the timeline.
    let mut bars = (budget / BAR_BYTES).clamp(MIN_BARS, MAX_BARS);
    loop {
        let rows = (bars / 100).clamp(3, 100);
        let rest = json!({
            "findings": Head::of(diagnosis.findings.iter().map(faults::finding), (bars / 400).clamp(2, 50)),
            "notes": Head::of(diagnosis.notes.iter(), rows),
            "is_inconclusive": diagnosis.is_inconclusive(),
            "doubts": doubts,
            "waits": graph.as_ref().map(|graph| faults::waits(graph, rows.min(24))),
            "steps": tables::steps(&shares, (bars / 20).clamp(8, 200)),
            "why": why.map(|why| tables::why(why, rows.min(8))),
            "rates": Head::of(rates.iter(), rows),
            "sites": Head::of(costs.sites.iter(), rows),
            "lateness": late.grid(bars / 2),
            "late_ranks": Head::of(costs.late_ranks.iter(), rows.min(4)),
            "communicators": tables::communicators(job, &profile.start_up, rows),
            "setup": Vec::from_iter(profile.setup.iter().take(10 * rows)),
        });
        let window = window::choose(job, &timeline, &wish, bars);
        let packed = pack(&Detail { timeline: timeline::of(job, &timeline, &window), rest });
        if packed.len() <= budget || bars == MIN_BARS {
            return packed;
        }
        bars = (bars * budget / packed.len() * 9 / 10).max(MIN_BARS);
    }
}
