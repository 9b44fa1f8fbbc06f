//! The captures of one run, and the sequences in which their ops meet.

use std::collections::BTreeMap;

use commtrace_schemas::OpKind;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::{Error, Options};
use crate::capture::{Call, Capture, Form, Format};
use crate::members::Members;

pub struct World {
    pub format: Format,
    pub size: u32,
    /// If not, there may be higher ranks whose files are missing.
    pub is_size_known: bool,
    /// The ranks that have a file.
    pub ranks: BTreeMap<u32, Capture>,
    pub groups: Vec<Group>,
}

#[derive(Clone)]
pub struct Group {
    pub name: Option<String>,
    pub description: Option<String>,
    pub members: Members,
    pub backend: Option<String>,
    pub is_guessed: bool,
    /// Whether it has its members for certain, and may have others.
    pub may_be_larger: bool,
    pub is_eager: bool,
}

/// A group's collectives, or its messages from one rank to another. The n-th calls of its sides meet.
pub struct Sequence {
    pub group: usize,
    pub is_of_messages: bool,
    /// One for each rank with a file that takes part. A sender's comes first.
    pub sides: Vec<Side>,
}

pub struct Side {
    pub rank: u32,
    /// Among the rank's calls.
    pub calls: Vec<u32>,
}

/// A group, and for messages their sender and receiver.
type Channel = (usize, Option<[u32; 2]>);

impl World {
    /// The captures have different ranks, and there is one at least.
    pub fn new(captures: Vec<Capture>, options: &Options) -> Result<Self, Error> {
        let format = captures[0].format;
        let stated = captures.iter().filter_map(|capture| capture.world_size).max();
        let least = captures.iter().map(least_size).chain(stated).max().unwrap_or(1);
        if let Some(given) = options.world_size.filter(|&given| given < least || stated.is_some_and(|it| it != given)) {
            let found = if stated == Some(least) { least.to_string() } else { format!("at least {least}") };
            return Err(Error::WorldSize { given, found });
        }
        let size = options.world_size.unwrap_or(least);
        let is_size_known = options.world_size.or(stated) == Some(size);
        let ranks = captures.into_iter().map(|capture| (capture.rank.unwrap_or(0), capture)).collect();
        let mut world = Self { format, size, is_size_known, ranks, groups: Vec::new() };
        if !is_size_known {
            let note =
                format!("the files do not give the world's size, which is taken to be {size}; else pass --world-size");
            world.ranks.values_mut().for_each(|capture| capture.note(&note));
        }
        Ok(world)
    }

    pub fn capture(&mut self, rank: u32) -> &mut Capture {
        self.ranks.get_mut(&rank).expect("a side has a file")
    }

    pub fn call(&self, rank: u32, index: u32) -> &Call {
        &self.ranks[&rank].calls[index as usize]
    }

    pub fn form(&self, rank: u32, index: u32) -> &Form {
        self.ranks[&rank].form(self.call(rank, index))
    }

    /// Whether some calls are the same op, as far as all ranks of an op have to agree.
    pub fn agree(&self, calls: &[(u32, u32)]) -> bool {
        let mut shapes = calls.iter().map(|&(rank, index)| self.form(rank, index).shape());
        shapes.next().is_none_or(|first| shapes.all(|shape| shape == first))
    }

    pub fn calls(&self, side: &Side) -> impl Iterator<Item = (&Call, &Form)> + Clone {
        let capture = &self.ranks[&side.rank];
        side.calls.iter().map(|&index| &capture.calls[index as usize]).map(|call| (call, capture.form(call)))
    }

    /// Of the calls that have not been dropped. A message without a peer is in none.
    pub fn sequences(&self) -> Vec<Sequence> {
        let sides = |(&rank, capture): (&u32, &Capture)| {
            let mut sides = FxHashMap::<_, Vec<u32>>::default();
            for (index, call) in (0..).zip(&capture.calls).filter(|(_, call)| !call.is_dropped) {
                let form = capture.form(call);
                let peer = form.other.and_then(|position| self.groups[call.group as usize].members.get(position));
                let (ends, place) = match (form.kind, peer) {
                    (OpKind::Send, Some(peer)) => (Some([rank, peer]), 0),
                    (OpKind::Recv, Some(peer)) => (Some([peer, rank]), 1),
                    (OpKind::Send | OpKind::Recv, None) => continue,
                    _ => (None, rank),
                };
                sides.entry(((call.group as usize, ends), place)).or_default().push(index);
            }
            sides
        };
        let mut calls = BTreeMap::<_, BTreeMap<_, _>>::new();
        for ((channel, place), side) in self.ranks.par_iter().flat_map_iter(sides).collect::<Vec<_>>() {
            calls.entry(channel).or_default().insert(place, side);
        }
        let sequence = |((group, ends), mut calls): (Channel, BTreeMap<u32, Vec<u32>>)| {
            let members = || self.groups[group].members.iter().map(|rank| (rank, rank)).collect();
            let places: Vec<(u32, u32)> = ends.map_or_else(members, |ends| (0..).zip(ends).collect());
            let present = places.into_iter().filter(|(_, rank)| self.ranks.contains_key(rank));
            let sides = present.map(|(place, rank)| Side { rank, calls: calls.remove(&place).unwrap_or_default() });
            Sequence { group, is_of_messages: ends.is_some(), sides: sides.collect() }
        };
        calls.into_iter().map(sequence).collect()
    }
}

impl Group {
    pub fn runs_on_host(&self) -> bool {
        commtrace_schemas::Group::backend_runs_on_host(self.backend.as_deref())
    }
}

impl Sequence {
    /// For each op in turn, the ranks that issued it, with their calls.
    pub fn matched_ops(&self) -> impl Iterator<Item = Vec<(u32, u32)>> {
        self.matched_ops_from(0)
    }

    pub fn matched_ops_from(&self, first: usize) -> impl Iterator<Item = Vec<(u32, u32)>> {
        let length = self.sides.iter().map(|side| side.calls.len()).max().unwrap_or(0);
        (first..length).map(|at| self.sides.iter().filter_map(|side| Some((side.rank, *side.calls.get(at)?))).collect())
    }
}

/// The size of the smallest world that the file can be of.
fn least_size(capture: &Capture) -> u32 {
    let lists = capture.listings.iter().map(|it| &it.members).chain(capture.hints.iter().flat_map(|it| &it.members));
    let sizes = capture.hints.iter().filter_map(|hint| hint.size);
    let sizes = sizes.chain(capture.forms.iter().filter_map(Form::least_group_size));
    lists.map(Members::reach).chain(sizes).chain(capture.rank.map(|rank| rank + 1)).max().unwrap_or(1)
}
