//! Writes a trace file, and says what is in it.

use std::collections::BTreeMap;

use commtrace_analysis::summary::caveats;
use commtrace_analysis::tails::{FIRST_TAIL, tail_if_long};
use commtrace_plan::Job;
use commtrace_report::ranks;
use commtrace_report::units::count;
use commtrace_schemas::{Trace, Written, limits};

use super::next::Next;
use super::progress::during;
use super::{Destination, tell, warn};
use crate::Exit;

/// Writes a trace file as a command's last deed.
pub fn save(trace: &Trace, destination: &Destination) -> anyhow::Result<Exit> {
    let finished = write_trace(trace, destination)?;
    if let Some(file) = destination.file() {
        match finished {
            true => Next::new("commtrace show").input(file).suggest("to see where the time goes"),
            false => Next::new("commtrace check").input(file).suggest("to see why it did not finish"),
        }
    }
    Ok(Exit::Fine)
}

/// Writes a trace file, and says what is in it and what is wrong with it. Returns false if a rank is seen not to
/// have run to its end.
pub fn write_trace(trace: &Trace, destination: &Destination) -> anyhow::Result<bool> {
    let mut written = Written::default();
    destination.write_from(trace, |out| trace.write_counting(out).map(|found| written = found))?;
    let (size, ops) = (count(trace.run.world_size as usize, "rank"), count(written.ops as usize, "op"));
    let wrote = format!("wrote {}: {size}, {ops}", destination.path.display());
    if let Err(excess) = limits::take_census(trace) {
        warn(format_args!("the trace is too large to check: it {excess}"));
        tell(wrote);
        return Ok(true);
    }
    // A long trace is not held in memory for the sake of its caveats.
    let recent = || Job::abridged(&tail_if_long(trace, FIRST_TAIL).unwrap_or_else(|| trace.aligned()));
    let (job, mut holes) = (during("looking it over", None, recent), BTreeMap::<_, Vec<_>>::new());
    caveats(&job).iter().for_each(warn);
    for (rank, reason) in written.holes {
        if !job.rank(rank).notes.iter().any(|note| note.ends_with(&reason)) {
            holes.entry(reason).or_default().push(rank);
        }
    }
    holes.iter().for_each(|(reason, holed)| warn(format_args!("rank(s) {}: records are lost: {reason}", ranks(holed))));
    tell(wrote);
    Ok(job.finished())
}
