//! `slow_rank`: a rank whose own gaps are longer than its peers', in all steps or in a stretch. It gets their median
//! gaps.

use commtrace_schemas::{GpuClocks, Rank};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::edit::Edit;
use super::gaps::{Gaps, TRACKS, Track, middle_and_spread};
use super::likes::Likes;
use super::{Kind, Study, lines, some_ranks};
use crate::findings::words::{capital, duration, verb};
use crate::list;
use crate::quantile::median;

/// A rank must be slower by these shares of its peers' time and of a step.
const LEAST_OF_PEERS: f64 = 0.02;
const LEAST_OF_A_STEP: f64 = 0.01;
/// So many steps in a row that are each so many standard deviations slow are a stretch. Fewer are a pause.
const STRETCH_STEPS: usize = 3;
const STRETCH_DEVIATIONS: f64 = 3.0;
/// How likely it may be that any rank has such a stretch by chance.
const CHANCE: f64 = 0.002;
/// Over all steps, the median must be so many of its own standard errors above the peers'.
const STANDARD_ERRORS: f64 = 4.5;
/// Ranks that lose less than this share of what the slowest does are a cause apart.
const TIER: f64 = 1.0 / 3.0;
/// A median gap is taken over no more peers than this.
const MOST_PEERS: usize = 15;

struct Slow {
    rank: Rank,
    class: usize,
    track: Track,
    steps: Vec<usize>,
    /// Over those steps: its peers' time, and how much more it took.
    usual_ns: f64,
    excess_ns: f64,
}

/// By member and step, the median of the others that have like work in it. A rank without peers has that of its own like
/// steps.
fn references(totals: &[Vec<f64>], likes: &[&Likes]) -> Vec<Vec<f64>> {
    if let [only] = totals {
        return vec![likes[0].usual(only).iter().map(|usual| usual.middle).collect()];
    }
    let mut references = totals.to_vec();
    for step in 0..totals[0].len() {
        let class = |member: usize| likes[member].class(step);
        let mut sorted = Vec::from_iter(totals.iter().map(|it| it[step]).zip(0..));
        sorted.sort_unstable_by(|a, b| class(a.1).cmp(&class(b.1)).then(a.0.total_cmp(&b.0)));
        for alike in sorted.chunk_by(|a, b| class(a.1) == class(b.1)).filter(|alike| alike.len() > 1) {
            let others = alike.len() - 1;
            for (own, &(_, member)) in alike.iter().enumerate() {
                let [low, high] = [(others - 1) / 2, others / 2].map(|at| alike[at + usize::from(at >= own)].0);
                references[member][step] = low.midpoint(high);
            }
        }
    }
    references
}

fn find(study: &Study<'_>, gaps: &Gaps, class: usize, track: Track) -> Vec<Slow> {
    let (members, steps) = (&study.peers.classes[class], study.steps.len());
    let totals = Vec::from_iter(members.iter().map(|&rank| study.table.totals(gaps, rank, track)));
    let likes = Vec::from_iter(members.iter().map(|&rank| study.table.likes(rank)));
    let references = references(&totals, &likes);
    let scales = Vec::from_iter(likes.iter().zip(&references).map(|(likes, totals)| likes.scales(totals)));
    let lost = |member: usize, step: usize| totals[member][step] - references[member][step];
    // A long kind of step varies by more.
    let excess = |member: usize, step: usize| lost(member, step) / scales[member].get(step).unwrap_or(&1.0);
    let own = Vec::from_iter((0..members.len()).map(|it| middle_and_spread((0..steps).map(|step| excess(it, step)))));
    let spread = median(&mut Vec::from_iter(own.iter().map(|&(_, spread)| spread))).unwrap_or(0.0);
    let least = |member: usize| {
        let usual = middle_and_spread(references[member].iter().copied()).0;
        // Without a past, only a large difference is no chance.
        (LEAST_OF_PEERS * usual).max(LEAST_OF_A_STEP * study.usual_ns()) * if steps < STRETCH_STEPS { 5.0 } else { 1.0 }
    };
    let leasts = Vec::from_iter((0..members.len()).map(least));
    let stands_out =
        |member: usize, step: usize| excess(member, step) > leasts[member].max(STRETCH_DEVIATIONS * spread);
    // Where ranks often stand out for a step or two, it takes a longer stretch to be no chance.
    let alone = |member| {
        (0..steps).filter(move |&step| stands_out(member, step) && (step == 0 || !stands_out(member, step - 1)))
    };
    let cells = (members.len() * steps) as f64;
    let rate = (0..members.len()).flat_map(alone).count().saturating_sub(1) as f64 / cells;
    let least_steps = (((CHANCE / cells).ln() / (rate / (1.0 - rate)).ln()).ceil() as usize).max(STRETCH_STEPS);
    let slow = |(member, &rank): (usize, &Rank)| {
        let (middle, least, all) = (own[member].0, leasts[member], Vec::from_iter(0..steps));
        let steps = if middle > least.max(STANDARD_ERRORS * 1.25 * spread / (steps as f64).sqrt()) {
            let is_plain = middle > 2.0 * STRETCH_DEVIATIONS * spread;
            Vec::from_iter(all.into_iter().filter(|&step| !is_plain || excess(member, step) > middle / 4.0))
        } else {
            let stretches = all.split(|&step| !stands_out(member, step)).filter(|stretch| stretch.len() >= least_steps);
            stretches.flatten().copied().collect()
        };
        let usual_ns = steps.iter().map(|&step| references[member][step]).sum();
        let excess_ns = steps.iter().map(|&step| lost(member, step)).sum();
        (excess_ns > 0.0).then_some(Slow { rank, class, track, steps, usual_ns, excess_ns })
    };
    members.iter().enumerate().filter_map(slow).collect()
}

pub(super) fn edits(study: &Study<'_>, gaps: &mut Gaps) -> Vec<Edit> {
    let classes = (0..study.peers.classes.len()).into_par_iter().filter(|_| study.peers.count() > 1);
    let mut all: Vec<_> =
        classes.flat_map_iter(|class| TRACKS.map(|track| find(study, gaps, class, track))).flatten_iter().collect();
    all.sort_by(|a, b| b.excess_ns.total_cmp(&a.excess_ns));
    let mut seen = FxHashSet::default();
    all.retain(|slow| seen.insert(slow.rank));
    let is_slow = FxHashSet::from_iter(all.iter().flat_map(|it| it.steps.iter().map(|&step| (it.rank, step))));
    let mut edits = Vec::new();
    // A host that runs ahead can be slow and cost nothing, so it is no part of the same cause as a slow GPU.
    for track in TRACKS {
        let on_track = Vec::from_iter(all.iter().filter(|slow| slow.track == track));
        let tiers = on_track.split_at(on_track.partition_point(|slow| slow.excess_ns >= TIER * on_track[0].excess_ns));
        edits.extend([tiers.0, tiers.1].into_iter().filter_map(|tier| edit(study, gaps, tier, &is_slow)));
    }
    edits
}

/// A step of a typical rank: its gap at each place, and its total on each track.
struct Typical {
    gaps: FxHashMap<u64, u64>,
    totals: [f64; 2],
}

impl Typical {
    fn of(study: &Study<'_>, gaps: &Gaps, models: &[(Rank, usize)]) -> Self {
        let rows = |&(rank, step): &(Rank, usize)| {
            study.table.in_step(rank, step).map(move |(gap, row)| (row, gaps[rank.index()][gap]))
        };
        let mut all = Vec::from_iter(models.iter().flat_map(rows).map(|(row, ns)| (row.place, ns)));
        all.sort_unstable();
        let total = |track| {
            middle_and_spread(
                models.iter().map(|it| rows(it).filter(|it| it.0.track == track).map(|it| it.1 as f64).sum()),
            )
            .0
        };
        let gaps = all.chunk_by(|a, b| a.0 == b.0).map(|alike| (alike[0].0, alike[(alike.len() - 1) / 2].1)).collect();
        Self { gaps, totals: TRACKS.map(total) }
    }
}

fn edit(study: &Study<'_>, gaps: &mut Gaps, tier: &[&Slow], is_slow: &FxHashSet<(Rank, usize)>) -> Option<Edit> {
    let (mut edit, mut typical) = (Edit::new(Kind::SlowRank), FxHashMap::default());
    for &&Slow { rank, class, ref steps, .. } in tier {
        for &step in steps {
            let members = &study.peers.classes[class];
            let like = |rank, step| study.table.likes(rank).class(step);
            let own = like(rank, step);
            let typical = typical.entry((class, (members.len() > 1).then_some(step), own)).or_insert_with(|| {
                let steps = if members.len() > 1 { step..step + 1 } else { 0..study.steps.len() };
                let models = steps
                    .flat_map(|step| members.iter().map(move |&rank| (rank, step)))
                    .filter(|it| !is_slow.contains(it) && like(it.0, it.1) == own);
                let models = Vec::from_iter(models.take(MOST_PEERS));
                (!models.is_empty()).then(|| Typical::of(study, gaps, &models))
            });
            let Some(Typical { gaps: usual, totals }) = &*typical else { continue };
            // A rank may call from other lines than its peers do, so it is their total that counts.
            for (track, total) in TRACKS.into_iter().zip(totals) {
                let rows = study.table.in_step(rank, step).filter(|(_, row)| row.track == track);
                let new =
                    Vec::from_iter(rows.map(|(gap, row)| {
                        (gap, usual.get(&row.place).copied().unwrap_or(gaps[rank.index()][gap]) as f64)
                    }));
                let factor = total / new.iter().map(|(_, ns)| ns).sum::<f64>().max(1.0);
                new.into_iter().for_each(|(gap, ns)| edit.set(gaps, rank, gap, (ns * factor) as u64));
            }
        }
    }
    let (slowest, mut edit) = (tier.first()?, edit.placed(study)?);
    edit.ranks = tier.iter().map(|slow| slow.rank).collect();
    edit.ranks.sort_unstable();
    edit.steps =
        Vec::from_iter(std::collections::BTreeSet::from_iter(tier.iter().flat_map(|slow| slow.steps.iter().copied())));
    edit.site = lines::blamed(study, &edit, true).map(|it| it.site);
    let [own, usual] = [slowest.usual_ns + slowest.excess_ns, slowest.usual_ns]
        .map(|ns| duration((ns / slowest.steps.len() as f64) as u64));
    edit.message = format!(
        "{} {} {}{own} a step on the {}, where {} {usual}.{}",
        capital(some_ranks(&edit.ranks)),
        verb("compute", tier.len()),
        if tier.len() > 1 { "for up to " } else { "for " },
        if slowest.track == Track::Host { "host" } else { "device" },
        if study.peers.classes[slowest.class].len() > 1 { "the median peer takes" } else { "other steps take" },
        gpu_clocks(study, slowest).unwrap_or_default(),
    );
    Some(edit)
}

/// What the GPU said of itself in the middle of the slow steps, if that explains them.
fn gpu_clocks(study: &Study<'_>, slow: &Slow) -> Option<String> {
    let at = |rank: Rank| {
        let (t_ns, all) = (
            study.table.in_step(rank, slow.steps[slow.steps.len() / 2]).next_back()?.1.end_ns,
            &study.job.rank(rank).gpu_clocks,
        );
        all[..all.partition_point(|(at, _)| *at <= Some(t_ns))].last().map(|(_, clocks)| clocks)
    };
    let GpuClocks { sm_mhz, max_sm_mhz, throttle, celsius, .. } =
        at(slow.rank).filter(|_| slow.track == Track::Stream)?;
    let peers = study.peers.classes[slow.class].iter().filter(|&&rank| rank != slow.rank).take(MOST_PEERS);
    let peers = median(&mut Vec::from_iter(peers.filter_map(|&rank| Some(f64::from(at(rank)?.sm_mhz)))));
    let usual = peers
        .or(max_sm_mhz.map(f64::from))
        .filter(|usual| f64::from(*sm_mhz) < (1.0 - 2.0 * LEAST_OF_PEERS) * usual)?;
    let reasons = list(&Vec::from_iter(throttle.iter().map(ToString::to_string)));
    let why = if reasons.is_empty() { reasons } else { format!(", with {reasons} throttling") };
    let heat = celsius.map(|celsius| format!(", at {celsius} °C")).unwrap_or_default();
    Some(format!(" Rank {}'s GPU ran at {sm_mhz} MHz and not {usual:.0}{why}{heat}.", slow.rank))
}
