//! Finds the data-parallel axis of a job's mesh.
//!
//! Ranks are numbered as the cells of an array, so an axis is a stride and a length. The ranks at one place on it are a
//! *replica*. An axis can change its length if every group either lies within one replica or runs across all of them,
//! and if no message but a ring's leaves its replica. Among such axes, the roles of the groups that run across decide.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use commtrace_schemas::{PgId, Rank};

use super::role::Role;
use super::survey::{Survey, Usage};
use super::{name_of, ranks};

/// The user's word on which groups are data-parallel.
#[derive(Clone, Debug, PartialEq)]
pub enum DataParallel {
    /// No group is: the whole trace is one replica.
    None,
    /// The group with this id or description, and those like it.
    Group(String),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Axis {
    pub stride: u32,
    pub length: u32,
}

impl Axis {
    pub fn replica(self, rank: Rank) -> u32 {
        rank.0 / self.stride % self.length
    }

    /// The rank that has the place of `rank` in `replica`, once the axis has `length`.
    pub fn moved(self, rank: Rank, replica: u32, length: u32) -> Rank {
        Rank((rank.0 / (self.stride * self.length) * length + replica) * self.stride + rank.0 % self.stride)
    }

    pub fn holds(self, members: &[Rank]) -> bool {
        members.iter().all(|&rank| self.replica(rank) == self.replica(members[0]))
    }

    pub fn is_crossed_by(self, usage: &Usage) -> bool {
        let next = |rank| self.moved(rank, (self.replica(rank) + 1) % self.length, self.length);
        usage.group.ranks.iter().all(|&rank| usage.has(next(rank)))
    }

    pub fn holds_messages_of(self, usage: &Usage) -> bool {
        usage.links.iter().all(|link| self.holds(link))
    }

    fn contains(self, other: Self) -> bool {
        other.stride.is_multiple_of(self.stride)
            && (self.stride * self.length).is_multiple_of(other.stride * other.length)
    }
}

pub(super) struct Choice {
    pub axis: Axis,
    /// The groups that grow or shrink with it.
    pub across: BTreeSet<PgId>,
    /// What keeps its shape, to follow "since".
    pub fixed: String,
    /// Whether a second axis is data-parallel too, as in HSDP.
    pub has_second: bool,
    pub assumptions: Vec<String>,
}

/// A group that has ops, or a description to go by.
type Witness<'a> = (&'a Usage, Role);

#[derive(Clone, Copy)]
struct Candidate<'a> {
    axis: Axis,
    /// The group across it that says most about it, if any but the whole world is across it.
    leader: Option<Witness<'a>>,
}

impl Candidate<'_> {
    fn score(&self) -> i8 {
        self.leader.map_or(0, |(_, role)| role.score)
    }

    /// Of two data-parallel axes, jobs grow the one that replicates. Where nothing tells, it is the outer one.
    fn merit(&self) -> impl Ord + use<> {
        let shards = self.score() > 0 && self.leader.is_some_and(|(usage, _)| usage.signs.shards());
        (self.score().min(2), Reverse(shards), self.axis.stride)
    }
}

pub(super) fn choose(survey: &Survey, told: Option<&DataParallel>) -> Result<Choice, String> {
    let world = survey.world_size();
    let roles = survey.groups.values().map(|usage| (usage, Role::of(usage, survey)));
    let witnesses: Vec<Witness<'_>> = roles.filter(|(usage, role)| usage.is_used() || role.score != 0).collect();
    let is_world = |usage: &Usage| usage.size() == world as usize;
    let named = match told {
        Some(DataParallel::Group(text)) => Some(find_group(survey, text)?),
        _ => None,
    };
    let mut candidates = candidates(world, &witnesses);
    let one_model = witnesses.iter().any(|&(usage, role)| is_world(usage) && role.score <= -2)
        && !witnesses.iter().any(|&(usage, role)| is_world(usage) && role.score >= 2);
    candidates.retain(|it| match (told, named) {
        (None, _) => it.score() > 0 || (it.score() == 0 && !one_model),
        (_, named) => named.is_some_and(|usage| it.axis.is_crossed_by(usage)),
    });
    candidates.sort_by_key(|it| Reverse(it.merit()));

    let misfit = match (told, named) {
        (None, _) => witnesses.iter().find(|(_, role)| role.score >= 2).map(|&(usage, _)| usage),
        (_, named) => named,
    };
    if let Some(usage) = misfit.filter(|usage| candidates.is_empty() && usage.size() > 1 && !is_world(usage)) {
        return Err(format!(
            "{} would have to grow or shrink, and other groups or messages hold only part of it, so the ranks are no \
             regular mesh; pass --ranks {world}, or a multiple of it with --data-parallel none for copies of the whole job",
            name_of(&usage.group)
        ));
    }
    let axis = candidates.first().map_or(Axis { stride: world, length: 1 }, |best| best.axis);
    let crosses = |usage: &Usage| match (axis.length, named) {
        (2.., _) => axis.is_crossed_by(usage),
        (_, Some(named)) if usage.size() == named.size() && usage.group.description == named.group.description => true,
        _ if is_world(usage) && !usage.is_used() => Role::of(usage, survey).score >= 0,
        _ if told == Some(&DataParallel::None) => false,
        _ if is_world(usage) => Role::of(usage, survey).score > -2,
        _ => usage.size() == 1 && Role::of(usage, survey).score >= 2,
    };
    let across: BTreeSet<_> = survey.groups.values().filter(|it| crosses(it)).map(|it| it.group.pg_id).collect();

    let (growing, kept): (Vec<Witness<'_>>, Vec<_>) =
        witnesses.iter().partition(|(usage, _)| across.contains(&usage.group.pg_id));
    let largest = kept.iter().rev().max_by_key(|(usage, _)| usage.size()).filter(|(usage, _)| usage.size() > 1);
    let fixed = largest.map_or("the ranks that send each other messages".to_owned(), |(usage, _)| {
        format!("{} and the groups like it", name_of(&usage.group))
    });
    let leader = candidates.first().and_then(|best| best.leader);
    let leader = leader.or_else(|| growing.iter().rev().copied().max_by_key(|(_, role)| role.score));
    let mut assumptions = vec![match leader.filter(|(usage, _)| usage.is_used() || axis.length > 1) {
        Some((usage, role)) => {
            let why = match role.score {
                _ if told.is_some() => "--data-parallel says so",
                1.. => role.reason,
                _ if is_world(usage) => "it holds the whole world",
                _ => "no other axis of the mesh is more likely to be",
            };
            let doubt = told.is_none() && role.score < 2 && candidates.len() < 2;
            let hint = if doubt { "; if its ranks hold one model, pass --data-parallel none" } else { "" };
            format!("{} is data-parallel, since {why}{hint}", name_of(&usage.group))
        }
        None => "no group is data-parallel, so copies of the job run side by side, with no traffic between them; \
                 --data-parallel GROUP names one that is"
            .to_owned(),
    }];
    if axis.length < world {
        assumptions
            .push(format!("{fixed} keep their shape, so a replica has {}", ranks((world / axis.length) as usize)));
    }
    let second = candidates.get(1).filter(|_| told.is_none());
    if let Some((usage, _)) = second.and_then(|second| second.leader) {
        let (name, id) = (name_of(&usage.group), usage.group.pg_id);
        assumptions.push(format!("{name} could grow or shrink instead; for that, pass --data-parallel {id}"));
    }
    let has_second = second.is_some_and(|second| second.score() > 0);
    Ok(Choice { axis, across, fixed, has_second, assumptions })
}

/// The longest axes along which the mesh can grow.
fn candidates<'a>(world: u32, witnesses: &[Witness<'a>]) -> Vec<Candidate<'a>> {
    let divisors = |number: u32| (1..=number).filter(move |&it| number.is_multiple_of(it));
    let axes =
        divisors(world).flat_map(|stride| divisors(world / stride).skip(1).map(move |length| Axis { stride, length }));
    let fits = |axis: Axis, usage: &Usage| {
        axis.holds(&usage.group.ranks)
            || (axis.is_crossed_by(usage) && (usage.is_ring || axis.holds_messages_of(usage)))
    };
    let axes: Vec<_> = axes.filter(|&axis| witnesses.iter().all(|(usage, _)| fits(axis, usage))).collect();
    let longest = axes.iter().filter(|&&axis| !axes.iter().any(|&other| other != axis && other.contains(axis)));
    let candidate = |&axis: &Axis| {
        let across = witnesses.iter().filter(|(usage, _)| usage.size() < world as usize && axis.is_crossed_by(usage));
        // A group that holds one model cannot grow, whatever else lies along the axis.
        let weight =
            |(usage, role): &Witness<'_>| (role.score <= -2, role.score.abs(), role.score, Reverse(usage.size()));
        Candidate { axis, leader: across.rev().copied().max_by_key(weight) }
    };
    longest.map(candidate).collect()
}

fn find_group<'a>(survey: &'a Survey, text: &str) -> Result<&'a Usage, String> {
    let is_named = |usage: &&Usage| {
        let described = usage.group.description.as_deref().unwrap_or("");
        let forms = [described, described.trim_start_matches("mesh_"), &usage.group.pg_id.to_string()];
        forms.iter().any(|form| form.eq_ignore_ascii_case(text))
    };
    survey.groups.values().find(is_named).ok_or_else(|| {
        let mut seen = BTreeSet::new();
        let kinds = survey.groups.values().filter(|usage| seen.insert((usage.size(), &usage.group.description)));
        let names: Vec<_> = kinds.take(12).map(|usage| name_of(&usage.group)).collect();
        format!(
            "--data-parallel needs a group's id or description, and got `{text}`; the trace has {}",
            names.join(", ")
        )
    })
}
