//! From a trace to one program a rank, and the model under which programs run. Nothing here does I/O.
//!
//! 1. A [`Job`] is what each rank did: batches joined, graph launches expanded, each wait matched to its op by key.
//! 2. A [`Plan`] matches the ranks' ops into [`MatchedOp`]s, and lowers each rank's calls to a few [`Instr`]uctions.
//!    With a [`Pace`], the gaps between the calls become instructions too.
//! 3. The module [`sim`] says when an instruction can go ahead. [`simulate`] runs it without data.

pub mod align;
pub mod habit;
mod ids;
mod job;
mod lower;
mod matching;
pub mod network;
mod program;
mod ranks;
pub mod sim;

mod selection;
mod stand_ins;
mod time;
mod transfer;
pub mod tuning;

pub use commtrace_schemas::Difference;
pub use ids::{CallId, CommId, LaneId, LaunchId, MarkId, MatchedOpId, OpId, QueueId};
pub use job::custom;
pub use job::{
    Action, Addresses, Call, Calls, Completion, Creations, Cut, GraphRun, Hardware, History, HostSpanRow, HostSpans,
    Idle, Issue, Job, Kept, Link, Moment, OpValues, Ops, RankBuilder, RankData, Return, Seen, Segment, Splice,
    StepClass, StepKind, StepMark, StepRange, StepWork, Table, UpdateValues, Values, WaitCall, distinct_creations,
};
pub use matching::{MatchedOp, MatchedOps, Participant, Sequence, Split};
pub use program::{Comm, CommKind, Instr, Launch, Line, Options, Part, Plan, Program, Skip};
pub use ranks::{fold_numbers, fold_ranks};
pub use selection::{Selected, Selection};
pub use sim::{Absence, BlockReason, Blocked, Outcome, Witness, simulate, simulate_past};
pub use stand_ins::StandIn;
pub use time::{
    Clocks, GraphGaps, Lenders, Pace, Recorded, Samples, Span, Spans, StreamTiming, Transfers, stream_timings,
    stream_timings_after,
};
pub use transfer::Transfer;

/// The major and minor version of one of a process's libraries.
pub fn release(process: &commtrace_schemas::Process, library: &str) -> Option<[u32; 2]> {
    let mut numbers = process.versions.get(library)?.split(|c: char| !c.is_ascii_digit());
    Some([numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?])
}
