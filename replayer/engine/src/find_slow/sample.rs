//! What a job sends between and within its hosts, and the few ops that stand for it in a trial.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use commtrace_analysis::replay::find_slow::{Pair, SampleOp, Scope, pair};
use commtrace_model::{Job, Options, Participant, Plan, Sequence, StepRange, Transfer};
use commtrace_schemas::{Dtype, OpKind, PgId, Rank, ReduceOp};
use indexmap::{IndexMap, IndexSet};

use crate::Error;
use crate::replay::Log;

/// The sample has the classes of ops that move the most, up to this share of the job's bytes and this many.
const COVERED: f64 = 0.9;
const CLASSES: usize = 4;
/// Less than this between two hosts would fit in the network's buffers, and say nothing of its speed.
const LEAST_BYTES: u64 = 4 << 20;
/// Small ops are repeated to reach that, up to about so many, and then enlarged. With more, a shared GPU's time slices
/// would hide a slow link.
const MOST_OPS: usize = 8;

pub(super) struct Traffic<'a> {
    pub job: &'a Job,
    plan: Plan,
    /// By rank, if the job is known to have had several.
    hosts: Option<Vec<&'a str>>,
}

/// Ops of one kind, type and scope, whose sizes are within a factor of two.
#[derive(Clone)]
pub(super) struct Class {
    pub scope: Scope,
    /// The job's group, whose options apply.
    pub group: PgId,
    /// A message is a `send`.
    pub kind: OpKind,
    pub dtype: Dtype,
    pub reduction: Option<ReduceOp>,
    pub in_place: bool,
    /// Of the larger of input and output.
    pub elements: u64,
    /// How often one pass runs it.
    pub count: usize,
}

pub(super) struct Sample {
    pub ranks_per_host: usize,
    pub classes: Vec<Class>,
}

impl<'a> Traffic<'a> {
    pub fn of(job: &'a Job, steps: StepRange) -> Self {
        let hosts: Option<Vec<_>> = job.ranks.iter().map(|history| history.process.host.as_deref()).collect();
        let hosts = hosts.filter(|hosts| hosts.iter().any(|&host| host != hosts[0]));
        Self { job, plan: Plan::of_matched_ops(job, &Options { steps, ..Options::default() }), hosts }
    }

    pub fn ranks_per_host(&self) -> Option<usize> {
        let hosts = self.hosts.as_ref()?;
        Some(hosts.len().div_ceil(BTreeSet::from_iter(hosts).len()))
    }

    /// The links of its messages, and between neighbours in its groups. A rank is on the host of its own host's name, or
    /// else where a replay would put it.
    pub fn links(&self, names: &[String]) -> Vec<Pair> {
        let numbers: HashMap<_, _> = names.iter().map(String::as_str).zip(0..).collect();
        let host = |rank: &Rank| {
            let named = self.hosts.as_ref().and_then(|hosts| numbers.get(hosts[rank.index()]).copied());
            named.unwrap_or(rank.index() * names.len() / self.job.ranks.len())
        };
        let mut links = IndexSet::new();
        for sequence in &self.plan.matched_ops.sequences {
            let ring: IndexSet<_> = self.plan.ranks_in(sequence).iter().map(host).collect();
            let neighbours = ring.iter().zip(ring.iter().cycle().skip(1));
            links.extend(neighbours.filter(|(a, b)| a != b).map(|(&a, &b)| pair(a, b)));
        }
        links.into_iter().collect()
    }

    fn scope(&self, sequence: &Sequence) -> Scope {
        let ranks = self.plan.ranks_in(sequence);
        let hosts =
            self.hosts.as_ref().map(|hosts| BTreeSet::from_iter(ranks.iter().map(|it| hosts[it.index()])).len());
        match hosts {
            _ if ranks.len() == 1 => Scope::Host,
            Some(1) => Scope::Host,
            _ if sequence.message.is_some() || hosts == Some(ranks.len()) => Scope::Rail,
            _ => Scope::All,
        }
    }

    /// Each with the bytes that its ops move, the most first. A class is like its largest op.
    fn classes(&self, refuses: fn(&Transfer) -> Option<String>) -> Vec<(Class, f64)> {
        let (job, mut found) = (self.job, IndexMap::<_, ((u64, Participant), f64)>::new());
        for sequence in &self.plan.matched_ops.sequences {
            let scope = self.scope(sequence);
            for matched in self.plan.matched_ops.of(sequence).filter(|matched| matched.is_chosen) {
                let sizes = matched.participants().map(|it| (job.rank(it.rank).ops.size(it.op), it));
                let Some((bytes, largest)) = sizes.max_by_key(|&(bytes, _)| bytes) else { continue };
                let op = job.rank(largest.rank).shape(largest.op);
                let key = (scope, op.kind.matched().name(), op.dtype.name(), bytes.checked_ilog2());
                let (model, total) = found.entry(key).or_insert(((bytes, largest), 0.0));
                *model = std::cmp::max_by_key(*model, (bytes, largest), |&(bytes, _)| bytes);
                // An op on a group of one rank moves nothing, and is the last resort.
                *total += bytes.max(1) as f64 * matched.repeats as f64 * (matched.size() - 1) as f64;
            }
        }
        let class = |(scope, model, total): (Scope, Participant, f64)| {
            let transfer = model.transfer(job).ok().filter(|transfer| refuses(transfer).is_none())?;
            let Transfer { dtype, reduction, in_place, .. } = transfer;
            // A barrier is an all-reduce that cannot be enlarged.
            let kind = if transfer.kind == OpKind::Barrier { OpKind::AllReduce } else { transfer.kind.matched() };
            let (group, elements) =
                (job.rank(model.rank).shape(model.op).key.pg_id, transfer.in_count.max(transfer.out_count).max(1));
            Some((Class { scope, group, kind, dtype, reduction, in_place, elements, count: 1 }, total))
        };
        let found = found.into_iter().map(|((scope, ..), ((_, model), total))| (scope, model, total));
        let mut classes: Vec<_> = found.filter_map(class).collect();
        classes.sort_by_key(|&(_, total)| Reverse(total as u128));
        classes
    }
}

impl Class {
    fn bytes(&self) -> u64 {
        self.elements * self.dtype.size().unwrap_or(1)
    }
}

impl Sample {
    pub fn new(
        traffic: &Traffic<'_>,
        ranks_per_host: usize,
        refuses: fn(&Transfer) -> Option<String>,
        scale_sizes: Option<f64>,
        log: &dyn Log,
    ) -> Result<Self, Error> {
        let (mut within, mut across): (Vec<_>, Vec<_>) =
            traffic.classes(refuses).into_iter().partition(|(class, _)| class.scope == Scope::Host);
        if across.is_empty() {
            across = std::mem::take(&mut within);
            across.iter_mut().for_each(|(class, _)| class.scope = Scope::All);
        }
        let mut classes = heaviest(across);
        if classes.is_empty() {
            return Err(Error::Refused("the trace holds no ops that can be replayed, or --steps has none".to_owned()));
        }
        for class in &mut classes {
            let is_message = class.kind == OpKind::Send;
            // Data that flows one way takes a turn in each direction.
            class.count = if is_message || class.kind.has_root() { 2 } else { 1 };
            class.scope = if ranks_per_host == 1 {
                Scope::All
            } else if is_message {
                Scope::Rail
            } else {
                class.scope
            };
        }
        let bytes: u64 = classes.iter().map(Class::bytes).sum();
        let repeats =
            (LEAST_BYTES.div_ceil(bytes) as usize).min(MOST_OPS / classes.iter().map(|it| it.count).sum::<usize>());
        classes.iter_mut().for_each(|class| class.count *= repeats);
        let enlarged = (LEAST_BYTES / (bytes * repeats as u64)).max(1);
        if enlarged > 1 && scale_sizes.is_none() {
            log.note(&format!(
                "the job's ops are too small to load a link, so they run at {enlarged} times their size; \
                 --scale-sizes 1 keeps it"
            ));
            classes.iter_mut().for_each(|class| class.elements *= enlarged);
        }
        // The job's heaviest collective within a host shows a slow GPU or NVLink.
        let is_collective = |(class, total): &(Class, f64)| class.kind != OpKind::Send && *total > 0.0;
        classes.extend(within.into_iter().find(is_collective).filter(|_| ranks_per_host > 1).map(|(class, _)| class));
        for class in &mut classes {
            let scaled = (class.elements as f64 * scale_sizes.unwrap_or(1.0)).ceil() as u64;
            class.elements = scaled.min(1 << 40).next_multiple_of(2 * ranks_per_host as u64);
        }
        Ok(Self { ranks_per_host, classes })
    }

    /// The scopes in use, each with the group of its heaviest class.
    pub fn scopes(&self) -> BTreeMap<Scope, PgId> {
        self.classes.iter().rev().map(|class| (class.scope, class.group)).collect()
    }

    /// How many ops a rank has in one pass.
    pub fn ops(&self) -> usize {
        self.classes.iter().map(|class| class.count).sum()
    }

    pub fn describe(&self) -> Vec<SampleOp> {
        let describe = |class @ &Class { kind, dtype, count, scope, .. }: &Class| SampleOp {
            kind,
            dtype,
            bytes: class.bytes(),
            count,
            scope,
        };
        self.classes.iter().map(describe).collect()
    }
}

fn heaviest(classes: Vec<(Class, f64)>) -> Vec<Class> {
    let mut left = classes.iter().map(|(_, total)| total).sum::<f64>() * COVERED;
    let is_needed = |(_, total): &(Class, f64)| {
        left -= total;
        left + total >= 0.0
    };
    classes.into_iter().take(CLASSES).take_while(is_needed).map(|(class, _)| class).collect()
}
