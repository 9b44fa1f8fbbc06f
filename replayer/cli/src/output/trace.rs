//! Writes a trace file, and says what is in it.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_analysis::summary::caveats;
use commtrace_analysis::tails::{FIRST_TAIL, tail_if_long};
use commtrace_report::ranks;
use commtrace_report::units::count;
use commtrace_schemas::{EndState, Rank, Trace, Written, limits};
use commtrace_transform::tail;

use super::next::Next;
use super::progress::during;
use super::{Destination, tell, warn};
use crate::Exit;

/// Writes a trace file as a command's last deed.
pub fn save(trace: &Trace, destination: &Destination) -> anyhow::Result<Exit> {
    let finished = write_trace(trace, destination)?.is_finished;
    if let Some(file) = destination.file() {
        match finished {
            true => Next::new("commtrace show").input(file).suggest("to see where the time goes"),
            false => Next::new("commtrace check").input(file).suggest("to see why it did not finish"),
        }
    }
    Ok(Exit::Fine)
}

/// What was seen of the ranks of a trace that has been written.
pub struct Wrote {
    /// False if a rank is seen not to have run to its end.
    pub is_finished: bool,
    /// Empty for a trace that is too large to check.
    pub ends: BTreeMap<Rank, EndState>,
    /// Those with records that could not be read.
    pub holed: BTreeSet<Rank>,
}

/// Writes a trace file, and says what is in it and what is wrong with it.
pub fn write_trace(trace: &Trace, destination: &Destination) -> anyhow::Result<Wrote> {
    let mut written = Written::default();
    destination.write_from(trace, |out| trace.write_counting(out).map(|found| written = found))?;
    let (size, ops) = (count(trace.run.world_size as usize, "rank"), count(written.ops as usize, "op"));
    let wrote = format!("wrote {}: {size}, {ops}", destination.path.display());
    let holed = written.holes.iter().map(|&(rank, _)| rank).collect();
    if let Err(excess) = limits::take_census(trace) {
        warn(format_args!("the trace is too large to check: it {excess}"));
        tell(wrote);
        return Ok(Wrote { is_finished: true, ends: BTreeMap::new(), holed });
    }
    // A long trace is not held in memory for the sake of its caveats.
    let recent = || tail_if_long(trace, FIRST_TAIL).unwrap_or_else(|| tail::aligned(trace)).job;
    let (job, mut holes) = (during("looking it over", None, recent), BTreeMap::<_, Vec<_>>::new());
    caveats(&job).iter().for_each(warn);
    for (rank, reason) in written.holes {
        if !job.rank(rank).notes.iter().any(|note| note.ends_with(&reason)) {
            holes.entry(reason).or_default().push(rank);
        }
    }
    holes.iter().for_each(|(reason, holed)| warn(format_args!("rank(s) {}: records are lost: {reason}", ranks(holed))));
    tell(wrote);
    let ends = job.ranks.iter().map(|history| (history.rank, history.end.state)).collect();
    Ok(Wrote { is_finished: job.finished(), ends, holed })
}
