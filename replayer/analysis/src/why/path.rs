//! The critical path across ranks, folded by call site.

use std::collections::BTreeMap;

use commtrace_model::Launch;
use commtrace_model::sim::{Leg, LegKind, TimedOutcome};
use commtrace_schemas::{OpKind, Rank, Site};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use super::edit::leading;
use super::gaps::Track;
use super::{Study, lines};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Spent {
    /// A gap of the host's, and one of a stream's.
    Host,
    Device,
    Transfer,
    /// A graph launch that is timed as a whole.
    Graph,
}

#[derive(Clone, Debug, Serialize)]
pub struct PathPart {
    #[serde(rename = "what")]
    pub spent: Spent,
    /// Of the op that is transferred, or that comes after the gap.
    pub kind: Option<OpKind>,
    /// Of that op or call. A gap before a step's end has none.
    #[serde(flatten, serialize_with = "Site::fields")]
    pub site: Option<Site>,
    /// Where most of the samples in these gaps found the host.
    pub line: Option<String>,
    /// For each step.
    pub ms: f64,
    /// Those that the path mostly runs through there. Empty for a transfer.
    pub ranks: Vec<Rank>,
}

#[derive(Default)]
struct Sums {
    by_rank: BTreeMap<Rank, f64>,
    gaps: FxHashSet<(Rank, usize)>,
}

pub(super) fn fold(study: &Study<'_>, run: &TimedOutcome) -> Vec<PathPart> {
    let (job, mut parts) = (study.job, BTreeMap::<_, Sums>::new());
    for Leg { rank, ns, what } in run.critical_path() {
        let history = job.rank(rank);
        let (spent, call) = match what {
            LegKind::Gap(gap) => {
                let row = study.table.row(rank, gap as usize);
                (
                    if row.is_some_and(|it| it.track == Track::Stream) { Spent::Device } else { Spent::Host },
                    row.and_then(|it| it.call),
                )
            }
            LegKind::Transfer(launch) => {
                let &Launch { call, ref parts, .. } = study.plan.program(rank).launch(launch);
                (
                    if study.transfers.op(parts[0].matched).is_in_graph { Spent::Graph } else { Spent::Transfer },
                    Some(call),
                )
            }
        };
        let call = call.map(|call| history.call(call));
        let launch = call.and_then(|call| call.graph_run()).filter(|_| spent != Spent::Transfer);
        let kind = call
            .and_then(|call| call.issue())
            .filter(|_| launch.is_none())
            .map(|issue| history.shape(issue.ops[0]).kind);
        let site = call.and_then(|call| job.site(rank, launch.map_or(call.stack(), |run| run.stack)));
        let sums = parts.entry((spent, kind, site)).or_default();
        *sums.by_rank.entry(rank).or_default() += ns as f64;
        if let (LegKind::Gap(gap), Spent::Host, false) = (what, spent, history.host_spans.rows.is_empty()) {
            sums.gaps.insert((rank, gap as usize));
        }
    }
    let part_of = FxHashMap::from_iter(
        parts.values().enumerate().flat_map(|(part, it)| it.gaps.iter().map(move |&gap| (gap, part))),
    );
    let mut weights = vec![lines::Weights::default(); parts.len()];
    for history in &job.ranks {
        for (gap, _, place, ns) in lines::samples(study, history.rank) {
            part_of
                .get(&(history.rank, gap))
                .into_iter()
                .for_each(|&part| *weights[part].entry((history.rank, place)).or_default() += ns);
        }
    }
    let part = |(((spent, kind, site), sums), weights): (((_, _, Option<&Site>), Sums), _)| {
        let (ranks, times): (Vec<_>, Vec<_>) = sums.by_rank.into_iter().unzip();
        let ranks =
            leading(&times).map(|at| ranks[at]).filter(|_| matches!(spent, Spent::Host | Spent::Device)).collect();
        let (line, ms) = (
            lines::heaviest(job, weights).map(|site| site.line),
            times.iter().sum::<f64>() / study.steps.len() as f64 / 1e6,
        );
        PathPart { spent, kind, site: site.cloned(), line, ms, ranks }
    };
    let mut parts = Vec::from_iter(parts.into_iter().zip(weights).map(part));
    // Gaps that end in different calls and are spent at one line are one part, with the longest one's call.
    parts.sort_by(|a, b| a.line.cmp(&b.line).then(b.ms.total_cmp(&a.ms)));
    parts.dedup_by(|shorter, longest| {
        let is_same = longest.line.is_some() && longest.line == shorter.line;
        longest.ms += if is_same { shorter.ms } else { 0.0 };
        is_same
    });
    parts.sort_by(|a, b| b.ms.total_cmp(&a.ms));
    parts
}
