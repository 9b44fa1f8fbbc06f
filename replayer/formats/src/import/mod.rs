//! Opens whatever people have as a trace: commtrace's own forms, or another tool's files.
//!
//! Each such file is read into a capture of one rank (`reading`). The captures are given their ranks (`ranks`), and
//! those of one run are chosen (`runs`). Then what no single file says is worked out from all of them: which group an op
//! is on (`groups`, `guesses`), which ops meet (`line_up`), roots and splits (`fill`), and whether the job hung (`endings`).

mod endings;
mod error;
mod fill;
mod gather;
mod groups;
mod guesses;
mod lacks;
mod line_up;
mod ranks;
mod reading;
mod records;
mod runs;
mod world;

use std::path::PathBuf;

use commtrace_schemas::{Trace, folder, limits};
pub use error::Error;
use gather::{Found, Packed};
use world::World;

use crate::sources::{self, Syntax};

/// What settles the questions that files can leave open.
#[derive(Clone, Default)]
pub struct Options {
    /// Which of several worlds to take.
    pub world: Option<String>,
    /// What comes before the rank's number in a file's name.
    pub prefix: Option<String>,
    pub world_size: Option<u32>,
    /// Whether the job had hung when its Flight Recorder was dumped.
    pub has_hung: Option<bool>,
}

pub fn open(paths: &[PathBuf], options: &Options) -> Result<Trace, Error> {
    let own = |path| Trace::open(path, options.world.as_deref()).map_err(Error::from);
    let lone = if let [path] = paths { Some(path) } else { None };
    let plain = lone.filter(|path| path.is_file()).and_then(|path| sources::plain_syntax(path));
    let has_shards = |path: &PathBuf| folder::shard_paths(path).is_ok_and(|shards| !shards.is_empty());
    if let Some(path) = lone.filter(|path| has_shards(path) || plain == Some(Syntax::Own)) {
        return own(path);
    }
    let Found { captures, left_out, packed } = gather::gather(paths)?;
    if captures.is_empty() {
        return match (lone, packed) {
            (_, Some(Packed { name, content, is_cut_off })) if left_out.len() == 1 => {
                let mut trace = Trace::from_memory(name.as_ref(), content)?;
                trace.warnings.extend(is_cut_off.then(|| format!("{name} is cut off or damaged where it is packed")));
                Ok(trace)
            }
            // JSON Lines may be hard to tell, and their reader says best what is wrong with a text.
            (Some(path), _) if matches!(plain, Some(Syntax::Json | Syntax::Unknown)) => {
                own(path).map_err(Error::with_all_formats)
            }
            _ => Err(Error::nothing_in(paths, &left_out)),
        };
    }
    let mut world = World::new(runs::choose(ranks::assign(captures, options)?, options)?, options)?;
    let choices = groups::resolve(&mut world);
    let sizes = world.groups.iter().map(|group| group.members.size());
    limits::check_members(sizes).map_err(commtrace_schemas::Error::too_large(&paths[0]))?;
    guesses::choose(&mut world, &choices);
    groups::note_doubts(&mut world);
    line_up::line_up(&mut world);
    lacks::note(&mut world);
    lacks::note_unreadable(&mut world, &left_out);
    fill::fill(&mut world);
    let ends = endings::settle(&mut world, options.has_hung);
    // In its stored form it is smaller than the captures, and its tail can be read alone.
    let mut stored = Vec::new();
    records::trace(world, ends).write(&mut stored).expect("memory takes every write");
    let mut trace = Trace::from_bytes(stored)?.within_bounds(&paths[0])?;
    trace.warnings.extend(gather::describe(&left_out).into_iter().map(|line| format!("left out {line}")));
    Ok(trace)
}
