//! The line at which time is lost, from the recorder's samples of the stack.

use std::collections::BTreeMap;

use commtrace_model::Job;
use commtrace_schemas::{HostSpanKind, Rank, Site};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Study;
use super::edit::Edit;
use super::gaps::{Row, Track};

/// By rank and by the place in its host spans, some time.
pub(super) type Weights = FxHashMap<(Rank, u32), f64>;

fn by_line(job: &Job, weights: Weights) -> BTreeMap<Site, f64> {
    let mut lines = BTreeMap::<_, f64>::new();
    for ((rank, place), ns) in weights {
        if let Some(&own) = Site::own_frames(job.rank(rank).host_spans.frames(place)).first() {
            *lines.entry(Site::from(own)).or_default() += ns;
        }
    }
    lines
}

fn largest(lines: impl IntoIterator<Item = (Site, f64)>) -> Option<Site> {
    lines.into_iter().filter(|(_, ns)| *ns > 0.0).max_by(|a, b| a.1.total_cmp(&b.1)).map(|(site, _)| site)
}

pub(super) fn heaviest(job: &Job, weights: Weights) -> Option<Site> {
    largest(by_line(job, weights))
}

/// A rank's samples: the gap that each fell in, its place in the host spans, and the time that it stands for.
pub(super) fn samples<'a>(study: &'a Study<'_>, rank: Rank) -> impl Iterator<Item = (usize, &'a Row, u32, f64)> {
    let spans = study.job.rank(rank).host_spans.rows.iter().filter(|span| span.kind == HostSpanKind::Sample);
    spans.filter_map(move |span| {
        let (gap, row) = study.table.on_host_from(rank, span.start_ns).next()?;
        let start_ns = row.end_ns.saturating_sub(study.table.recorded[rank.index()][gap]);
        (span.start_ns >= start_ns).then_some((gap, row, span.place, span.duration_ns as f64))
    })
}

/// Where the gaps that an edit cuts spend their time.
pub(super) struct Blamed {
    /// The line that takes longer there than in the other gaps at the same places, by most.
    pub site: Site,
    /// Whether those others hardly ever run it.
    pub is_foreign: bool,
}

/// With `against_others`, only what the gaps at the same places that it leaves alone do not spend counts.
pub(super) fn blamed(study: &Study<'_>, edit: &Edit, against_others: bool) -> Option<Blamed> {
    let row = |rank, gap: u32| study.table.row(rank, gap as usize).filter(|row| row.track == Track::Host);
    let cuts = edit.cuts().filter_map(|it| Some((it, row(it.rank, it.gap)?)));
    if 2.0 * cuts.clone().map(|(it, _)| it.cut_ns as f64).sum::<f64>() < edit.cut_ns() {
        return None;
    }
    // By place: how many gaps are cut, and how many there are.
    let mut counts = FxHashMap::<u64, [f64; 2]>::default();
    cuts.clone().for_each(|(_, row)| counts.entry(row.place).or_default()[0] += 1.0);
    let cut = FxHashSet::from_iter(cuts.map(|(it, _)| (it.rank, it.gap as usize)));
    let sampled = || study.job.ranks.iter().filter(|it| !it.host_spans.rows.is_empty()).map(|it| it.rank);
    for (_, row) in sampled().flat_map(|rank| study.table.rows(rank)) {
        counts.entry(row.place).and_modify(|counts| counts[1] += 1.0);
    }
    let [mut own, mut others] = [Weights::default(), Weights::default()];
    for (rank, (gap, row, place, ns)) in sampled().flat_map(|rank| samples(study, rank).map(move |it| (rank, it))) {
        match counts.get(&row.place) {
            Some(_) if cut.contains(&(rank, gap)) => *own.entry((rank, place)).or_default() += ns,
            Some(&[cut, all]) if against_others => {
                *others.entry((rank, place)).or_default() += ns * cut / (all - cut).max(1.0)
            }
            _ => {}
        }
    }
    let [own, others] = [own, others].map(|weights| by_line(study.job, weights));
    let elsewhere = |site: &Site| others.get(site).copied().unwrap_or(0.0);
    let site =
        largest(own.iter().map(|(site, ns)| (site.clone(), ns - elsewhere(site)))).or_else(|| largest(own.clone()))?;
    Some(Blamed { is_foreign: 10.0 * elsewhere(&site) < own[&site], site })
}
