//! The system calls behind a shard's segments, and a way to make them ahead of time on another thread.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::Status;
use super::layout::{BLOCK, header};
use super::segment::Mapping;
use super::space::{Bound, Extent, Space};

/// How many segments are kept ready. They last a rank that does nothing but issue ops some 200 ms.
const SPARES: u64 = 4;

/// Hands a writer the space for its segments.
#[derive(Clone)]
pub struct Store(Arc<Mutex<Inner>>);

struct Inner {
    file: File,
    status: Status,
    space: Space,
    /// Space of one block each, by its offset.
    spares: VecDeque<(u64, Mapping)>,
    wanted_spares: usize,
    most_spares: usize,
    /// Full segments that are yet to be unmapped.
    retired: Vec<Mapping>,
}

impl Store {
    pub(super) fn new(file: File, status: Status, bound: Bound) -> Self {
        let (space, most_spares) = (Space::new(bound), (bound.file / BLOCK as u64 / 16).min(SPARES) as usize);
        let (spares, retired) = Default::default();
        Self(Arc::new(Mutex::new(Inner { file, status, space, spares, wanted_spares: 0, most_spares, retired })))
    }

    /// Makes the system calls that the writer's next segments need, so that the writer does not have to.
    pub fn prepare(&self) {
        let retired = std::mem::take(&mut self.lock().retired);
        drop(retired);
        loop {
            let mut inner = self.lock();
            if inner.spares.len() >= inner.wanted_spares {
                return;
            }
            // If this fails, the writer will meet the same error.
            let Ok(spare) = inner.allocate(BLOCK) else { return };
            inner.spares.push_back(spare);
        }
    }

    /// Space of `size` bytes, and its offset.
    pub(super) fn take(&self, size: usize) -> io::Result<(u64, Mapping)> {
        let mut inner = self.lock();
        if size == BLOCK
            && let Some(spare) = inner.spares.pop_front()
        {
            return Ok(spare);
        }
        inner.allocate(size)
    }

    /// Takes in that a record segment has been published, in place of one that is full.
    pub(super) fn turn(&self, newest: Extent, full: Option<Mapping>) {
        let mut inner = self.lock();
        inner.space.add_to_ring(newest);
        // A short job needs no spares.
        inner.wanted_spares = inner.most_spares.min(newest.ordinal as usize);
        if inner.retired.len() >= 2 * SPARES as usize {
            inner.retired.clear();
        }
        inner.retired.extend(full);
    }

    /// Drops every record segment before the one with this ordinal.
    pub(super) fn drop_before(&self, ordinal: u64) -> io::Result<()> {
        let Inner { file, status, space, .. } = &mut *self.lock();
        status.set(header::FIRST, ordinal);
        space.drop_before(ordinal).into_iter().try_for_each(|extent| erase(file, extent))
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Inner {
    fn allocate(&mut self, size: usize) -> io::Result<(u64, Mapping)> {
        let offset = self.space.take(size as u64, |dropped| {
            self.status.set(header::FIRST, dropped.ordinal + 1);
            erase(&self.file, dropped)
        })?;
        let mapping = Mapping::allocate(&self.file, offset, size);
        let mapping = mapping.inspect_err(|_| self.space.give_back(offset, size as u64))?;
        mapping.populate();
        Ok((offset, mapping))
    }
}

/// Makes a segment none. Writing all of it also spares the kernel from reading its old pages back from the disk.
fn erase(file: &File, extent: Extent) -> io::Result<()> {
    file.write_all_at(&vec![0; extent.size as usize], extent.offset)
}
