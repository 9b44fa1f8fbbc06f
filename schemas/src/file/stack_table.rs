//! The stacks that a file holds once for all its ranks, in `stack` values. Blocks name them by number.

use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;

use super::IndexRow;
use crate::block::{Block, BlockWriter, may_be_shared};
use crate::sink::Sink;
use crate::stacks::SharedStack;
use crate::{Entry, Frame, Record, Stack, StackId};

/// The stacks of one value weigh about this much. zstd finds a frame's earlier uses within it.
const TABLE_WEIGHT: usize = 1 << 20;

#[derive(Default)]
pub(super) struct TableWriter {
    /// By address, since equal stacks of a trace are one `Arc`. That is held, so that no other gets the address.
    numbers: FxHashMap<usize, (u32, Arc<[Frame]>)>,
    writer: BlockWriter,
    /// The number of the first stack in `writer`.
    first: u32,
    full: Vec<(u32, Block)>,
}

impl TableWriter {
    pub fn number(&mut self, frames: &Arc<[Frame]>) -> u32 {
        let (address, next) = (Arc::as_ptr(frames).addr(), self.numbers.len() as u32);
        if let Some(&(number, _)) = self.numbers.get(&address) {
            return number;
        }
        self.numbers.insert(address, (next, Arc::clone(frames)));
        self.writer.whole(None, &Stack { id: StackId(next), frames: frames.to_vec() }.into());
        if self.writer.weight() >= TABLE_WEIGHT {
            self.close();
        }
        next
    }

    /// The stacks that have got numbers since the last call, as blocks, each with its first number.
    pub fn take_new(&mut self) -> Vec<(u32, Block)> {
        if self.writer.weight() > 0 {
            self.close();
        }
        std::mem::take(&mut self.full)
    }

    fn close(&mut self) {
        self.full.push((std::mem::replace(&mut self.first, self.numbers.len() as u32), self.writer.finish()));
    }
}

/// A `stack` value, which is read when a rank first needs it.
pub(super) struct Table {
    pub first: u32,
    /// Of its copies.
    pub offsets: Vec<u64>,
    pub stacks: OnceLock<Vec<SharedStack>>,
}

/// In the order of their numbers.
pub(super) fn tables(mut rows: Vec<IndexRow>) -> Vec<Table> {
    rows.sort_by_key(|row| row.ordinal);
    let table = |copies: &[IndexRow]| Table {
        first: copies[0].ordinal,
        offsets: copies.iter().take(2).map(|row| row.offset).collect(),
        stacks: OnceLock::new(),
    };
    rows.chunk_by(|one, other| one.ordinal == other.ordinal).map(table).collect()
}

/// Takes a value's stacks, for as long as they have the numbers that they should.
pub(super) struct TableReader {
    pub first: u32,
    pub stacks: Vec<SharedStack>,
}

impl Sink for TableReader {
    type Template = ();

    fn stack(&mut self, _: Option<u64>, id: StackId, stack: &SharedStack) {
        if id.index() == self.first as usize + self.stacks.len() && may_be_shared(stack.frames(false)) {
            self.stacks.push(stack.clone());
        }
    }

    fn template(&mut self, _: &Record) {}

    fn row(&mut self, (): (), _: Option<u64>, _: &[u64]) {}

    fn entry(&mut self, _: Entry) {}

    fn forget_templates(&mut self) {}
}
