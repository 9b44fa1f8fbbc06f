//! Where the trace of a faulty round goes if the user has named no file.

use std::path::PathBuf;

use anyhow::Context;

use crate::output::Destination;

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
        let name = |copy: u64| {
            let copy = if copy > 1 { format!("-{copy}") } else { String::new() };
            PathBuf::from(format!("soak-{}-round-{round}{copy}.msgpack", self.seed))
        };
        let free = (1..).map(name).find(|path| self.force || path.symlink_metadata().is_err());
        Destination::new(&free.expect("a folder holds only so many files"), self.force)
    }
}
