//! Sorts files into worlds. A folder may hold several runs, several windows of one run, or one run in several formats.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_schemas::text::plain;

use super::ranks::numbers;
use super::{Error, Options};
use crate::capture::Capture;

/// The captures of the world that the options name, or else of the only one. No two have the same rank.
pub fn choose(captures: Vec<Capture>, options: &Options) -> Result<Vec<Capture>, Error> {
    let mut worlds = Vec::new();
    for of_format in parted(captures, |capture| capture.format) {
        let sizes = BTreeSet::from_iter(of_format.iter().filter_map(|capture| capture.world_size));
        let of_sizes = parted(of_format, |capture| capture.world_size.or(sizes.last().copied()));
        worlds.extend(of_sizes.into_iter().flat_map(untangle));
    }
    let line = |(number, world): (usize, &Vec<Capture>)| {
        format!("  {number}: {}, {} file(s) such as {}", world[0].format.name(), world.len(), world[0].name)
    };
    let list = Vec::from_iter((1..).zip(&worlds).map(|world| plain(&line(world)))).join("\n");
    let index = match &options.world {
        None if worlds.len() == 1 => 0,
        None => return Err(Error::SeveralWorlds { count: worlds.len(), list }),
        Some(wanted) => {
            let is_wanted = |&at: &usize| wanted.parse() == Ok(at + 1) || worlds[at][0].format.name() == wanted;
            match Vec::from_iter((0..worlds.len()).filter(is_wanted))[..] {
                [index] => index,
                _ => return Err(Error::NoSuchWorld { wanted: wanted.clone(), list }),
            }
        }
    };
    Ok(worlds.swap_remove(index))
}

/// Parts files among which a rank may have several: by the rest of their names, or else by each rank's order of names.
fn untangle(captures: Vec<Capture>) -> Vec<Vec<Capture>> {
    let mut seen = BTreeMap::<_, usize>::new();
    let turns = Vec::from_iter(captures.iter().map(|it| *seen.entry(it.rank).and_modify(|n| *n += 1).or_insert(1)));
    let names = BTreeSet::from_iter(captures.iter().map(|it| (without_rank(it), it.rank)));
    let patterns = BTreeSet::from_iter(names.iter().map(|(pattern, _)| pattern));
    if names.len() == captures.len() && patterns.len() <= turns.iter().copied().max().unwrap_or(0) {
        return parted(captures, without_rank);
    }
    let mut turns = turns.into_iter();
    parted(captures, |_| turns.next())
}

fn without_rank(capture: &Capture) -> String {
    let mut name = capture.name.clone();
    let place = numbers(&name).rfind(|at| name[at.clone()].parse().ok() == capture.rank);
    place.into_iter().for_each(|at| name.replace_range(at, "*"));
    name
}

fn parted<K: Ord>(captures: Vec<Capture>, mut key: impl FnMut(&Capture) -> K) -> Vec<Vec<Capture>> {
    let mut parts = BTreeMap::<_, Vec<_>>::new();
    captures.into_iter().for_each(|capture| parts.entry(key(&capture)).or_default().push(capture));
    parts.into_values().collect()
}
