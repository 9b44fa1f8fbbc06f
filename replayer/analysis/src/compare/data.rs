//! `compare --data`: the first place at which two runs of a deterministic job have different values.

use std::collections::BTreeSet;

use commtrace_model::{History, Job, OpValues, Options, Plan, Selection, StepRange, UpdateValues};
use commtrace_schemas::{Fingerprint, OpKey, Rank, Site};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::findings::words;
use crate::origin::{self, Place, What};

#[derive(Debug, Serialize)]
pub struct DataComparison {
    pub first_difference: Option<Difference>,
    /// A parameter that differed in an earlier step than that op.
    pub earlier_parameter: Option<Difference>,
    /// Over all ranks, the ops that both runs have values of.
    pub compared_ops: usize,
    pub different_ops: usize,
    /// Those that only the base has values of, and only the new run.
    pub unpaired_ops: [usize; 2],
    /// Those that carry pickled objects, which hold addresses and padding, and so are not compared.
    pub object_ops: usize,
    /// The lines of the ops that differ, in the order in which they first do on a rank.
    pub different_sites: Vec<String>,
}

/// As the new run has it.
#[derive(Debug, Serialize)]
pub struct Difference {
    pub step: usize,
    pub ranks: Vec<Rank>,
    pub key: Option<OpKey>,
    #[serde(flatten, serialize_with = "Site::fields")]
    pub site: Option<Site>,
    #[serde(rename = "where")]
    pub side: Side,
    /// The op in words, or the parameter's name.
    pub what: String,
    pub hosts: Vec<String>,
    /// On the first of the ranks.
    pub base: Fingerprint,
    pub new: Fingerprint,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    Input,
    Output,
    Parameter,
}

#[derive(Default)]
struct OfRank<'a> {
    /// The first op that differs and the first parameter, each with its values in the two runs.
    firsts: [Option<(What, [&'a Fingerprint; 2])>; 2],
    /// The places of the new run's ops whose inputs differ.
    different_inputs: Vec<usize>,
    /// The first step in which each line differs.
    sites: Vec<(usize, String)>,
    compared: usize,
    different: usize,
    unpaired: [usize; 2],
    objects: usize,
}

/// The jobs have equally many ranks.
pub fn compare_data(base: &Job, new: &Job, steps: StepRange) -> DataComparison {
    let ranks = Vec::from_par_iter(new.ranks.par_iter().map(|it| of_rank(new, base.rank(it.rank), it, steps)));
    let first = |rank: Rank, sort: usize| ranks[rank.index()].firsts[sort].map(|(what, _)| Place { rank, what });
    let plan = std::cell::LazyCell::new(|| Plan::of_matched_ops_in(new, &Options::default(), Selection::default()));
    let [op, parameter] = [0, 1].map(|sort| {
        let firsts = Vec::from_iter(new.ranks.iter().filter_map(|history| first(history.rank, sort)));
        firsts.first()?;
        let sources = origin::sources(new, &plan, firsts, |participant| {
            ranks[participant.rank.index()].different_inputs.binary_search(&new.values_at(participant)?).ok()?;
            first(participant.rank, 0)
        });
        let places = origin::split_first(new, &plan, sources).0;
        Some(difference(new, &places, ranks[places.first()?.rank.index()].firsts[sort]?.1))
    });
    let (first_difference, earlier_parameter) = match op {
        Some(op) => {
            let earlier = parameter.filter(|it| it.step < op.step);
            (Some(op), earlier)
        }
        None => (parameter, None),
    };
    let (mut sites, mut seen) = (Vec::from_iter(ranks.iter().flat_map(|it| &it.sites)), BTreeSet::new());
    sites.sort_by_key(|(step, _)| step);
    let sum = |of: fn(&OfRank<'_>) -> usize| ranks.iter().map(of).sum();
    DataComparison {
        first_difference,
        earlier_parameter,
        compared_ops: sum(|it| it.compared),
        different_ops: sum(|it| it.different),
        unpaired_ops: [sum(|it| it.unpaired[0]), sum(|it| it.unpaired[1])],
        object_ops: sum(|it| it.objects),
        different_sites: sites.into_iter().map(|(_, site)| site).filter(|&site| seen.insert(site)).cloned().collect(),
    }
}

fn difference(job: &Job, places: &[Place], [base, new]: [&Fingerprint; 2]) -> Difference {
    let (place, ranks) = (places[0], Vec::from_iter(places.iter().map(|place| place.rank)));
    let side = match place.what {
        What::Input(_) => Side::Input,
        What::Output(_) => Side::Output,
        What::Parameter { .. } => Side::Parameter,
    };
    let op = || Some(words::op(&job.rank(place.rank).op(place.participant(job)?.op)));
    let hosts = BTreeSet::from_iter(ranks.iter().filter_map(|&rank| job.rank(rank).process.host.clone()));
    Difference {
        step: place.step(job),
        ranks,
        key: place.key(job),
        site: place.site(job).cloned(),
        side,
        what: op().or(place.parameter(job)).unwrap_or_default(),
        hosts: hosts.into_iter().collect(),
        base: base.clone(),
        new: new.clone(),
    }
}

fn carries_objects(history: &History, values: &OpValues) -> bool {
    let frames = history.frames(history.shape(history.op_of(values)).stack).iter();
    frames
        .take_while(|it| it.internal)
        .any(|it| it.function.ends_with("_object") || it.function.ends_with("_object_list"))
}

/// The places of a rank's values in some steps, each after what names its op in any run: its key, its place in its
/// batch, and its graph's launch.
fn named(history: &History, steps: StepRange) -> impl Iterator<Item = ((Option<OpKey>, u32, u64), usize)> {
    let launches = history.calls.segments().filter(|it| it.graph_run().is_some()).map(|it| it.range().start);
    let launches = Vec::from_iter(launches);
    let chosen = history.values.ops.iter().enumerate().filter(move |(_, it)| steps.contains(history.step_of(it.call)));
    chosen.map(move |(at, values)| {
        let call = history.call(values.call);
        let launch =
            || history.before.launches.saturating_add(launches.partition_point(|&it| it <= call.id.index()) as u64);
        ((call.key(), values.member, if call.is_in_graph() { launch() } else { 0 }), at)
    })
}

fn of_rank<'a>(job: &Job, base: &'a History, new: &'a History, steps: StepRange) -> OfRank<'a> {
    let (mut left, mut result, mut stacks) =
        (FxHashMap::from_iter(named(base, steps)), OfRank::default(), BTreeSet::new());
    for (name, at) in named(new, steps) {
        let (ours, theirs) = (&new.values.ops[at], left.remove(&name).map(|at| &base.values.ops[at]));
        let Some(theirs) = theirs else {
            result.unpaired[1] += 1;
            continue;
        };
        if carries_objects(new, ours) {
            result.objects += 1;
            continue;
        }
        // Zeros at the end of a buffer leave its hash as it is.
        let [counts, other_counts] =
            [(new, ours), (base, theirs)].map(|(history, it)| history.ops.counts(history.op_of(it)));
        let differ = |side: usize, a: &'a Option<Fingerprint>, b: &'a Option<Fingerprint>| {
            let (a, b) = (a.as_ref()?, b.as_ref()?);
            (a.hash != b.hash || counts[side] != other_counts[side]).then_some([a, b])
        };
        let input = differ(0, &theirs.input, &ours.input);
        let output = differ(1, &theirs.output, &ours.output);
        result.compared += 1;
        result.different_inputs.extend(input.map(|_| at));
        let Some(found) = input.map(|it| (What::Input(at), it)).or(output.map(|it| (What::Output(at), it))) else {
            continue;
        };
        result.different += 1;
        result.firsts[0].get_or_insert(found);
        let stack = new.shape(new.op_of(ours)).stack;
        let site = stacks.insert(stack).then(|| job.site(new.rank, stack)).flatten();
        result.sites.extend(site.map(|site| (new.step_of(ours.call), site.line.clone())));
    }
    result.unpaired[0] = left.len();
    result.firsts[1] = first_parameter(base, new, steps);
    result
}

fn first_parameter<'a>(base: &'a History, new: &'a History, steps: StepRange) -> Option<(What, [&'a Fingerprint; 2])> {
    let name = |it: &UpdateValues| (it.update.optimizer, it.update.number);
    let sampled = base.values.updates.iter().filter(|it| !it.parameters.is_empty());
    let theirs = FxHashMap::from_iter(sampled.map(|it| (name(it), &it.parameters)));
    let mut updates = new.values.updates.iter().enumerate().filter(|(_, it)| steps.contains(new.step_of_update(it)));
    updates.find_map(|(update, ours)| {
        let theirs = theirs.get(&name(ours))?;
        ours.parameters.iter().enumerate().find_map(|(tensor, ours)| {
            let theirs = &theirs[theirs.binary_search_by_key(&ours.index, |it| it.index).ok()?];
            (theirs.values.hash != ours.values.hash)
                .then_some((What::Parameter { update, tensor }, [&theirs.values, &ours.values]))
        })
    })
}
