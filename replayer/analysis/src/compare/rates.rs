//! Each group's bus bandwidth: all that its ops moved, over all the time that they took.

use std::collections::BTreeMap;

use commtrace_model::Job;
use commtrace_schemas::PgId;
use serde::Serialize;

use super::series::Estimate;
use super::{LONE_OP_NOISE, Profile};
use crate::bandwidth::Row;
use crate::families::purpose;
use crate::fold_ranks;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct GroupRate {
    pub pg_id: PgId,
    pub description: Option<String>,
    /// Its members, as in `0-3, 8`.
    pub ranks: String,
    /// In GB/s.
    pub busbw: Option<f64>,
}

/// For each group that has ops.
pub(super) fn of(job: &Job, op_table: &[Row]) -> Vec<GroupRate> {
    let rates = op_table.chunk_by(|a, b| a.pg_id == b.pg_id).filter_map(|rows| {
        let group = job.groups.get(&rows[0].pg_id)?;
        let busbw = overall(rows.iter().filter_map(|row| Some((volume(row)?, row.busbw?))));
        Some(GroupRate {
            pg_id: group.pg_id,
            description: group.description.clone(),
            ranks: fold_ranks(&group.ranks),
            busbw,
        })
    });
    rates.collect()
}

/// The slowest of some groups that have one purpose.
pub struct SlowestGroup<'a> {
    pub purpose: Option<&'a str>,
    pub groups: Vec<PgId>,
    pub pg_id: PgId,
    pub busbw: f64,
    /// The same if each op took the 99th percentile of its times.
    pub busbw_p99: f64,
}

/// Each timed group, or if there are more than `most` one for each purpose. Those with the most time in ops come first.
pub fn slowest_groups(profile: &Profile, most: usize) -> Vec<SlowestGroup<'_>> {
    let mut times = BTreeMap::<PgId, [f64; 2]>::new();
    for row in profile.op_table.iter().filter(|row| row.busbw > Some(0.0)) {
        let sums = times.entry(row.pg_id).or_default();
        for (sum, us) in sums.iter_mut().zip([row.median_us, row.p99_us.or(row.median_us)]) {
            *sum += us.unwrap_or(0.0) * row.count as f64;
        }
    }
    let mut alike = BTreeMap::<_, Vec<(PgId, f64)>>::new();
    for group in profile.groups.iter().filter(|group| times.contains_key(&group.pg_id)) {
        let key = (purpose(group.description.as_deref()), (times.len() <= most).then_some(group.pg_id));
        alike.entry(key).or_default().extend(group.busbw.map(|busbw| (group.pg_id, busbw)));
    }
    let mut slowest = Vec::from_iter(alike.into_iter().filter_map(|((purpose, _), members)| {
        let &(pg_id, busbw) = members.iter().min_by(|a, b| a.1.total_cmp(&b.1))?;
        let ([median, p99], groups) = (times[&pg_id], members.iter().map(|&(pg_id, _)| pg_id).collect());
        Some(SlowestGroup { purpose, groups, pg_id, busbw, busbw_p99: busbw * median / p99 })
    }));
    slowest.sort_by(|a, b| times[&b.pg_id][0].total_cmp(&times[&a.pg_id][0]));
    slowest.truncate(most);
    slowest
}

/// What a row's ops put on the busiest link.
fn volume(row: &Row) -> Option<f64> {
    Some(row.count as f64 * row.median_us? * row.busbw?).filter(|&volume| volume > 0.0)
}

/// The rate of moving each volume at its own rate, one after another.
fn overall(parts: impl Iterator<Item = (f64, f64)>) -> Option<f64> {
    let (moved, time) = parts.fold((0.0, 0.0), |(moved, time), (volume, rate)| (moved + volume, time + volume / rate));
    (time > 0.0).then(|| moved / time)
}

/// `items` are in the order of their groups.
fn of_group<T>(items: &[T], pg_id: PgId, group: impl Fn(&T) -> PgId) -> &[T] {
    let from = &items[items.partition_point(|item| group(item) < pg_id)..];
    &from[..from.partition_point(|item| group(item) == pg_id)]
}

/// Each run's bandwidth on a group, for the first run's mix of the kinds and sizes that all have. Bandwidth depends on
/// size, so another mix would pass for a change in the network.
pub(super) fn like_for_like(runs: &[&Profile], pg_id: PgId) -> Option<Vec<Estimate>> {
    let rows = Vec::from_iter(runs.iter().map(|run| of_group(&run.op_table, pg_id, |row| row.pg_id)));
    let mut parts = BTreeMap::<_, Vec<_>>::new();
    for first in *rows.first()? {
        let is_like = |row: &&Row| {
            (row.kind, &row.name) == (first.kind, &first.name)
                && row.min_bytes <= first.max_bytes
                && first.min_bytes <= row.max_bytes
        };
        let alike = rows.iter().map(|rows| Some((volume(first)?, rows.iter().find(is_like)?.busbw?)));
        for (run, part) in alike.collect::<Option<Vec<_>>>().into_iter().flatten().enumerate() {
            parts.entry(run).or_default().push(part);
        }
    }
    let estimate = |(index, run): (usize, &&Profile)| {
        let classes = of_group(&run.ops, pg_id, |class| class.key.pg_id).iter();
        let time = Estimate::sum(classes.filter_map(|class| Some((class.count, class.transfer?))), LONE_OP_NOISE);
        Some(Estimate { value: overall(parts.remove(&index)?.into_iter())?, ..time.unwrap_or_default() })
    };
    runs.iter().enumerate().map(estimate).collect()
}
