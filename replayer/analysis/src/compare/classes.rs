//! A run's ops, put together where they have the same call site, kind, group and size.

use commtrace_model::custom::own_name;
use commtrace_model::{Job, MatchedOpId};
use commtrace_schemas::{OpKind, PgId, Site};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::series::{Estimate, Steps};
use crate::time::{Costs, Times};

/// With more sizes than this, a call site's size is taken to vary with the data, and its ops are one class.
const MAX_SIZES: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ClassKey {
    /// A message is a `send`.
    pub kind: OpKind,
    /// Of a custom op.
    pub name: Option<String>,
    pub pg_id: PgId,
    pub site: Option<Site>,
    /// Absent where it varies.
    pub bytes: Option<u64>,
}

#[derive(Clone, Debug)]
pub(super) struct OpClass {
    pub key: ClassKey,
    pub mean_bytes: f64,
    /// Each collective or message counts once.
    pub count: f64,
    /// The share of all ranks that takes part in one.
    pub reach: f64,
    /// Of one op on its mean rank, in ms.
    pub transfer: Option<Estimate>,
    pub waiting: Option<Estimate>,
    /// The share of both in which a rank stood still.
    pub exposed: f64,
}

#[derive(Clone, Copy)]
struct Sample {
    id: MatchedOpId,
    bytes: u64,
    count: u32,
    ranks: u32,
    transfer_ms: Option<f64>,
    waiting_ms: Option<f64>,
    first_use: bool,
}

/// In the order of their groups, and so far without exposure.
pub(super) fn of(job: &Job, times: &Times<'_>) -> Vec<OpClass> {
    times.map_groups(|pg_id, matched_ops| {
        let (mut sites, mut known, mut by_site) =
            (FxHashMap::default(), FxHashMap::default(), Vec::<Vec<Sample>>::new());
        let matched_ops = matched_ops.filter(|&matched| times.is_work(matched));
        for (matched, participant) in matched_ops.filter_map(|matched| Some((matched, matched.participants().next()?)))
        {
            let history = job.rank(participant.rank);
            let &mut (site, members) = known.entry((participant.rank, participant.op)).or_insert_with(|| {
                let (op, call) = (history.shape(participant.op), history.call(participant.call));
                let kind = op.kind.matched();
                let site = *sites
                    .entry((kind, own_name(op), job.site(participant.rank, call.stack())))
                    .or_insert(by_site.len());
                by_site.resize_with(sites.len(), Vec::new);
                // The members of a batch share its time.
                (site, call.issue().map_or(1, |issue| issue.ops.len()) as f64)
            });
            let (time, mean_ms) = (times.of(matched), |ns: u64, ranks: u64| ns as f64 / ranks as f64 / members / 1e6);
            by_site[site].push(Sample {
                id: matched.id,
                bytes: times.bytes(matched),
                count: matched.repeats as u32,
                ranks: matched.size() as u32,
                transfer_ms: time.filter(|it| it.transfers > 0).map(|it| mean_ms(it.transfer_ns, it.transfers)),
                waiting_ms: time.map(|it| mean_ms(it.waiting_ns, matched.size() as u64)),
                first_use: matched.is_first,
            });
        }
        let mut sites =
            Vec::from_iter(sites.into_iter().map(|(what, index)| (what, std::mem::take(&mut by_site[index]))));
        sites.par_sort_unstable_by_key(|&(what, _)| what);
        let classes = sites.into_par_iter().flat_map_iter(|((kind, name, site), mut samples)| {
            let mut sizes = Vec::new();
            let is_fixed = samples.iter().all(|sample| {
                sizes.extend((!sizes.contains(&sample.bytes)).then_some(sample.bytes));
                sizes.len() <= MAX_SIZES
            });
            let size = |sample: &Sample| is_fixed.then_some(sample.bytes);
            samples.sort_by_key(|sample| (size(sample), sample.id));
            let key = |bytes| ClassKey { kind, name: name.map(str::to_owned), pg_id, site: site.cloned(), bytes };
            let alike = samples.chunk_by(|a, b| size(a) == size(b));
            Vec::from_iter(alike.map(|alike| class(key(size(&alike[0])), alike, job.ranks.len())))
        });
        classes.collect()
    })
}

pub(super) fn add_exposure(classes: &mut [OpClass], costs: &Costs) {
    let exposed = costs.sites.iter().filter(|cost| cost.exposed_ms > 0.0);
    let exposed = FxHashMap::from_iter(exposed.map(|it| {
        ((it.kind, it.name.as_deref(), it.site.as_ref()), (it.exposed_ms / (it.transfer_ms + it.waiting_ms)).min(1.0))
    }));
    classes.par_iter_mut().for_each(|OpClass { key, exposed: share, .. }| {
        *share = exposed.get(&(key.kind, key.name.as_deref(), key.site.as_ref())).copied().unwrap_or(0.0);
    });
}

fn class(key: ClassKey, samples: &[Sample], world_size: usize) -> OpClass {
    let count = samples.iter().map(|it| f64::from(it.count)).sum();
    // A first use includes setting up connections.
    let times =
        |part: fn(&Sample) -> Option<f64>| Vec::from_iter(samples.iter().filter(|it| !it.first_use).filter_map(part));
    let waiting = times(|it| it.waiting_ms);
    OpClass {
        key,
        mean_bytes: samples.iter().map(|it| it.bytes as f64 * f64::from(it.count)).sum::<f64>() / count,
        count,
        reach: f64::from(samples[0].ranks) / world_size as f64,
        transfer: Estimate::of(&times(|it| it.transfer_ms)),
        // A rare long wait is no outlier of the op's, but somebody's pause.
        waiting: Steps::of(&waiting).map(|it| it.estimate()),
        exposed: 0.0,
    }
}
