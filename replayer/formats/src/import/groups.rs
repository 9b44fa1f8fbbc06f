//! Turns what each call says of its group into one of the world's groups.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;

use super::guesses::Choices;
use super::world::{Group, World};
use crate::capture::{Capture, Hint};
use crate::members::Members;

const UNNAMED: &str = "the files do not say which group each op is on; that is guessed, and no finding rests on it";
const UNLISTED: &str = "the files do not list every group's members; those are taken to be the ranks that used it";

/// A group's name, members and library, and which of a rank's nameless groups with those it is.
type Identity = (Option<String>, Members, Option<String>, usize);

/// What all files together say of the groups with one name.
#[derive(Default)]
struct Named {
    /// Groups that were split from another can share a name.
    lists: BTreeSet<Members>,
    users: BTreeSet<u32>,
    size: Option<u32>,
}

struct Resolver<'a> {
    world: &'a World,
    names: BTreeMap<&'a str, Named>,
    groups: IndexMap<Identity, Group>,
}

/// Gives the world its groups, and returns those that each call can be on.
pub fn resolve(world: &mut World) -> Choices {
    let mut resolver = Resolver { world, names: names(world), groups: IndexMap::new() };
    let choices: Choices = world.ranks.iter().map(|(&rank, capture)| (rank, resolver.choices(rank, capture))).collect();
    world.groups = resolver.groups.into_values().collect();
    choices
}

/// Tells each rank what is not certain of the groups that its calls are on.
pub fn note_doubts(world: &mut World) {
    for capture in world.ranks.values_mut() {
        for group in BTreeSet::from_iter(capture.calls.iter().map(|call| call.group as usize)) {
            let group = &world.groups[group];
            capture.notes.extend(group.is_guessed.then(|| UNNAMED.to_owned()));
            capture
                .notes
                .extend((group.may_be_larger && group.members.size() < world.size).then(|| UNLISTED.to_owned()));
        }
    }
}

fn names(world: &World) -> BTreeMap<&str, Named> {
    let mut names = BTreeMap::<_, Named>::new();
    for (&rank, capture) in &world.ranks {
        for listing in &capture.listings {
            names.entry(listing.name.as_str()).or_default().lists.insert(listing.members.clone());
        }
        for (index, hint) in (0..).zip(&capture.hints) {
            let Some(name) = &hint.name else { continue };
            let named = names.entry(name.as_str()).or_default();
            named.lists.extend(hint.members.clone());
            named.users.insert(rank);
            let by_buffers =
                || capture.calls.iter().filter(|it| it.group == index).find_map(|it| capture.form(it).group_size());
            named.size = named.size.or(hint.size).or_else(by_buffers);
        }
    }
    names
}

impl Resolver<'_> {
    /// For each of a capture's hints, the groups that it can mean, oldest first.
    fn choices(&mut self, rank: u32, capture: &Capture) -> Vec<Vec<u32>> {
        let choices = |hint: &Hint| {
            if let Some(group) = self.known(rank, capture, hint) {
                return vec![self.add(group, 0)];
            }
            let is_mute = hint.name.is_none() && hint.handle.is_none();
            let listed = capture.listings.iter().filter(|listing| {
                let has_library =
                    hint.backend.as_ref().is_none_or(|it| listing.backends.is_empty() || listing.backends.contains(it));
                is_mute
                    && has_library
                    && listing.members.has(rank)
                    && hint.size.is_none_or(|it| it == listing.members.size())
            });
            let listed = listed.map(|it| group(Some(&it.name), it.description.as_ref(), it.members.clone(), hint));
            let mut choices = Vec::from_iter(listed.map(|group| self.add(group, 0)));
            if choices.is_empty() {
                choices.push(self.by_size(rank, capture, hint));
            }
            choices
        };
        capture.hints.iter().map(choices).collect()
    }

    /// The group, if the hint names it.
    fn known(&self, rank: u32, capture: &Capture, hint: &Hint) -> Option<Group> {
        if let Some(listing) = capture.listing(hint).filter(|listing| listing.members.has(rank)) {
            let description = listing.description.as_ref().or(hint.description.as_ref());
            return Some(group(Some(&listing.name), description, listing.members.clone(), hint));
        }
        let name = hint.name.as_ref()?;
        let (named, world) = (&self.names[name.as_str()], self.world);
        let with = |members| group(Some(name), hint.description.as_ref(), members, hint);
        if let Some(members) = hint.members.iter().chain(&named.lists).find(|members| members.has(rank)) {
            return Some(with(members.clone()));
        }
        let is_default = hint.description.as_deref().map_or(name == "0", |it| it == "default_pg" || name == "0");
        let members = match is_default || named.size == Some(world.size) {
            true => Members::all(world.size),
            false => Members::of(&Vec::from_iter(named.users.iter().copied()))?,
        };
        let is_whole = named.size == Some(members.size()) || (world.is_size_known && members.size() == world.size);
        Some(Group { may_be_larger: !is_whole, ..with(members) })
    }

    /// A nameless group that is in no list: neighbouring ranks, as many as its ops' buffers are for, or else all.
    fn by_size(&mut self, rank: u32, capture: &Capture, hint: &Hint) -> u32 {
        let world = self.world.size;
        let size_of = |hint: &Hint| {
            let same = capture.hints.iter().filter(|other| hint.handle.is_some() && other.handle == hint.handle);
            hint.size.or(same.filter_map(|other| other.size).next())
        };
        let size = size_of(hint).filter(|&size| world.is_multiple_of(size));
        let members = size.and_then(|size| Members::spaced(rank / size * size, 1, size)).unwrap_or(Members::all(world));
        // An address means nothing on another rank, so groups of one size are paired in the order of their first use.
        let alike =
            capture.hints.iter().filter(|other| size_of(other).unwrap_or(world) == size_of(hint).unwrap_or(world));
        let handles = indexmap::IndexSet::<_>::from_iter(alike.filter_map(|other| other.handle));
        let place = hint.handle.and_then(|handle| handles.get_index_of(&handle));
        let is_certain = place.is_some() && handles.len() == 1 && size == Some(world);
        self.add(Group { is_guessed: !is_certain, ..group(None, None, members, hint) }, place.unwrap_or(0))
    }

    fn add(&mut self, group: Group, place: usize) -> u32 {
        let entry = self.groups.entry((group.name.clone(), group.members.clone(), group.backend.clone(), place));
        let (index, is_guessed) = (entry.index(), group.is_guessed);
        entry.or_insert(group).is_guessed |= is_guessed;
        index as u32
    }
}

fn group(name: Option<&String>, description: Option<&String>, members: Members, hint: &Hint) -> Group {
    let (name, description) =
        (name.cloned(), description.filter(|it| !["", "undefined"].contains(&it.as_str())).cloned());
    let backend = hint.backend.clone();
    Group { name, description, members, backend, is_guessed: false, may_be_larger: false, is_eager: false }
}
