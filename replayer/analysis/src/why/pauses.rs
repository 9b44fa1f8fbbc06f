//! `pauses`: a few gaps in a few steps that are far longer than the rank's own are in like steps. They are cut down
//! to that.

use commtrace_schemas::Rank;
use rayon::prelude::*;

use super::edit::Edit;
use super::gaps::{Gaps, TRACKS};
use super::{Kind, Study, likes, lines};
use crate::count;
use crate::findings::words::duration;

/// A step must be longer by this share of a step, and by so many standard deviations. Half of the share must be in one
/// gap.
const LEAST_OF_A_STEP: f64 = 0.05;
pub(super) const DEVIATIONS: f64 = 6.0;

/// The gaps that have a pause, each with its length without.
fn find(study: &Study<'_>, gaps: &Gaps, rank: Rank) -> Vec<(Rank, usize, u64)> {
    let (least, own, mut found) = (LEAST_OF_A_STEP * study.usual_ns(), &gaps[rank.index()], Vec::new());
    let usual = std::cell::LazyCell::new(|| study.table.usual(own, rank));
    for track in TRACKS {
        let totals = study.table.totals(gaps, rank, track);
        let usual_totals = study.table.likes(rank).usual(&totals);
        for (step, (total, likes::Usual { middle, spread, scale })) in totals.into_iter().zip(usual_totals).enumerate()
        {
            let least = least * scale;
            if total - middle <= least.max(DEVIATIONS * spread) {
                continue;
            }
            let rows = study.table.in_step(rank, step).filter(|(_, row)| row.track == track);
            let over = rows.map(|(gap, row)| (gap, own[gap].saturating_sub(usual[&row.place]) as f64));
            let over = Vec::from_iter(over.filter(|&(_, ns)| ns > least / 2.0));
            let share = ((total - middle) / over.iter().map(|(_, ns)| ns).sum::<f64>()).min(1.0);
            found.extend(over.into_iter().map(|(gap, ns)| (rank, gap, own[gap].saturating_sub((ns * share) as u64))));
        }
    }
    found
}

pub(super) fn edit(study: &Study<'_>, gaps: &mut Gaps) -> Option<Edit> {
    let ranks = study.peers.classes.par_iter().flatten().filter(|_| study.steps.len() >= 3);
    let (found, mut edit) =
        (Vec::from_par_iter(ranks.flat_map_iter(|&rank| find(study, gaps, rank))), Edit::new(Kind::Pauses));
    let mut cut = gaps.clone();
    found.iter().for_each(|&(rank, gap, ns)| edit.set(&mut cut, rank, gap, ns));
    let (longest_ns, mut edit) = (edit.cuts().map(|change| change.cut_ns).max()?, edit.placed(study)?);
    let blamed = lines::blamed(study, &edit, true);
    // Where some rank's usual code runs long in most steps, it is the work that is uneven.
    let has_peers = study.peers.classes.iter().any(|class| class.len() > 1);
    if 2 * edit.steps.len() > study.steps.len() && has_peers && !blamed.as_ref().is_some_and(|it| it.is_foreign) {
        return None;
    }
    let [mean, longest] = [(edit.cut_ns() / found.len() as f64) as u64, longest_ns as u64].map(duration);
    edit.message = format!("{} took {mean} on average, and up to {longest}.", count(found.len(), "pause"));
    (edit.site, *gaps) = (blamed.map(|it| it.site), cut);
    edit.refill_streams(study, gaps);
    Some(edit)
}
