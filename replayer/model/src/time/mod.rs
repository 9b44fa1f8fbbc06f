//! A job's times: when its ops ran ([`Spans`]), how its hosts' clocks differ ([`Clocks`]), and what lay between calls.
//!
//! A rank has several clocks. Its host runs the job's code from one call to the next, and each stream works through the
//! kernels that it was given meanwhile, often much later. [`stream_timings`] says when each stream got to each call and
//! past it. What lies between one call's passing and the next one's reaching is compute, and [`gaps`] turns that, and the
//! host's own time, into what a replay spends. No gap holds time in which the rank stood still for an op, so a replay's
//! communication is free to take longer or less.

mod borrowed_gaps;
mod borrowed_transfers;
mod clocks;
mod eager;
mod gaps;
mod graph_gaps;
mod launch_times;
mod needs;
mod samples;
mod spans;
mod stream_timings;
mod timing_cost;
mod transfers;

pub(crate) use borrowed_gaps::gaps;
pub use clocks::Clocks;
use commtrace_schemas::Rank;
pub(crate) use gaps::{Gap, last_arrivals};
pub use graph_gaps::GraphGaps;
pub(crate) use needs::Needs;
pub use samples::{Lenders, Samples};
pub use spans::{Span, Spans};
pub use stream_timings::{StreamTiming, stream_timings, stream_timings_after};
pub use transfers::{Recorded, Transfers};

/// How the recorded gaps are spent.
#[derive(Clone, Debug, Default)]
pub struct Pace {
    /// What each rank's gaps are multiplied by, by rank. A rank that is not in it keeps its own.
    pub scales: Vec<f64>,
    /// The longest that any gap may be after that.
    pub max_gap_ns: Option<u64>,
    /// Whether the host's gaps lose what the recorder's timing events added to them.
    pub without_timing_cost: bool,
}

impl Pace {
    /// A damaged time must not make a deadline overflow.
    const LONGEST_NS: u64 = 1 << 56;

    pub(crate) fn apply(&self, rank: Rank, ns: u64) -> u64 {
        let scaled = (ns as f64 * self.scales.get(rank.index()).unwrap_or(&1.0)) as u64;
        scaled.min(self.max_gap_ns.unwrap_or(u64::MAX)).min(Self::LONGEST_NS)
    }
}
