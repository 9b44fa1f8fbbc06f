//! The trace of one launch, and what its run says of each trial.
//!
//! Each trial has groups of its own, which its ranks create as they come to it. So a host goes on to its next trial as
//! soon as that partner is free, and waits for it on the CPU. A rank's ops run one after another, and every trial has as
//! many, so the times at which a rank's ops completed say both how far it got and how long each pass took.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_analysis::replay::find_slow::{Absence, Pair, Reading, Round, Scope};
use commtrace_model::Job;
use commtrace_schemas::{
    End, EndState, Entry, Group, HostSync, Init, Op, OpKey, OpKind, PgId, Process, Rank, Record, Return, Run, Trace,
};

use super::sample::{Class, Sample};
use crate::workers::Attempt;

/// A rank's groups in one trial, by their places among all.
type TrialGroups = BTreeMap<Scope, usize>;

pub(super) struct Probe<'a> {
    sample: &'a Sample,
    /// The first warms up.
    passes: usize,
    rounds: &'a [Round],
    /// Those that get ranks, in order.
    pub hosts: Vec<usize>,
}

impl<'a> Probe<'a> {
    /// `also` gets ranks even if it has no trial.
    pub fn new(sample: &'a Sample, repeat: u32, rounds: &'a [Round], also: Option<usize>) -> Self {
        let hosts = BTreeSet::from_iter(rounds.iter().flatten().flatten().copied().chain(also));
        Self { sample, passes: 1 + repeat as usize, rounds, hosts: hosts.into_iter().collect() }
    }

    /// It has the settings of `job`'s first rank, and the options of its groups.
    pub fn trace(&self, job: &Job) -> Trace {
        let world_size = (self.hosts.len() * self.sample.ranks_per_host) as u32;
        let process = Process { host: None, ..job.ranks[0].process.clone() };
        let (mut groups, scopes) = (Vec::new(), self.sample.scopes());
        let mut trials = vec![Vec::new(); world_size as usize];
        for &pair in self.rounds.iter().flatten() {
            let mut own = BTreeMap::<Rank, TrialGroups>::new();
            for (&scope, model) in &scopes {
                let options = job.groups.get(model).map(|group| group.options.clone()).unwrap_or_default();
                for ranks in self.members(pair, scope) {
                    let (pg_id, options, init) = (PgId(groups.len() as u32), options.clone(), Init::Lazy);
                    ranks.iter().for_each(|&rank| _ = own.entry(rank).or_default().insert(scope, groups.len()));
                    groups.push(Group { pg_id, ranks, options, init, pairs: Some(false), ..Group::default() });
                }
            }
            own.into_iter().for_each(|(rank, own)| trials[rank.index()].push(own));
        }
        let (classes, passes) = (self.sample.classes.clone(), self.passes);
        Trace::from_fn(Run { world_size, ..Run::default() }, groups.clone(), move |rank| {
            let calls = trials[rank.index()].iter().flat_map(|own| calls(&classes, passes, &groups, own, rank));
            let records = calls.flat_map(|call| [call, Return::default().into()]);
            let end = End::new(EndState::Finished).into();
            [Record::from(process.clone())].into_iter().chain(records).chain([end]).map(Entry::untimed).collect()
        })
    }

    /// By round. A trial has none unless both its hosts got to it.
    pub fn readings(&self, attempt: &Attempt, absences: &[Absence]) -> Vec<Vec<(Pair, Reading)>> {
        let (pass, mut turns) = (self.sample.ops(), BTreeMap::<usize, usize>::new());
        let (trial, absent) = (pass * self.passes, BTreeSet::from_iter(absences.iter().map(|absence| absence.host)));
        let mut read = |&pair: &Pair| {
            let before = pair.map(|host| trial * *turns.entry(host).and_modify(|turn| *turn += 1).or_default());
            let ranks = || pair.into_iter().zip(before).flat_map(|(host, at)| self.ranks(host).map(move |it| (it, at)));
            let since: Vec<_> =
                ranks().map(|(rank, at)| attempt.done_ns[rank.index()].get(at..)).collect::<Option<_>>()?;
            if !attempt.has_begun || pair.iter().any(|host| absent.contains(host)) {
                return None;
            } else if since.iter().any(|done_ns| done_ns.len() < trial) {
                let failure = ranks().find_map(|(rank, _)| attempt.failures.get(&rank).cloned());
                return Some((pair, failure.map(Reading::Failed).or(attempt.has_hung.then_some(Reading::Hung))?));
            }
            // Each rank goes by its own clock.
            let on_rank = |done_ns: &[u64], nth: usize| done_ns[(nth + 1) * pass - 1] - done_ns[nth * pass - 1];
            let slowest = |nth| since.iter().map(|done_ns| on_rank(done_ns, nth)).max().unwrap_or(0).max(1);
            let mut times = Vec::from_iter((1..self.passes).map(slowest));
            let (_, median_ns, _) = times.select_nth_unstable((self.passes - 2) / 2);
            Some((pair, Reading::Timed(*median_ns as f64 / 1e9)))
        };
        self.rounds.iter().map(|round| round.iter().filter_map(&mut read).collect()).collect()
    }

    fn ranks(&self, host: usize) -> impl Iterator<Item = Rank> + use<> {
        let (place, count) = (self.hosts.partition_point(|&other| other < host), self.sample.ranks_per_host);
        (place * count..(place + 1) * count).map(|rank| Rank(rank as u32))
    }

    /// The ranks of each of a trial's groups of one scope.
    fn members(&self, pair: Pair, scope: Scope) -> Vec<Vec<Rank>> {
        let [low, high] = pair.map(|host| self.ranks(host));
        match scope {
            Scope::All => vec![low.chain(high).collect()],
            Scope::Rail => low.zip(high).map(|(low, high)| vec![low, high]).collect(),
            Scope::Host => vec![low.collect(), high.collect()],
        }
    }
}

/// A rank's calls in one trial. The last waits for the others, so that the next trial's start-up is not timed.
fn calls(classes: &[Class], passes: usize, groups: &[Group], own: &TrialGroups, rank: Rank) -> Vec<Record> {
    let mut issued = BTreeMap::new();
    let pass = classes.iter().flat_map(|class| (0..class.count).map(move |turn| (class, turn)));
    let ops = std::iter::repeat_n(pass, passes).flatten().map(|(class, turn)| {
        let (&Group { pg_id, ref ranks, .. }, is_p2p) = (&groups[own[&class.scope]], class.kind.is_p2p());
        let seq = *issued.entry((pg_id, is_p2p)).and_modify(|seq| *seq += 1).or_insert(1);
        Op { key: OpKey { seq, is_p2p, pg_id }, ..op(class, turn, ranks, rank) }.into()
    });
    ops.chain([HostSync::default().into()]).collect()
}

/// A rank's part in an op of a class. The root, or the sender, is on either host in turn.
fn op(class: &Class, turn: usize, ranks: &[Rank], rank: Rank) -> Op {
    let (whole, share) = (class.elements, class.elements / ranks.len() as u64);
    let [root, other] = [turn, turn + 1].map(|turn| ranks[turn % 2 * (ranks.len() / 2)]);
    let at_root = if rank == root { whole } else { 0 };
    let (kind, in_count, out_count, peer) = match class.kind {
        OpKind::Send if rank == root => (OpKind::Send, whole, 0, Some(other)),
        OpKind::Send => (OpKind::Recv, 0, whole, Some(root)),
        OpKind::AllGather => (class.kind, share, whole, None),
        OpKind::ReduceScatter => (class.kind, whole, share, None),
        OpKind::Gather => (class.kind, share, at_root, None),
        OpKind::Scatter => (class.kind, at_root, share, None),
        _ => (class.kind, whole, whole, None),
    };
    Op {
        kind,
        dtype: class.dtype,
        in_count: Some(in_count),
        out_count: Some(out_count),
        in_place: class.in_place,
        reduce_op: class.reduction,
        root: kind.has_root().then_some(root),
        peer,
        ..Op::default()
    }
}
