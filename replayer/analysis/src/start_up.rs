//! What creating communicators cost, and which groups were made for nothing.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_model::{History, Job};
use commtrace_schemas::{Init, PgId};
use rayon::prelude::*;
use rustc_hash::FxHashSet;
use serde::Serialize;

use crate::intervals::Intervals;
use crate::quantile::median;

/// One group's communicators: their creation, and the connections that first uses set up.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Row {
    pub pg_id: PgId,
    pub init: Init,
    /// Whether any rank issued an op on it.
    pub used: bool,
    /// On the rank that took least, which is the one that waited least for the others.
    pub time_s: Option<f64>,
    /// On the median rank. Where members share a GPU, each gets an equal part of what its memory grew by.
    pub memory_bytes: Option<u64>,
}

/// When any of these ranks was creating or connecting a communicator.
pub(crate) fn spans<'a>(ranks: impl IntoIterator<Item = &'a History>) -> Intervals {
    let communicators = ranks.into_iter().flat_map(|history| &history.communicators);
    communicators.filter_map(|(end, made)| Some((*end)?.saturating_sub(made.duration_ns?)..(*end)?)).collect()
}

pub fn seconds(job: &Job) -> f64 {
    spans(&job.ranks).length() as f64 / 1e9
}

pub fn rows(job: &Job) -> Vec<Row> {
    let used_by = |history: &History| -> FxHashSet<_> {
        let earlier = history.before.groups.iter().map(|group| group.pg_id);
        history.ops.shapes().map(|op| op.key.pg_id).chain(earlier).collect()
    };
    let used: BTreeSet<_> = job.ranks.par_iter().flat_map_iter(used_by).collect();
    let add = |sum: Option<u64>, more: Option<u64>| more.map(|more| more.saturating_add(sum.unwrap_or(0))).or(sum);
    let mut costs = BTreeMap::<_, BTreeMap<_, (Option<u64>, Option<u64>)>>::new();
    for history in &job.ranks {
        for (_, made) in &history.communicators {
            let (ns, bytes) = costs.entry(made.pg_id).or_default().entry(history.rank).or_default();
            (*ns, *bytes) = (add(*ns, made.duration_ns), add(*bytes, made.memory_bytes));
        }
    }
    let gpu_of = |rank| job.rank(rank).device.as_ref().and_then(|device| device.uuid.as_ref());
    let rows = job.groups.values().map(|group| {
        let costs = costs.remove(&group.pg_id).unwrap_or_default();
        let mut sharers = BTreeMap::<_, u64>::new();
        costs.keys().filter_map(|&rank| gpu_of(rank)).for_each(|gpu| *sharers.entry(gpu).or_default() += 1);
        let share = |rank, bytes: u64| (bytes / gpu_of(rank).map_or(1, |gpu| sharers[gpu])) as f64;
        let mut memory: Vec<_> = costs.iter().filter_map(|(&rank, &(_, bytes))| Some(share(rank, bytes?))).collect();
        Row {
            pg_id: group.pg_id,
            init: group.init,
            used: used.contains(&group.pg_id),
            time_s: costs.values().filter_map(|&(ns, _)| ns).min().map(|ns| ns as f64 / 1e9),
            memory_bytes: median(&mut memory).map(|bytes| bytes as u64),
        }
    });
    rows.collect()
}
