//! The numbers by which records name things, each a type of its own.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
        pub struct $name(pub u32);

        impl $name {
            #[inline]
            pub fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

ids! {
    /// A rank of the world, never one local to a group.
    Rank,
    /// A group. It is local to the process in a shard, and the same on every rank in a trace.
    PgId,
    /// A device stream of one rank. 0 is the default stream, and the only one of a rank without a device.
    StreamId,
    /// A thread of one rank. 0 is the main thread.
    ThreadId,
    /// A `stack` record of one rank.
    StackId,
    /// One capture of a device graph on one rank.
    GraphId,
    /// A device event of one rank. A number may be recorded again, and then means the later point.
    EventId,
}

/// `[seq, is_p2p, pg_id]`: the name of an op, or of a batch of ops, on one rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(from = "(u64, bool, PgId)", into = "(u64, bool, PgId)")]
pub struct OpKey {
    pub seq: u64,
    pub is_p2p: bool,
    pub pg_id: PgId,
}

impl From<(u64, bool, PgId)> for OpKey {
    fn from((seq, is_p2p, pg_id): (u64, bool, PgId)) -> Self {
        Self { seq, is_p2p, pg_id }
    }
}

impl From<OpKey> for (u64, bool, PgId) {
    fn from(key: OpKey) -> Self {
        (key.seq, key.is_p2p, key.pg_id)
    }
}

impl fmt::Display for OpKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "({}, {}, {})", self.seq, self.is_p2p, self.pg_id)
    }
}
