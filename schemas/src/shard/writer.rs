//! Appends records to a shard.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::layout::{BLOCK, MAGIC, header, segment};
use super::liveness::Writer;
use super::{EXTENSION, Status};
use crate::stream::Encoder;
use crate::{FORMAT_VERSION, Rank, Record, Run};

/// The size of a segment, unless one record needs more.
const SEGMENT_BYTES: usize = 4 * BLOCK;

/// One rank's open shard. It belongs to the process that created it: a forked child must not append to it.
pub struct ShardWriter {
    file: File,
    path: PathBuf,
    file_len: u64,
    status: Status,
    segment: Segment,
    encoder: Encoder,
    scratch: Vec<u8>,
}

impl ShardWriter {
    /// Creates the shard of `rank` in `folder`, with `run` as its first record. It never replaces a file.
    pub fn create(folder: &Path, run: &Run, rank: Rank) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let world: String = run.world.chars().filter(char::is_ascii_alphanumeric).take(32).collect();
        let path = folder.join(format!("{world}-rank{rank}-pid{}.{EXTENSION}", std::process::id()));
        let file = File::options().read(true).write(true).create_new(true).open(&path)?;
        Self::start(file, path.clone(), run, rank).inspect_err(|_| drop(fs::remove_file(&path)))
    }

    fn start(file: File, path: PathBuf, run: &Run, rank: Rank) -> io::Result<Self> {
        let status = Status(Arc::new(Mapping::allocate(&file, 0, BLOCK)?));
        let fields = [(header::VERSION, FORMAT_VERSION.into()), (header::RANK, rank.0.into())];
        for (index, word) in fields.into_iter().chain((header::WRITER..).zip(Writer::this(&file)?.to_words())) {
            status.0.word(index).store(word, Relaxed);
        }
        status.beat();
        let segment = Segment::allocate(&file, BLOCK as u64, SEGMENT_BYTES, 0)?;
        let file_len = (BLOCK + SEGMENT_BYTES) as u64;
        let mut writer =
            Self { file, path, file_len, status, segment, encoder: Encoder::default(), scratch: Vec::new() };
        writer.append(None, &run.clone().into())?;
        // Last, so that a reader never finds a shard that does not yet say whose it is.
        for (index, &bytes) in MAGIC.as_chunks().0.iter().enumerate() {
            writer.status.0.word(index).store(u64::from_le_bytes(bytes), Release);
        }
        Ok(writer)
    }

    /// Adds a record, which survives the process from the moment that this returns.
    ///
    /// After an error the shard is marked as stopped and keeps all that it had. The caller must not append again.
    pub fn append(&mut self, t_ns: Option<u64>, record: &Record) -> io::Result<()> {
        self.scratch.clear();
        self.encoder.encode(t_ns, record, &mut self.scratch);
        if self.scratch.len() > self.segment.room() {
            self.encoder = Encoder::default();
            self.scratch.clear();
            self.encoder.encode(t_ns, record, &mut self.scratch);
            self.next_segment().inspect_err(|error| {
                self.status.set_stopped(error.raw_os_error().unwrap_or(Errno::IO.raw_os_error()));
            })?;
        }
        self.segment.commit(&self.scratch, record.is_lasting());
        Ok(())
    }

    pub fn status(&self) -> &Status {
        &self.status
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn next_segment(&mut self) -> io::Result<()> {
        let size = (segment::HEAD_BYTES + self.scratch.len()).next_multiple_of(SEGMENT_BYTES);
        let ordinal = self.segment.mapping.word(segment::ORDINAL).load(Relaxed) + 1;
        self.segment = Segment::allocate(&self.file, self.file_len, size, ordinal)?;
        self.file_len += size as u64;
        Ok(())
    }
}

struct Segment {
    mapping: Mapping,
    len: usize,
    crc: crc32fast::Hasher,
}

impl Segment {
    fn allocate(file: &File, offset: u64, size: usize, ordinal: u64) -> io::Result<Self> {
        let mapping = Mapping::allocate(file, offset, size)?;
        // One call now saves a page fault in every hundredth op. An older kernel refuses it, which does no harm.
        let _ = mapping.0.advise(Advice::PopulateWrite);
        mapping.word(segment::SIZE).store(size as u64, Relaxed);
        mapping.word(segment::ORDINAL).store(ordinal, Relaxed);
        mapping.word(segment::MAGIC).store(segment::MAGIC_VALUE, Release);
        Ok(Self { mapping, len: 0, crc: crc32fast::Hasher::new() })
    }

    fn room(&self) -> usize {
        self.mapping.0.len() - segment::HEAD_BYTES - self.len
    }

    fn commit(&mut self, bytes: &[u8], lasting: bool) {
        assert!(bytes.len() <= self.room());
        // SAFETY: the range is inside the mapping, as just asserted, and no reference to it exists.
        unsafe {
            self.mapping.0.as_mut_ptr().add(segment::HEAD_BYTES + self.len).copy_from(bytes.as_ptr(), bytes.len())
        };
        self.len += bytes.len();
        self.crc.update(bytes);
        if lasting {
            self.mapping.word(segment::FLAGS).store(segment::LASTING, Relaxed);
        }
        let commit = u64::from(self.crc.clone().finalize()) << 32 | self.len as u64;
        self.mapping.word(segment::COMMIT).store(commit, Release);
    }
}

/// A part of the shard that has its disk space, mapped for writing.
pub(super) struct Mapping(MmapRaw);

impl Mapping {
    fn allocate(file: &File, offset: u64, size: usize) -> io::Result<Self> {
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

    pub fn word(&self, index: usize) -> &AtomicU64 {
        assert!(index < self.0.len() / 8);
        // SAFETY: the word is inside the mapping, which is page-aligned and lives as long as `self`, and this process
        // reaches it through atomics only.
        unsafe { AtomicU64::from_ptr(self.0.as_mut_ptr().cast::<u64>().add(index)) }
    }
}
