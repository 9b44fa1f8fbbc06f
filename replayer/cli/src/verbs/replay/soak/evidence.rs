//! Where the trace of a faulty round goes if the user has named no file.

use anyhow::Context;
use commtrace_schemas::Trace;

use crate::output::{Destination, free_name, warn};

pub struct Evidence {
    seed: u64,
    force: bool,
}

impl Evidence {
    /// Fails now, and not after hours, if no file can be written here.
    pub fn new(seed: u64, force: bool) -> anyhow::Result<Self> {
        let this = Self { seed, force };
        this.destination(0)
            .context("a soak saves a faulty round's trace in the current folder; name a file with -o")?;
        Ok(this)
    }

    /// A name that is taken gets a number, since a fault that is found again must not lose either trace.
    pub fn destination(&self, round: u64) -> anyhow::Result<Destination> {
        let stem = format!("soak-{}-round-{round}", self.seed);
        let path = if self.force { format!("{stem}.msgpack").into() } else { free_name(&stem, "msgpack") };
        Destination::new(&path, self.force)
    }
}

/// Saves a faulty round, and returns where. If that fails, the report of the fault is all the more needed.
pub fn keep(trace: &Trace, destination: anyhow::Result<Destination>) -> Option<String> {
    let saved = destination.and_then(|to| to.write(|out| trace.write(out)).map(|()| to.path.display().to_string()));
    saved.inspect_err(|error| warn(format_args!("the round's trace is lost: {error:#}"))).ok()
}
