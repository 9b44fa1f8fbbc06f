//! The merged trace file: a signature, checksummed chunks, an index and a footer, each one MessagePack value.

mod chunker;
mod frame;
mod reader;
mod stack_table;
mod writer;

pub(crate) use frame::SIGNATURE;
pub(crate) use reader::TraceFile;
pub use writer::Written;
pub(crate) use writer::write;

use crate::Rank;

records! {
    /// What the index says of one chunk.
    IndexRow {
        rank: Option<Rank>,
        ordinal: u32,
        offset: u64,
        lasting: bool,
        ..
        /// Never written. The golden trace with fields from the future has a text here.
        reserved: Option<String>,
        /// For a rank's first chunk: whether the rank begins late.
        begins_late: bool,
        /// Where the `start` value for this chunk is, if it has one.
        start: u64,
        /// Where the rank's `leans` value is, and how many of its records come before this chunk.
        leans: u64,
        lasting_before: u64,
        /// Whether the row is of a `stack` value and no chunk. Its `ordinal` is then the number of its first stack.
        is_stack_table: bool,
    }
}
