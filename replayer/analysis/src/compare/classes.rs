//! A run's ops, put together where they have the same call site, kind, group and size.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_plan::custom::own_name;
use commtrace_plan::{Job, Meeting, StepRange};
use commtrace_schemas::{Frame, Op, OpKind, PgId};

use super::series::Estimate;
use crate::time::{Costs, Split, Times};

/// With more sizes than this, a call site's size is taken to vary with the data, and its ops are one class.
const MAX_SIZES: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ClassKey {
    /// A message is a `send`.
    pub kind: OpKind,
    /// Of a custom op.
    pub name: Option<String>,
    pub pg_id: PgId,
    pub site: Option<String>,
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

#[derive(Clone, Copy, Default)]
struct Sample {
    bytes: u64,
    count: usize,
    ranks: usize,
    transfer_ms: Option<f64>,
    waiting_ms: Option<f64>,
    first_use: bool,
}

fn bytes(op: &Op) -> u64 {
    op.in_bytes().max(op.out_bytes())
}

pub(super) fn of(job: &Job, times: &Times<'_>, costs: &Costs, window: StepRange) -> Vec<OpClass> {
    let sample = |meeting: &Meeting| {
        let seats = || meeting.seats.iter().flatten().map(|seat| (job.rank(seat.rank), seat));
        let (history, seat) = seats().next()?;
        let (op, splits) = (history.form(seat.op), times.splits(meeting).unwrap_or_default());
        // The members of a batch share its time.
        let members = history.call(seat.call).issue().map_or(1, |issue| issue.ops.len()) as f64;
        let mean_ms = |part: fn(&Split) -> Option<u64>| {
            let (sum, count) = splits.iter().filter_map(part).fold((0.0, 0.0), |(s, n), ns| (s + ns as f64, n + 1.0));
            (count > 0.0).then(|| sum / count / members / 1e6)
        };
        let sample = Sample {
            bytes: seats().map(|(history, seat)| bytes(history.form(seat.op))).max()?,
            count: 1,
            ranks: meeting.seats.len(),
            transfer_ms: mean_ms(|split| split.transfer_ns),
            waiting_ms: mean_ms(|split| Some(split.waiting_ns)),
            first_use: meeting.is_first,
        };
        let kind = if op.kind.is_p2p() { OpKind::Send } else { op.kind };
        Some(((kind, own_name(op), op.key.pg_id, history.site(history.call(seat.call).stack).map(Frame::site)), sample))
    };
    let mut by_site = BTreeMap::<_, Vec<Sample>>::new();
    times.map_chosen(sample).for_each(|(site, sample)| by_site.entry(site).or_default().push(sample));
    for history in &job.ranks {
        let left_out = history.left_out.ops(history.window(window).0).into_iter().map(|(id, n)| (history.form(id), n));
        for (op, count) in left_out.filter(|(op, _)| job.position(op.key.pg_id, history.rank) == Some(0)) {
            let ranks = job.groups[&op.key.pg_id].ranks.len();
            let sample = Sample { bytes: bytes(op), count, ranks, ..Sample::default() };
            by_site.entry((op.kind, own_name(op), op.key.pg_id, None)).or_default().push(sample);
        }
    }
    let exposed = costs.sites.iter().filter(|cost| cost.exposed_ms > 0.0);
    let exposed = BTreeMap::from_iter(exposed.map(|it| {
        ((it.kind, it.name.as_deref(), &it.site), (it.exposed_ms / (it.transfer_ms + it.waiting_ms)).min(1.0))
    }));
    let mut classes = Vec::new();
    for ((kind, name, pg_id, site), mut samples) in by_site {
        let is_fixed = samples.iter().map(|it| it.bytes).collect::<BTreeSet<_>>().len() <= MAX_SIZES;
        let size = |sample: &Sample| is_fixed.then_some(sample.bytes);
        samples.sort_by_key(size);
        for alike in samples.chunk_by(|a, b| size(a) == size(b)) {
            let key =
                ClassKey { kind, name: name.map(str::to_owned), pg_id, site: site.clone(), bytes: size(&alike[0]) };
            classes.push(class(key, alike, job.ranks.len(), exposed.get(&(kind, name, &site)).copied().unwrap_or(0.0)));
        }
    }
    classes
}

fn class(key: ClassKey, samples: &[Sample], world_size: usize, exposed: f64) -> OpClass {
    let count = samples.iter().map(|it| it.count as f64).sum();
    // A first use includes setting up connections.
    let estimate = |part: fn(&Sample) -> Option<f64>| {
        Estimate::of(&Vec::from_iter(samples.iter().filter(|it| !it.first_use).filter_map(part)))
    };
    OpClass {
        key,
        mean_bytes: samples.iter().map(|it| it.bytes as f64 * it.count as f64).sum::<f64>() / count,
        count,
        reach: samples[0].ranks as f64 / world_size as f64,
        transfer: estimate(|it| it.transfer_ms),
        waiting: estimate(|it| it.waiting_ms),
        exposed,
    }
}
