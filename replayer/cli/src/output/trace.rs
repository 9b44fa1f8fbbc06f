//! Writes a trace file, and says what is in it.

use commtrace_analysis::summary::by_ranks;
use commtrace_report::units::count;
use commtrace_schemas::{Trace, Written, limits};

use super::next::Next;
use super::{Destination, tell, warn};
use crate::Exit;

/// Writes a trace file as a command's last deed.
pub fn save(trace: &Trace, destination: &Destination) -> anyhow::Result<Exit> {
    let finished = write_trace(trace, destination)?.is_finished();
    if let Some(file) = destination.file() {
        match finished {
            true => Next::new("commtrace show").input(file).suggest("to see where the time goes"),
            false => Next::new("commtrace check").input(file).suggest("to see why it did not finish"),
        }
    }
    Ok(Exit::Fine)
}

/// Writes a trace file, and says what is in it and what is wrong with it.
pub fn write_trace(trace: &Trace, destination: &Destination) -> anyhow::Result<Written> {
    let mut written = Written::default();
    destination.write_from(trace, |out| trace.write_counting(out).map(|found| written = found))?;
    if let Err(excess) = limits::take_census(trace) {
        warn(format_args!("the trace is too large to check: it {excess}"));
    }
    by_ranks(written.caveats.drain(..)).iter().for_each(warn);
    let (size, ops) = (count(trace.run.world_size as usize, "rank"), count(written.ops as usize, "op"));
    tell(format_args!("wrote {}: {size}, {ops}", destination.path.display()));
    Ok(written)
}
