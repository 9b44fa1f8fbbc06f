//! Chooses the data-parallel axis among those that fit, by the roles of the groups that run across each, and says why.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use commtrace_schemas::PgId;

use super::axis::Axis;
use super::role::Role;
use super::survey::{Survey, Usage};
use super::{Resize, name_of, ranks};

/// The user's word on which groups are data-parallel.
#[derive(Clone, Debug, PartialEq)]
pub enum DataParallel {
    /// No group is: the whole trace is one replica.
    None,
    /// The group with this id or description, and those along its axis.
    Group(String),
}

pub(super) struct Choice {
    pub axis: Axis,
    /// The groups that grow or shrink with it.
    pub across: BTreeSet<PgId>,
    /// What keeps its shape, in the plural.
    pub fixed: String,
    /// Whether a second axis is data-parallel too, as in HSDP.
    pub has_second: bool,
    pub assumptions: Vec<String>,
}

type Cast<'a> = (&'a Usage, Role);

#[derive(Clone, Copy)]
struct Candidate<'a> {
    axis: Axis,
    /// The group across it that says most about it, unless only groups of the whole world are across it.
    leader: Option<Cast<'a>>,
}

impl Candidate<'_> {
    fn score(&self) -> i8 {
        self.leader.map_or(0, |(_, role)| role.score)
    }

    /// Of two data-parallel axes, jobs grow the one that replicates. Where nothing tells, it is the outer one.
    fn merit(&self) -> impl Ord + use<> {
        let shards = self.score() > 0 && self.leader.is_some_and(|(usage, _)| usage.signs.shards());
        (self.score().min(Role::SURE), Reverse(shards), self.axis.stride)
    }
}

struct Evidence<'a> {
    world: u32,
    roles: Vec<Cast<'a>>,
    is_told: bool,
    /// The group that is said to be data-parallel, and those that are said to keep their shape.
    named: Option<&'a Usage>,
    kept: Vec<&'a Usage>,
}

pub(super) fn choose(survey: &Survey, to: &Resize) -> Result<Choice, String> {
    let named = match &to.data_parallel {
        Some(DataParallel::Group(text)) => Some(find_groups(survey, "--data-parallel", text)?[0]),
        _ => None,
    };
    let kept = to.keep_shape.iter().map(|text| find_groups(survey, "--keep-shape", text));
    let evidence = Evidence {
        world: survey.world_size(),
        roles: survey.groups.values().map(|usage| (usage, Role::of(usage, survey))).collect(),
        is_told: to.data_parallel.is_some(),
        named,
        kept: kept.collect::<Result<Vec<_>, _>>()?.concat(),
    };
    let candidates = evidence.candidates();
    let axis = candidates.first().map_or_else(|| evidence.one_replica(), |best| Ok(best.axis))?;
    let grows = |&(usage, role): &Cast<'_>| match axis.length {
        1 => evidence.joins_copies(usage, role),
        _ => axis.is_crossed_by(usage),
    };
    let across = evidence.roles.iter().filter(|it| grows(it)).map(|(usage, _)| usage.group.pg_id).collect();
    let (growing, staying): (Vec<Cast<'_>>, Vec<_>) = evidence.witnesses().partition(grows);
    let largest = staying.iter().rev().max_by_key(|(usage, _)| usage.size()).filter(|(usage, _)| usage.size() > 1);
    let fixed = largest.map_or("the ranks that send each other messages".to_owned(), |(usage, _)| {
        format!("{} and the groups like it", name_of(&usage.group))
    });

    let mut assumptions = evidence.explain(&candidates, &growing);
    if axis.length < evidence.world {
        let replica = ranks((evidence.world / axis.length) as usize);
        assumptions.push(format!("{fixed} keep their shape, so a replica has {replica}"));
    }
    let has_second =
        !evidence.is_told && evidence.kept.is_empty() && candidates.get(1).is_some_and(|it| it.score() > 0);
    Ok(Choice { axis, across, fixed, has_second, assumptions })
}

impl<'a> Evidence<'a> {
    /// The groups that have ops, or a description to go by.
    fn witnesses(&self) -> impl DoubleEndedIterator<Item = Cast<'a>> + Clone {
        self.roles.iter().copied().filter(|(usage, role)| usage.is_used() || role.score != 0)
    }

    fn is_world(&self, usage: &Usage) -> bool {
        usage.size() == self.world as usize
    }

    /// The axes that may be data-parallel, the likeliest first.
    fn candidates(&self) -> Vec<Candidate<'a>> {
        let of_world = || self.witnesses().filter(|(usage, _)| self.is_world(usage)).map(|(_, role)| role.score);
        let is_one_model = of_world().any(|it| it <= -Role::SURE) && !of_world().any(|it| it >= Role::SURE);
        let candidate = |axis: Axis| {
            let across = self.witnesses().filter(|(usage, _)| !self.is_world(usage) && axis.is_crossed_by(usage));
            // A group that holds one model cannot grow, whatever else lies along the axis.
            let weight = |(usage, Role { score, .. }): &Cast<'_>| {
                (*score <= -Role::SURE, score.abs(), *score, Reverse(usage.size()))
            };
            Candidate { axis, leader: across.rev().max_by_key(weight) }
        };
        let axes =
            Axis::all_that_fit(self.world, self.witnesses().map(|(usage, _)| usage).chain(self.kept.iter().copied()));
        let mut candidates: Vec<_> = axes.into_iter().map(candidate).collect();
        candidates.retain(|it| match self.named {
            _ if self.kept.iter().any(|usage| it.axis.is_crossed_by(usage)) => false,
            Some(usage) => it.axis.is_crossed_by(usage),
            None => !self.is_told && (it.score() > 0 || (it.score() == 0 && !is_one_model)),
        });
        candidates.sort_by_key(|it| Reverse(it.merit()));
        candidates
    }

    /// The axis of a job that is one replica, unless it is plain that it has several.
    fn one_replica(&self) -> Result<Axis, String> {
        let data_parallel = self.witnesses().filter(|(_, role)| role.score >= Role::SURE).map(|(usage, _)| usage);
        let smallest = data_parallel.min_by_key(|usage| usage.size()).filter(|_| !self.is_told && self.kept.is_empty());
        match self.named.or(smallest) {
            Some(usage) if usage.size() > 1 && !self.is_world(usage) => Err(format!(
                "{} would have to grow or shrink, and other groups or messages do not change with it, so the ranks are \
                 no regular mesh; pass --ranks {}, or a multiple of it with --data-parallel none for copies of the job",
                name_of(&usage.group),
                self.world
            )),
            _ => Ok(Axis { stride: self.world, length: 1 }),
        }
    }

    /// Whether a group of a job that is one replica takes in that replica's copies.
    fn joins_copies(&self, usage: &Usage, role: Role) -> bool {
        let is_like =
            |other: &Usage| usage.size() == other.size() && usage.group.description == other.group.description;
        match self.named {
            _ if self.kept.iter().any(|kept| kept.group.pg_id == usage.group.pg_id) => false,
            Some(named) if is_like(named) => true,
            None if self.is_told && usage.is_used() => false,
            _ if self.is_world(usage) => role.score > -Role::SURE,
            _ => role.score >= Role::SURE && (usage.size() == 1 || self.kept.is_empty()),
        }
    }

    /// Which groups are taken for data-parallel, why, and how to say otherwise.
    fn explain(&self, candidates: &[Candidate<'_>], growing: &[Cast<'_>]) -> Vec<String> {
        let named = growing.iter().copied().find(|(usage, _)| self.named.is_some_and(|it| std::ptr::eq(it, *usage)));
        let likeliest = growing.iter().rev().copied().max_by_key(|(usage, role)| (usage.is_used(), role.score));
        let Some((leader, role)) = named.or(candidates.first().and_then(|best| best.leader)).or(likeliest) else {
            let text = "no group is data-parallel, so copies of the job run side by side, with no traffic between them";
            return vec![format!("{text}{}", if self.is_told { "" } else { "; else name one with --data-parallel" })];
        };
        let why = match role.score {
            _ if self.is_told => "--data-parallel says so",
            1.. => role.reason,
            _ if self.is_world(leader) => "it holds the whole world",
            _ => "no other axis of the mesh is more likely to be",
        };
        let second = candidates.get(1).and_then(|second| second.leader).filter(|_| !self.is_told);
        let is_sure = self.is_told || role.score >= Role::SURE || second.is_some();
        let hint = if is_sure { "" } else { "; if its ranks hold one model, pass --data-parallel none" };
        let mut sentences = vec![format!("{} is data-parallel, since {why}{hint}", name_of(&leader.group))];
        sentences.extend(second.map(|(Usage { group, .. }, _)| {
            format!("{} could grow or shrink instead; for that, pass --data-parallel {}", name_of(group), group.pg_id)
        }));
        // The first group is the world's own. Another one as large may only happen to be so.
        let mut doubtful = growing.iter().filter(|&&(usage, role)| {
            !std::ptr::eq(usage, leader)
                && !std::ptr::eq(usage, self.roles[0].0)
                && self.is_world(usage)
                && role.score < 1
        });
        sentences.extend(doubtful.next().map(|(Usage { group, .. }, _)| {
            format!(
                "{} holds the whole world, and goes on doing so; else pass --keep-shape {}",
                name_of(group),
                group.pg_id
            )
        }));
        sentences
    }
}

/// The groups that have `text` as their id or description. There is at least one.
fn find_groups<'a>(survey: &'a Survey, flag: &str, text: &str) -> Result<Vec<&'a Usage>, String> {
    let is_named = |usage: &&Usage| {
        let described = usage.group.description.as_deref().unwrap_or("");
        let forms = [described, described.trim_start_matches("mesh_"), &usage.group.pg_id.to_string()];
        forms.iter().any(|form| !form.is_empty() && form.eq_ignore_ascii_case(text.trim()))
    };
    Some(survey.groups.values().filter(is_named).collect::<Vec<_>>()).filter(|found| !found.is_empty()).ok_or_else(
        || {
            let mut seen = BTreeSet::new();
            let kinds = survey.groups.values().filter(|usage| seen.insert((usage.size(), &usage.group.description)));
            let names: Vec<_> = kinds.take(12).map(|usage| name_of(&usage.group)).collect();
            format!("{flag} needs a group's id or description, and got `{text}`; the trace has {}", names.join(", "))
        },
    )
}
