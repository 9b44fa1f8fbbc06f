//! The options that change how many ranks a replay has, and how large its messages are.

use anyhow::bail;
use commtrace_report::units::count;
use commtrace_schemas::Trace;

#[derive(clap::Args)]
#[group(id = "size")]
pub struct Args {
    /// How many ranks to run; it must be the trace's own number
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    ranks: Option<u32>,
}

impl Args {
    /// The trace to replay, and what was assumed in making it.
    pub fn apply(&self, trace: Trace) -> anyhow::Result<(Trace, Vec<String>)> {
        let size = trace.run.world_size;
        if let Some(ranks) = self.ranks.filter(|&ranks| ranks != size) {
            bail!(
                "--ranks {ranks} was asked for, and the trace has {}; pass --ranks {size}",
                count(size as usize, "rank")
            );
        }
        Ok((trace, Vec::new()))
    }
}
