//! A segment that is being written, and the mappings through which that is done.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::layout::segment;
use super::space::Extent;
use super::{Status, prefetch_after};

pub(super) struct Segment {
    pub extent: Extent,
    pub mapping: Mapping,
    len: usize,
    crc: crc32fast::Hasher,
}

impl Segment {
    /// Fills in the head of the segment after `previous`. No reader finds it before [`Self::publish`].
    pub fn after(previous: Option<Extent>, offset: u64, mapping: Mapping) -> Self {
        let (size, ordinal) = (mapping.0.len() as u64, previous.map_or(0, |it| it.ordinal + 1));
        (0..segment::WORDS).for_each(|index| mapping.word(index).store(0, Relaxed));
        mapping.word(segment::SIZE).store(size, Relaxed);
        mapping.word(segment::ORDINAL).store(ordinal, Relaxed);
        mapping.word(segment::PREVIOUS).store(previous.map_or(0, |it| it.offset), Relaxed);
        Self { extent: Extent { offset, size, ordinal }, mapping, len: 0, crc: crc32fast::Hasher::new() }
    }

    /// Makes it a segment of the kind `magic`, and then points the header's word `newest` at it.
    pub fn publish(&self, magic: u64, status: &Status, newest: usize) {
        self.mapping.word(segment::MAGIC).store(magic, Release);
        status.set(newest, self.extent.offset);
    }

    #[inline]
    pub fn room(&self) -> usize {
        self.mapping.0.len() - segment::HEAD_BYTES - self.len
    }

    pub fn flag(&self, flags: u64) {
        self.mapping.word(segment::FLAGS).fetch_or(flags, Relaxed);
    }

    #[inline(never)]
    pub fn commit(&mut self, bytes: &[u8]) {
        assert!(bytes.len() <= self.room());
        // SAFETY: the range is inside the mapping, as just asserted, and no reference to it exists.
        unsafe {
            self.mapping.0.as_mut_ptr().add(segment::HEAD_BYTES + self.len).copy_from(bytes.as_ptr(), bytes.len())
        };
        self.len += bytes.len();
        prefetch_after(self.mapping.0.as_ptr().wrapping_add(segment::HEAD_BYTES + self.len));
        self.crc.update(bytes);
        let commit = u64::from(self.crc.clone().finalize()) << 32 | self.len as u64;
        self.mapping.word(segment::COMMIT).store(commit, Release);
    }
}

/// A part of the shard that has its disk space, mapped for writing.
pub(super) struct Mapping(MmapRaw);

impl Mapping {
    pub fn allocate(file: &File, offset: u64, size: usize) -> io::Result<Self> {
        // Past this limit the kernel sends SIGXFSZ, which would end the job.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| offset + size as u64 > limit) {
            return Err(Errno::FBIG.into());
        }
        let allocate = || rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), offset, size as u64);
        match rustix::io::retry_on_intr(allocate) {
            Err(Errno::OPNOTSUPP | Errno::NOSYS) => {
                file.write_all_at(&vec![0; size], offset)?;
                file.sync_data()?; // a network file system reports a full disk only here
            }
            other => other?,
        }
        MmapOptions::new().offset(offset).len(size).map_raw(file).map(Self)
    }

    /// Saves the writer a fault on each page. An older kernel refuses it, which does no harm.
    pub fn populate(&self) {
        // The pages hold nothing of use, so none is worth reading ahead.
        let _ = self.0.advise(Advice::Random);
        let _ = self.0.advise(Advice::PopulateWrite);
    }

    #[inline]
    pub fn word(&self, index: usize) -> &AtomicU64 {
        assert!(index < self.0.len() / 8);
        // SAFETY: the word is inside the mapping, which is page-aligned and lives as long as `self`, and this process
        // reaches it through atomics only.
        unsafe { AtomicU64::from_ptr(self.0.as_mut_ptr().cast::<u64>().add(index)) }
    }
}
