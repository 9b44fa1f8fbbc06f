//! Chooses a group for each call that can be on several, as gloo's can in a profile.
//!
//! It takes the oldest group in which the call has partners, so that the trace can be replayed. Every group that was in
//! question counts as guessed.

use std::collections::BTreeMap;

use commtrace_schemas::OpKind;
use rustc_hash::{FxHashMap, FxHashSet};

use super::world::World;
use crate::capture::{Capture, Form, Shape};

/// For each rank and each of its hints, the groups that it can mean, oldest first.
pub type Choices = BTreeMap<u32, Vec<Vec<u32>>>;

/// What a partner's call has to be: its shape, whether it is a receive, and its root or peer.
type Want = (Shape, bool, Option<u32>);

struct Guesser<'a> {
    world: &'a World,
    choices: &'a Choices,
    offers: FxHashSet<(u32, Want)>,
    /// Whether all members of a group have such a collective.
    shared: FxHashMap<(u32, Want), bool>,
}

/// Replaces each call's hint with its group.
pub fn choose(world: &mut World, choices: &Choices) {
    let has_choice = choices.values().flatten().any(|groups| groups.len() > 1);
    let forms = world
        .ranks
        .iter()
        .filter(|_| has_choice)
        .flat_map(|(&rank, it)| it.forms.iter().map(move |form| (rank, want(form))));
    let mut guesser = Guesser { world, choices, offers: forms.collect(), shared: FxHashMap::default() };
    let mut chosen = guesser.all(true);
    // A thread tells its group only if the older groups' threads were all seen.
    if has_choice && !is_balanced(world, &chosen) {
        chosen = guesser.all(false);
    }
    for (capture, groups) in world.ranks.values_mut().zip(chosen) {
        capture.calls.iter_mut().zip(groups).for_each(|(call, group)| call.group = group);
    }
    for &group in choices.values().flatten().filter(|groups| groups.len() > 1).flatten() {
        world.groups[group as usize].is_guessed = true;
    }
}

fn want(form: &Form) -> Want {
    (form.shape(), form.kind == OpKind::Recv, form.other)
}

impl Guesser<'_> {
    fn all(&mut self, by_threads: bool) -> Vec<Vec<u32>> {
        let ranks = self.world.ranks.iter();
        ranks
            .map(|(&rank, it)| (0..it.calls.len()).map(|call| self.group(rank, it, call, by_threads)).collect())
            .collect()
    }

    fn group(&mut self, rank: u32, capture: &Capture, index: usize, by_threads: bool) -> u32 {
        let call = &capture.calls[index];
        let (world, choices) = (self.world, &self.choices[&rank][call.group as usize]);
        if let [only] = choices[..] {
            return only;
        }
        let on_gloo =
            capture.listings.iter().filter(|it| it.members.has(rank) && it.backends.iter().any(|it| it == "gloo"));
        let too_old = on_gloo.take(if by_threads { capture.timing(index).groups_ruled_out.into() } else { 0 });
        let is_ruled_out =
            |group: u32| too_old.clone().any(|it| world.groups[group as usize].name.as_ref() == Some(&it.name));
        let mut fitting = choices.iter().copied().filter(|&group| !is_ruled_out(group));
        fitting.find(|&group| self.has_partners(rank, capture.form(call), group)).unwrap_or(choices[0])
    }

    fn has_partners(&mut self, rank: u32, form: &Form, group: u32) -> bool {
        let (world, offers, want) = (self.world, &self.offers, want(form));
        let members = &world.groups[group as usize].members;
        let offers = |rank: u32, want: Want| !world.ranks.contains_key(&rank) || offers.contains(&(rank, want));
        match form.other.map(|position| members.get(position)) {
            Some(None) => false,
            Some(Some(peer)) if form.kind.is_p2p() => {
                peer != rank && offers(peer, (want.0, !want.1, members.position(rank)))
            }
            _ if form.kind.is_p2p() => true,
            _ => *self.shared.entry((group, want)).or_insert_with(|| members.iter().all(|member| offers(member, want))),
        }
    }
}

/// Whether the members of each group have equally many collectives on it.
fn is_balanced(world: &World, chosen: &[Vec<u32>]) -> bool {
    let mut counts = FxHashMap::<(u32, u32), usize>::default();
    for ((&rank, capture), groups) in world.ranks.iter().zip(chosen) {
        for (_, &group) in capture.calls.iter().zip(groups).filter(|(call, _)| !capture.form(call).kind.is_p2p()) {
            *counts.entry((group, rank)).or_default() += 1;
        }
    }
    (0..).zip(&world.groups).all(|(index, group)| {
        let present = group.members.iter().filter(|rank| world.ranks.contains_key(rank));
        FxHashSet::from_iter(present.map(|rank| counts.get(&(index, rank)))).len() < 2
    })
}
