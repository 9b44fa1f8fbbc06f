//! Decides where in a shard each new segment lies, and which old ones make way for it. It does no I/O.

use std::collections::{BTreeMap, VecDeque};
use std::io;

use super::layout::BLOCK;

/// How large a shard may grow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bound {
    /// The most bytes of the whole file.
    pub file: u64,
    /// About the most bytes of its record segments.
    pub records: u64,
}

impl Bound {
    pub const NONE: Self = Self::of(u64::MAX);

    pub const fn of(bytes: u64) -> Self {
        Self { file: bytes, records: bytes }
    }
}

/// Where a segment lies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Extent {
    pub offset: u64,
    pub size: u64,
    pub ordinal: u64,
}

pub(super) struct Space {
    bound: Bound,
    /// Nothing from here on is in use.
    end: u64,
    /// The sizes of the unused runs before that, by their offsets.
    holes: BTreeMap<u64, u64>,
    /// The record segments, oldest first.
    ring: VecDeque<Extent>,
    ring_bytes: u64,
}

impl Space {
    pub fn new(bound: Bound) -> Self {
        Self { bound, end: BLOCK as u64, holes: BTreeMap::new(), ring: VecDeque::new(), ring_bytes: 0 }
    }

    /// The space of a shard that has these segments, each kind oldest first.
    pub fn around(bound: Bound, records: &[Extent], lasting: &[Extent]) -> Self {
        let (mut space, mut used) = (Self::new(bound), [records, lasting].concat());
        used.sort_by_key(|extent| extent.offset);
        for Extent { offset, size, .. } in used {
            space.holes.extend((offset > space.end).then(|| (space.end, offset - space.end)));
            space.end = offset + size;
        }
        records.iter().for_each(|&extent| space.add_to_ring(extent));
        space
    }

    /// Finds `size` bytes, and returns their offset. `on_drop` is told of each record segment that must go first.
    ///
    /// The newest record segment is never dropped.
    pub fn take(&mut self, size: u64, mut on_drop: impl FnMut(Extent) -> io::Result<()>) -> io::Result<u64> {
        // Dropping everything for one record would leave a shard that says nothing.
        if size > self.bound.file / 4 {
            return Err(self.too_small("one record"));
        }
        loop {
            let can_drop = self.ring.len() > 1;
            if let Some((&offset, &room)) = self.holes.iter().find(|&(_, &room)| room >= size) {
                self.holes.remove(&offset);
                self.holes.extend((room > size).then_some((offset + size, room - size)));
                return Ok(offset);
            } else if self.end + size <= self.bound.file && (self.ring_bytes < self.bound.records || !can_drop) {
                self.end += size;
                return Ok(self.end - size);
            } else if !can_drop {
                return Err(self.too_small("the job's call stacks, groups and graphs"));
            }
            on_drop(self.ring[0])?;
            self.drop_oldest();
        }
    }

    /// Makes space that was taken the newest record segment.
    pub fn add_to_ring(&mut self, extent: Extent) {
        self.ring_bytes += extent.size;
        self.ring.push_back(extent);
    }

    /// Drops every record segment before the one with this ordinal, and returns them.
    pub fn drop_before(&mut self, ordinal: u64) -> Vec<Extent> {
        let count = self.ring.iter().take_while(|extent| extent.ordinal < ordinal).count();
        (0..count).filter_map(|_| self.drop_oldest()).collect()
    }

    fn drop_oldest(&mut self) -> Option<Extent> {
        let oldest = self.ring.pop_front()?;
        self.ring_bytes -= oldest.size;
        self.give_back(oldest.offset, oldest.size);
        Some(oldest)
    }

    pub fn give_back(&mut self, offset: u64, size: u64) {
        let before = self.holes.range(..offset).next_back().filter(|&(start, room)| start + room == offset);
        let start = before.map_or(offset, |(&start, _)| start);
        let end = offset + size + self.holes.remove(&(offset + size)).unwrap_or(0);
        if end == self.end {
            self.holes.remove(&start);
            self.end = start;
        } else {
            self.holes.insert(start, end - start);
        }
    }

    fn too_small(&self, what: &str) -> io::Error {
        let text = format!("its bound of {} bytes is too small for {what} (raise --max-size)", self.bound.file);
        io::Error::new(io::ErrorKind::FileTooLarge, text)
    }
}
