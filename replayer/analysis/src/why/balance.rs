//! `uneven_stages` and `uneven_work`: the same work in all, spread evenly over a pipeline's stages or over peers.

use commtrace_schemas::Rank;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::edit::Edit;
use super::gaps::{Gaps, Track};
use super::{Kind, Study, lines, some_ranks};
use crate::findings::words::{capital, duration, verb};

/// A stage must have this much more than its share.
const LEAST_OVER: f64 = 0.03;

/// A rank's compute in a step. Work that a stream had been given runs beside the host's.
fn busy_ns(study: &Study<'_>, gaps: &Gaps, rank: Rank, step: usize) -> f64 {
    let mut sums = [0.0; 3];
    for (gap, row) in study.table.in_step(rank, step) {
        sums[usize::from(row.track == Track::Stream) + usize::from(row.is_queued)] += gaps[rank.index()][gap] as f64;
    }
    let [host, left, queued] = sums;
    left + host.max(queued)
}

pub(super) fn stages(study: &Study<'_>, gaps: &mut Gaps) -> Option<Edit> {
    let (mut edit, mut heavy, steps) = (Edit::new(Kind::UnevenStages), Vec::new(), study.steps.len());
    for pipeline in &study.peers.pipelines {
        let mean_step =
            |&rank: &Rank| (0..steps).map(|step| busy_ns(study, gaps, rank, step)).sum::<f64>() / steps as f64;
        let busy = Vec::from_iter(pipeline.iter().map(mean_step));
        let even = busy.iter().sum::<f64>() / busy.len() as f64;
        if busy.iter().all(|&ns| ns <= (1.0 + LEAST_OVER) * even) {
            continue;
        }
        for (stage, (&rank, busy)) in pipeline.iter().zip(busy).enumerate() {
            for (gap, _) in study.table.rows(rank) {
                let ns = gaps[rank.index()][gap] as f64 * even / busy.max(1.0);
                edit.set(gaps, rank, gap, ns as u64);
            }
            heavy.push((busy - even, even, stage, rank));
        }
    }
    let &(most, even, stage, _) = heavy.iter().max_by(|a, b| a.0.total_cmp(&b.0))?;
    let mut edit = edit.placed(study)?;
    edit.ranks = heavy.iter().filter(|it| it.0 >= most / 2.0).map(|it| it.3).collect();
    edit.ranks.sort_unstable();
    (edit.site, edit.steps) = (lines::blamed(study, &edit, false).map(|it| it.site), (0..steps).collect());
    let [own, even] = [even + most, even].map(|ns| duration(ns as u64));
    let (who, hold) = (capital(some_ranks(&edit.ranks)), verb("hold", edit.ranks.len()));
    edit.message = format!(
        "{who} {hold} the pipeline up: stage {stage} computes for {own} a step, and the mean stage for {even}."
    );
    Some(edit)
}

pub(super) fn work(study: &Study<'_>, gaps: &mut Gaps) -> Option<Edit> {
    let (classes, steps) =
        (Vec::from_iter(study.peers.classes.iter().filter(|class| class.len() > 1)), study.steps.len());
    let evened = |(members, step): (&Vec<Rank>, usize)| {
        let rows = || {
            members
                .iter()
                .flat_map(|&rank| study.table.in_step(rank, step).map(move |(gap, row)| (rank, gap, row.place)))
        };
        let mut sums = FxHashMap::<u64, (f64, f64)>::default();
        for (rank, gap, place) in rows() {
            let (sum, count) = sums.entry(place).or_default();
            (*sum, *count) = (*sum + gaps[rank.index()][gap] as f64, *count + 1.0);
        }
        let busy = Vec::from_iter(members.iter().map(|&rank| busy_ns(study, gaps, rank, step)));
        let figures = [busy.iter().copied().fold(0.0, f64::max), busy.iter().sum::<f64>() / busy.len() as f64];
        (
            Vec::from_iter(rows().map(|(rank, gap, place)| (rank, gap, (sums[&place].0 / sums[&place].1) as u64))),
            figures,
        )
    };
    let cells = classes.par_iter().flat_map(|&members| (0..steps).into_par_iter().map(move |step| (members, step)));
    let (changes, figures): (Vec<_>, Vec<_>) = cells.map(evened).unzip();
    let mut edit = Edit::new(Kind::UnevenWork);
    changes.into_iter().flatten().for_each(|(rank, gap, ns)| edit.set(gaps, rank, gap, ns));
    let mut edit = edit.placed(study)?;
    let [most, mean] =
        [0, 1].map(|at| duration((figures.iter().map(|it| it[at]).sum::<f64>() / figures.len() as f64) as u64));
    edit.message = format!(
        "Which rank is last changes from step to step. The busiest computes for {most}, and its mean peer for {mean}."
    );
    edit.site = lines::blamed(study, &edit, true).map(|it| it.site);
    Some(edit)
}
