//! A block: some thousand records as templates, rows and columns, compressed with zstd.
//!
//! A job repeats a few calls, so a block holds each once, as a template, and a row names its template by a small id.
//! Ids repeat with the job's steps, which zstd finds. What is left are numbers. `predict` guesses each from the rows
//! before it, and only the error is kept, in a column with others of its kind. Most errors are 0, and those of times are
//! jitter, which nothing can compress: `column` keeps their low bits apart, so that zstd sees only their magnitudes.
//!
//! No block needs another, except for the stacks that a file holds once for all ranks.

mod cache;
mod column;
mod decode;
mod encode;
mod predict;

pub(crate) use decode::{BlockReader, StackSource};
pub(crate) use encode::{Block, BlockWriter};

use crate::{Frame, MAX_RANKS, Record};

/// The record type of a block.
pub(crate) const BLOCK: u64 = 19;

/// The id that stands for the next of the records that are stored whole.
const WHOLE: u64 = 0;
/// The id that stands for the first template that no row has had.
const NEXT_TEMPLATE: u64 = 1;
/// The id of template 0.
const FIRST_TEMPLATE: u64 = 2;

/// In one block.
pub(crate) const MOST_TEMPLATES: usize = 1 << 16;
/// Enough for an all-to-all of the largest world.
const MOST_SPLITS: usize = 2 * MAX_RANKS as usize;
/// In all columns of a block. Each takes 8 bytes while the block is read.
const MOST_NUMBERS: usize = 2 * MOST_SPLITS;
/// These bound what a row of a few bits can stand for.
const MOST_TEMPLATE_TEXT: usize = 256;
const MOST_SHARED_STACK_BYTES: usize = 64 << 10;

/// Whether a call or an outcome may be a row. If not, it is stored whole.
pub(crate) fn may_be_template(record: &Record) -> bool {
    let len = |text: &Option<String>| text.as_ref().map_or(0, String::len);
    match record {
        Record::Op(op) => {
            len(&op.name) <= MOST_TEMPLATE_TEXT && op.in_splits.len() + op.out_splits.len() <= MOST_SPLITS
        }
        Record::Done(done) => len(&done.algorithm) + len(&done.protocol) <= MOST_TEMPLATE_TEXT,
        _ => true,
    }
}

/// Whether a stack may be among those that a file holds once. If not, it is stored whole.
pub(crate) fn may_be_shared(frames: &[Frame]) -> bool {
    frames.iter().map(|frame| 8 + frame.file.len() + frame.function.len()).sum::<usize>() <= MOST_SHARED_STACK_BYTES
}
