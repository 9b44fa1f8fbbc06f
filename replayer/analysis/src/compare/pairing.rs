//! Which of the base's ops are which of the new side's, when lines have moved and sizes have changed.

use std::collections::BTreeMap;

use commtrace_schemas::{OpKind, PgId, Site};
use serde::Serialize;

use super::Profile;
use super::classes::ClassKey;
use super::op_by_op::Weights;
use super::series::Estimate;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Edit {
    Unchanged,
    Resized,
    Added,
    Removed,
}

/// Like ops on one side. Times are sums over a step, or over a run that has none, for the mean rank of the world.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct OpCost {
    /// Of one op.
    pub bytes: f64,
    pub count: f64,
    pub transfer_ms: f64,
    pub waiting_ms: f64,
    /// The parts of those two in which a rank stood still.
    pub exposed_transfer_ms: f64,
    pub exposed_waiting_ms: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct OpChange {
    pub kind: OpKind,
    /// Of a custom op, whose `kind` is the one that it is like.
    pub name: Option<String>,
    pub pg_id: PgId,
    /// On the new side, unless the ops were removed.
    #[serde(flatten, serialize_with = "Site::fields")]
    pub site: Option<Site>,
    pub edit: Edit,
    pub base: Option<OpCost>,
    pub new: Option<OpCost>,
    /// What they add to the change in time.
    pub change_ms: f64,
}

impl OpCost {
    pub(super) fn add(&mut self, other: &Self, weight: f64) {
        let count = self.count + other.count * weight;
        self.bytes += (other.bytes - self.bytes) * if count > 0.0 { other.count * weight / count } else { 0.0 };
        self.count = count;
        self.transfer_ms += other.transfer_ms * weight;
        self.waiting_ms += other.waiting_ms * weight;
        self.exposed_transfer_ms += other.exposed_transfer_ms * weight;
        self.exposed_waiting_ms += other.exposed_waiting_ms * weight;
    }

    fn times(&self, weight: f64) -> Self {
        let mut part = Self::default();
        part.add(self, weight);
        part
    }

    pub fn exposed_ms(&self) -> f64 {
        self.exposed_transfer_ms + self.exposed_waiting_ms
    }
}

impl OpChange {
    /// The new side's less the base's.
    pub fn growth(&self, part: impl Fn(&OpCost) -> f64) -> f64 {
        self.new.as_ref().map_or(0.0, &part) - self.base.as_ref().map_or(0.0, &part)
    }
}

pub(super) type Costs = BTreeMap<ClassKey, OpCost>;

/// A side's mean run. Where runs are compared op by op, there are `weights`, and all time counts as exposed.
pub(super) fn costs(runs: &[Profile], weights: Option<&Weights>, is_timed: bool) -> Costs {
    let mut side = Costs::new();
    for run in runs {
        let shares = weights.map_or_else(|| vec![1.0 / run.periods; run.ops.len()], |weights| weights.of(run));
        let of_run = run.ops.iter().zip(shares).map(|(class, share)| {
            let ms = |time: Option<Estimate>| {
                time.filter(|_| is_timed).map_or(0.0, |it| it.value * class.count * class.reach)
            };
            let (transfer_ms, waiting_ms) = (ms(class.transfer), ms(class.waiting));
            let exposed = if weights.is_some() { 1.0 } else { class.exposed };
            let (exposed_transfer_ms, exposed_waiting_ms) = (transfer_ms * exposed, waiting_ms * exposed);
            let (bytes, count) = (class.mean_bytes, class.count);
            let cost = OpCost { bytes, count, transfer_ms, waiting_ms, exposed_transfer_ms, exposed_waiting_ms };
            (&class.key, cost.times(share))
        });
        let of_run = Vec::from_iter(of_run);
        // Ops that are in flight together each claim the time in which the rank stood still, which passed only once.
        let claimed: f64 = of_run.iter().map(|(_, cost)| cost.exposed_ms()).sum();
        let stood = run.ranks.iter().map(|rank| rank.exposed).sum::<f64>() / run.ranks.len() as f64;
        let share = if weights.is_none() && claimed > 0.0 && stood.is_finite() { stood / claimed } else { 1.0 };
        for (key, mut cost) in of_run {
            cost.exposed_transfer_ms *= share;
            cost.exposed_waiting_ms *= share;
            side.entry(key.clone()).or_default().add(&cost, 1.0 / runs.len() as f64);
        }
    }
    side
}

/// As much of a call site as two ops must share to be paired.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Place<'a> {
    Site(&'a Site),
    /// A line or a file of the job's, and the library's function under it.
    Near(&'a str, Option<&'a str>),
}

impl<'a> Place<'a> {
    fn line(site: &'a Site) -> Self {
        Self::Near(&site.line, site.operation.as_ref().map(|it| &*it.function))
    }

    fn file(site: &'a Site) -> Self {
        Self::Near(site.line.split(':').next().unwrap_or_default(), site.operation.as_ref().map(|it| &*it.function))
    }
}

/// Pairs ops of one kind, name and group: first those that are equal, then those whose line has moved, then those that were
/// resized at their line, and then those that were resized in their file.
pub(super) fn pair(mut sides: [Costs; 2]) -> Vec<OpChange> {
    type Likeness = fn(&ClassKey) -> (Option<Place<'_>>, Option<u64>);
    let passes: [Likeness; 6] = [
        |key| (key.site.as_ref().map(Place::Site), key.bytes),
        |key| (key.site.as_ref().map(Place::file), key.bytes),
        |key| (None, key.bytes),
        |key| (key.site.as_ref().map(Place::Site), None),
        |key| (key.site.as_ref().map(Place::line), None),
        |key| (key.site.as_ref().map(Place::file), None),
    ];
    let mut pairs = Vec::new();
    for likeness in passes {
        let mut alike = BTreeMap::<_, [Vec<_>; 2]>::new();
        for (index, side) in sides.iter_mut().enumerate() {
            for (key, cost) in side.iter_mut().filter(|(_, cost)| cost.count > 0.0) {
                alike.entry((key.kind, &key.name, key.pg_id, likeness(key))).or_default()[index].push((key, cost));
            }
        }
        for [mut base, mut new] in alike.into_values() {
            while let (Some((was, before)), Some((key, after))) = (base.last_mut(), new.last_mut()) {
                let [taken, given] = take_equally(before, after);
                let varies = was.bytes.is_none() || key.bytes.is_none();
                let is_resized = (given.bytes - taken.bytes).abs() > if varies { 0.1 * taken.bytes } else { 0.5 };
                pairs.push(change(
                    key,
                    if is_resized { Edit::Resized } else { Edit::Unchanged },
                    Some(taken),
                    Some(given),
                ));
                base.pop_if(|(_, cost)| cost.count == 0.0);
                new.pop_if(|(_, cost)| cost.count == 0.0);
            }
        }
    }
    let [base, new] = sides.map(|side| side.into_iter().filter(|(_, cost)| cost.count > 0.0));
    pairs.extend(base.map(|(key, cost)| change(&key, Edit::Removed, Some(cost), None)));
    pairs.extend(new.map(|(key, cost)| change(&key, Edit::Added, None, Some(cost))));
    pairs.sort_by(|a, b| b.change_ms.abs().total_cmp(&a.change_ms.abs()));
    pairs
}

/// Whether ops that are not in every step, and that one side seems to lack, are in that side's warm-up.
pub(super) fn is_of_warm_up(op: &OpChange, [base, new]: [&[Profile]; 2]) -> bool {
    let (cost, others) = match (op.base, op.new) {
        (Some(cost), None) => (cost, new),
        (None, Some(cost)) => (cost, base),
        _ => return false,
    };
    cost.count < 1.0 && others.iter().any(|run| run.warm_up_ops.contains(&(op.kind, cost.bytes.round() as u64)))
}

/// Takes as many ops from each as both have. An op that is not in every step falls a little more or less often into
/// the measured ones, and that is no change.
fn take_equally(base: &mut OpCost, new: &mut OpCost) -> [OpCost; 2] {
    let (least, most) = (base.count.min(new.count), base.count.max(new.count));
    let is_as_often = most - least < 0.25 && most <= 2.0 * least;
    [base, new].map(|cost| {
        let share = if is_as_often { 1.0 } else { least / cost.count };
        let taken = cost.times(share);
        *cost = cost.times(1.0 - share);
        taken
    })
}

fn change(key: &ClassKey, edit: Edit, base: Option<OpCost>, new: Option<OpCost>) -> OpChange {
    let ClassKey { kind, name, pg_id, site, .. } = key.clone();
    let change = OpChange { kind, name, pg_id, site, edit, base, new, change_ms: 0.0 };
    OpChange { change_ms: change.growth(OpCost::exposed_ms), ..change }
}
