//! The commtrace trace format. `SPEC.md`, beside this crate, defines it.
//!
//! A running job appends [`Entry`] values to one [`shard`] a rank. [`Trace::open`] reads a folder of shards, a merged
//! trace file or the JSON Lines form alike, and [`Trace::write`] and [`jsonl::write`] store any of them again.

#[macro_use]
mod positional;

mod block;
pub mod credentials;

mod decode;
pub mod digest;
mod error;
mod file;
pub mod fingerprint;
pub mod folder;
mod ids;
pub mod jsonl;
pub mod limits;
mod memory;
mod record;
pub mod rows;
pub mod shard;
mod shared;
mod signature;
mod sink;
mod site;
mod stacks;
mod store;
mod stream;
pub mod tally;
pub mod text;
mod trace;
mod unpack;
pub mod variables;
mod vocabulary;

pub use error::{Error, Result};
pub use file::Written;
pub use ids::{EventId, GraphId, OpKey, PgId, Rank, StackId, StreamId, ThreadId};
pub use record::*;
pub use shared::Shared;
pub use signature::{Difference, Signature};
pub use site::{Library, Operation, Site};
pub use stream::Entry;
pub use trace::Trace;
pub use vocabulary::{
    Dtype, EndState, GraphMode, HostSpanKind, Init, OpKind, Origin, ReduceOp, Registration, StepPhase, StepSource,
    Throttle, Unseen,
};

/// The version of the format that this release writes. It is apart from the release's own version.
pub const FORMAT_VERSION: u32 = 2;

/// The file of the NCCL profiler plugin that records direct calls.
pub const NCCL_PLUGIN_FILE: &str = "libnccl_profiler_commtrace.so";

/// The most ranks that a trace may have.
pub const MAX_RANKS: u32 = 1 << 20;
