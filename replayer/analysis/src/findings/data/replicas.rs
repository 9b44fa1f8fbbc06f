//! `replicas_diverged`: ranks that reduce their gradients together have different parameters.
//!
//! DDP and DTensors say who is whose replica. Other parameters are taken for replicas once they have changed from one
//! value to another together. Replicas that part in a step without its usual reductions do so by design, as in local SGD.

use std::collections::BTreeMap;

use commtrace_model::{History, UpdateValues};
use commtrace_schemas::{Parameter, PgId, Rank};
use rustc_hash::FxHashMap;

use crate::count;
use crate::findings::case::Case;
use crate::findings::{Finding, Kind, Severity, words};
use crate::origin::{Place, What};

/// Smaller shards can take the same first step by chance, since Adam's is only the gradient's sign.
const LEAST_TELLING_COUNT: u64 = 64;
/// Replicas that go on for so many steps without any reduction have perhaps lost it by mistake.
const STEPS_APART: usize = 8;

/// One rank's samples of one parameter.
struct Series<'a> {
    rank: Rank,
    first: &'a Parameter,
    /// Each is the place of its update, its place there, and its hash.
    samples: Vec<(usize, usize, u64)>,
}

/// The steps of one optimizer on one rank, as they stand among the collectives of some groups.
struct Timeline {
    /// By the place of an update: the collectives before it, and the updates since the last of those. Replicas' counts
    /// of their own steps do not tell which belong together, since under `join()` one takes fewer.
    moments: FxHashMap<usize, (usize, usize)>,
    /// For each step, the place of its update, and how many elements were reduced since the one before.
    reduced: Vec<(usize, u64)>,
}

struct Parting {
    place: Place,
    culprits: Vec<Rank>,
    replicas: Vec<Rank>,
    has_majority: bool,
    is_declared: bool,
    /// Whether the gradients were reduced as usual.
    is_in_sync: bool,
    last_equal_step: Option<usize>,
}

pub(super) fn find(case: Case<'_>) -> Option<Finding> {
    let mut by_parameter = BTreeMap::<_, Vec<Series<'_>>>::new();
    for history in &case.job.ranks {
        for (at, UpdateValues { update, parameters, .. }) in history.values.updates.iter().enumerate() {
            for (tensor, it) in parameters.iter().enumerate() {
                let all =
                    by_parameter.entry((update.optimizer, it.index, it.count, &it.name, it.replica_of)).or_default();
                if all.last().is_none_or(|series| series.rank != history.rank) {
                    all.push(Series { rank: history.rank, first: it, samples: Vec::new() });
                }
                all.last_mut()?.samples.push((at, tensor, it.values.hash));
            }
        }
    }
    let mut classes = BTreeMap::<_, Vec<Vec<&Series<'_>>>>::new();
    for ((optimizer, ..), all) in &by_parameter {
        for class in replicas(case, all).into_iter().filter(|class| class.len() > 1) {
            classes.entry((*optimizer, Vec::from_iter(class.iter().map(|it| it.rank)))).or_default().push(class);
        }
    }
    let mut partings = Vec::new();
    for ((optimizer, ranks), parameters) in &classes {
        let has_all = |pg_id: &PgId| ranks.iter().all(|&rank| case.job.position(*pg_id, rank).is_some());
        let groups = Vec::from_iter(case.job.groups_of(ranks[0]).filter(has_all));
        let timelines =
            Vec::from_iter(ranks.iter().map(|&rank| Timeline::of(case.job.rank(rank), *optimizer, &groups)));
        let changes = |series: &&Series<'_>| series.samples.iter().any(|it| it.2 != series.samples[0].2);
        let trained = parameters
            .iter()
            .map(|class| class[0])
            .filter(changes)
            .map(|it| it.first.count)
            .fold(0, u64::saturating_add);
        partings.extend(parameters.iter().filter_map(|class| parting(case, class, &timelines, trained)));
    }
    partings.sort_by_cached_key(|it| (!it.is_in_sync, it.place.step(case.job), !it.is_declared, tensor_of(it.place)));
    Some(finding(case, partings.first()?, &partings))
}

fn tensor_of(place: Place) -> usize {
    if let What::Parameter { tensor, .. } = place.what { tensor } else { 0 }
}

/// Sorts the ranks that have a parameter into those that are meant to have the same values.
fn replicas<'a>(case: Case<'_>, all: &'a [Series<'a>]) -> Vec<Vec<&'a Series<'a>>> {
    if all[0].first.replica_of.is_some() {
        return vec![all.iter().collect()];
    }
    let mut by_start = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
    for series in all {
        let updates = &case.job.rank(series.rank).values.updates;
        let mut changes = series.samples.windows(2).filter(|pair| pair[0].2 != pair[1].2);
        let Some(first) = changes.next() else { continue };
        let second = changes.next().filter(|_| series.first.count < LEAST_TELLING_COUNT).map(|pair| pair[1].2);
        let start = (updates[first[1].0].update.number, first[0].2);
        by_start.entry(start).or_default().entry((first[1].2, second)).or_default().push(series);
    }
    let classes = by_start.into_values().flat_map(|by_change| {
        let mut classes = Vec::from_iter(by_change.into_values());
        let (most, total) = (classes.iter().map(Vec::len).max().unwrap_or(0), classes.iter().map(Vec::len).sum());
        // Shards that begin alike, such as zeros, part in equal shares. A few ranks that leave the rest are no such share.
        if most > 1 && 2 * most > total {
            classes = vec![classes.concat()];
            classes[0].sort_by_key(|series| series.rank);
        }
        classes
    });
    classes.collect()
}

impl Timeline {
    fn of(history: &History, optimizer: u32, groups: &[PgId]) -> Self {
        let mut issues = history.issues().filter(|(_, it)| !it.is_p2p && groups.contains(&it.pg_id)).peekable();
        let (mut this, mut moment, mut elements) =
            (Self { moments: FxHashMap::default(), reduced: Vec::new() }, (0, 0), 0u64);
        let updates = history.values.updates.iter().enumerate();
        for (at, it) in updates.filter(|(_, it)| !it.update.by_scaler && it.update.optimizer == optimizer) {
            while let Some((call, issue)) = issues.next_if(|(call, _)| call.id.index() < it.calls) {
                let reductions = issue.ops.iter().filter(|&&op| history.shape(op).kind.reduces());
                elements = reductions.filter_map(|&op| history.ops.counts(op)[0]).fold(elements, u64::saturating_add);
                moment = if history.is_in_background(call) { moment } else { (moment.0 + 1, 0) };
            }
            // Ranks that begin late do so at different updates.
            this.moments.extend((moment.0 > 0 || !history.is_resumed()).then_some((at, moment)));
            moment.1 += 1;
            this.reduced.push((at, if it.update.number == 0 { elements } else { std::mem::take(&mut elements) }));
        }
        this
    }

    /// The steps after one update, up to and with another.
    fn between(&self, after: Option<usize>, last: usize) -> impl Iterator<Item = u64> + Clone {
        let [start, end] = [after, Some(last)].map(|at| self.reduced.partition_point(|&(it, _)| Some(it) <= at));
        self.reduced[start..end.max(start)].iter().map(|&(_, elements)| elements)
    }
}

/// Where the replicas of one parameter first differ, unless that is by design. They train `trained` elements together.
fn parting(case: Case<'_>, class: &[&Series<'_>], timelines: &[Timeline], trained: u64) -> Option<Parting> {
    let mut by_moment = BTreeMap::<_, Vec<_>>::new();
    for (member, (series, timeline)) in class.iter().zip(timelines).enumerate() {
        for &(update, tensor, hash) in &series.samples {
            let Some(&moment) = timeline.moments.get(&update) else { continue };
            by_moment.entry(moment).or_default().push((member, update, tensor, hash));
        }
    }
    let (mut last_equal, mut usual) = (vec![None; class.len()], trained);
    let mut moments = by_moment.values().filter(|samples| samples.len() > 1);
    let is_equal = |samples: &&Vec<(usize, usize, usize, u64)>| samples.iter().all(|it| it.3 == samples[0].3);
    let samples = moments.by_ref().find(|samples| {
        let (member, update, ..) = samples[0];
        if is_equal(samples) {
            // A compressed gradient is smaller than its parameters.
            let elements = timelines[member].between(last_equal[member], update).last().unwrap_or(0);
            let has_changed = class[member].samples[0].2 != samples[0].3;
            usual = if has_changed && elements > 0 { elements.min(trained) } else { usual };
            samples.iter().for_each(|it| last_equal[it.0] = Some(it.1));
        }
        !is_equal(samples)
    })?;
    let mut votes = FxHashMap::<u64, usize>::default();
    samples.iter().for_each(|it| *votes.entry(it.3).or_default() += 1);
    let right = votes.into_iter().find(|&(_, count)| 2 * count > samples.len()).map(|(hash, _)| hash);
    let &(member, update, ..) = samples.iter().find(|it| right.is_none_or(|hash| hash == it.3))?;
    let is_reduced = |elements: u64| elements > 0 && elements >= usual / 2;
    let (timeline, is_declared) = (&timelines[member], class[0].first.replica_of.is_some());
    let is_in_sync = timeline.between(last_equal[member], update).all(is_reduced);
    let mut later = timeline.between(Some(update), usize::MAX);
    let stays_apart =
        later.clone().count() >= STEPS_APART && !later.any(is_reduced) && !moments.any(|it| is_equal(&it));
    (is_in_sync || (is_declared && stays_apart)).then_some(())?;
    let wrong = Vec::from_iter(samples.iter().filter(|it| Some(it.3) != right));
    let history = case.job.rank(class[member].rank);
    let has_stepped = |&at: &usize| history.values.updates[at].update.number > 0;
    Some(Parting {
        place: Place { rank: class[wrong[0].0].rank, what: What::Parameter { update: wrong[0].1, tensor: wrong[0].2 } },
        culprits: wrong.iter().map(|it| class[it.0].rank).collect(),
        replicas: class.iter().map(|it| it.rank).collect(),
        has_majority: right.is_some(),
        is_declared,
        is_in_sync,
        last_equal_step: last_equal[member]
            .filter(has_stepped)
            .map(|at| history.step_of_update(&history.values.updates[at])),
    })
}

fn finding(case: Case<'_>, first: &Parting, all: &[Parting]) -> Finding {
    let (job, step) = (case.job, first.place.step(case.job));
    let together =
        Vec::from_iter(all.iter().filter(|it| (it.is_in_sync, it.place.step(job)) == (first.is_in_sync, step)));
    let (name, replicas) = (first.place.parameter(job).unwrap_or_default(), words::ranks(&first.replicas));
    let mut message = match first.has_majority {
        true => format!(
            "In step {step}, {name} on {} differed from its replicas on the rest of {replicas}.",
            words::ranks(&first.culprits)
        ),
        false => format!("In step {step}, {name} differed between its replicas on {replicas}."),
    };
    message +=
        &first.last_equal_step.map_or_else(String::new, |step| format!(" They were last seen equal in step {step}."));
    message += match first.is_in_sync {
        true => " Their gradients were reduced as usual.",
        false => " Their gradients were not reduced in that step, and nothing averaged them later.",
    };
    let others = (together.len() > 1)
        .then(|| format!("{} parted in the same step", count(together.len() - 1, "more parameter")));
    let culprits =
        together.iter().filter(|it| it.has_majority == first.has_majority).flat_map(|it| it.culprits.iter().copied());
    let severity = if first.is_in_sync { Severity::Error } else { Severity::Warning };
    let finding = Finding {
        severity,
        details: Vec::from_iter(others),
        ..Finding::new(Kind::ReplicasDiverged, culprits, message)
    };
    super::about(case, first.place, finding.proved_if(first.has_majority && first.is_declared))
}
