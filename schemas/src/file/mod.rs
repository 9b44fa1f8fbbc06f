//! The merged trace file: a signature, checksummed chunks, an index and a footer, each one MessagePack value.

mod frame;
mod reader;
mod writer;

pub(crate) use frame::SIGNATURE;
pub(crate) use reader::TraceFile;
pub(crate) use writer::FileWriter;

use crate::Rank;

records! {
    /// What the index says of one chunk.
    IndexRow {
        rank: Option<Rank>,
        ordinal: u32,
        offset: u64,
        lasting: bool,
        ..
    }
}
