//! Appends records to a shard.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;

use super::layout::{BLOCK, MAGIC, header, segment};
use super::liveness::Writer;
use super::segment::{Mapping, Segment};
use super::{Bound, Status, Store};
use crate::stream::{Encoder, OriginalId, RepeatEncoder};
use crate::tally::{Summand, Tally};
use crate::{Counts, FORMAT_VERSION, Rank, Record, Run, ThreadId, credentials};

/// With less room than this, a segment ends at the next point from which a reader could start.
const SLACK: usize = 4 << 10;

/// One rank's open shard. It belongs to the process that created it: a forked child must not append to it.
///
/// After an error the shard is marked as stopped and keeps all that it had. The caller must not append again.
pub struct ShardWriter {
    segment: Segment,
    encoder: RepeatEncoder,
    scratch: Vec<u8>,
    rank: Rank,
    tally: Tally,
    lasting: Lasting,
    status: Status,
    store: Store,
    path: PathBuf,
}

/// An op that has been appended, and can be again without being looked at.
#[derive(Clone, Copy)]
pub struct Repeatable(OriginalId, Summand);

/// The second copies of lasting records.
struct Lasting {
    segment: Segment,
    encoder: Encoder,
    count: u64,
}

impl ShardWriter {
    /// Creates the shard of `rank` in `folder`, with `run` as its first record and no bound. It never replaces a file.
    pub fn create(folder: &Path, run: &Run, rank: Rank) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        Self::create_at(folder.join(super::file_name(run, rank)), run, rank, Bound::NONE)
    }

    /// Creates a shard that keeps within `bound` by dropping its oldest records.
    pub fn create_at(path: PathBuf, run: &Run, rank: Rank, bound: Bound) -> io::Result<Self> {
        let file = File::options().read(true).write(true).create_new(true).open(&path)?;
        Self::start(file, path.clone(), run, rank, bound).inspect_err(|_| drop(fs::remove_file(&path)))
    }

    fn start(file: File, path: PathBuf, run: &Run, rank: Rank, bound: Bound) -> io::Result<Self> {
        let status = Status(Arc::new(Mapping::allocate(&file, 0, BLOCK)?));
        let fields = [(header::VERSION, FORMAT_VERSION.into()), (header::RANK, rank.0.into())];
        for (index, word) in fields.into_iter().chain((header::WRITER..).zip(Writer::this(&file)?.to_words())) {
            status.set(index, word);
        }
        status.beat();
        let store = Store::new(file, status.clone(), bound);
        let first = |magic, newest| {
            let (offset, mapping) = store.take(BLOCK)?;
            let segment = Segment::after(None, offset, mapping);
            segment.publish(magic, &status, newest);
            io::Result::Ok(segment)
        };
        let segment = first(segment::MAGIC_VALUE, header::NEWEST)?;
        store.turn(segment.extent, None);
        let lasting = first(segment::LASTING_MAGIC_VALUE, header::NEWEST_LASTING)?;
        let lasting = Lasting { segment: lasting, encoder: Encoder::default(), count: 0 };
        let (encoder, scratch, tally) = Default::default();
        let mut writer = Self { segment, encoder, scratch, rank, tally, lasting, status, store, path };
        writer.append(None, &run.clone().into())?;
        // Last, so that a reader never finds a shard that does not yet say whose it is.
        for (index, &bytes) in MAGIC.as_chunks().0.iter().enumerate() {
            writer.status.set(index, u64::from_le_bytes(bytes));
        }
        Ok(writer)
    }

    /// Adds a record, without any credentials in it. It survives the process from the moment that this returns.
    #[inline]
    pub fn append(&mut self, t_ns: Option<u64>, record: &Record) -> io::Result<()> {
        if credentials::may_be_in(record) { self.append_stripped(t_ns, record) } else { self.put(t_ns, record) }
    }

    #[cold]
    fn append_stripped(&mut self, t_ns: Option<u64>, record: &Record) -> io::Result<()> {
        let mut record = record.clone();
        credentials::strip(&mut record);
        self.put(t_ns, &record)
    }

    #[inline]
    fn put(&mut self, t_ns: Option<u64>, record: &Record) -> io::Result<()> {
        self.encoder.encode(t_ns, record, &mut self.scratch);
        let (len, room) = (self.scratch.len(), self.segment.room());
        if len > room || (room < SLACK && self.tally.is_clean_before(record)) {
            self.turn_for(t_ns, record).inspect_err(|error| self.stop(error))?;
        }
        if record.is_lasting() {
            self.keep(t_ns, record).inspect_err(|error| self.stop(error))?;
        }
        self.segment.commit(&self.scratch);
        self.tally.observe_at(t_ns, record);
        Ok(())
    }

    /// For an op that has just been appended.
    pub fn repeatable(&mut self, record: &Record) -> Option<Repeatable> {
        let Record::Op(op) = record else { return None };
        Some(Repeatable(self.encoder.original_of(record)?, self.tally.summand(op)?))
    }

    /// Appends that op with another `seq`, and says whether it could. If not, [`Self::append`] can.
    #[inline]
    pub fn repeat(&mut self, t_ns: u64, Repeatable(original, summand): &Repeatable, seq: u64) -> bool {
        let numbers = self.is_brief().then(|| self.encoder.repeat(Some(t_ns), *original, seq)).flatten();
        numbers.is_some_and(|numbers| {
            self.segment.commit(numbers.bytes());
            self.tally.observe_briefly(t_ns, Some(summand));
            true
        })
    }

    /// The same for a `return` from calls that have not failed.
    #[inline]
    pub fn come_back(&mut self, t_ns: u64, thread: ThreadId) -> bool {
        self.is_brief() && {
            self.segment.commit(self.encoder.come_back(Some(t_ns), thread).bytes());
            self.tally.observe_briefly(t_ns, None);
            true
        }
    }

    #[inline]
    fn is_brief(&self) -> bool {
        self.segment.room() >= SLACK && self.tally.is_settled()
    }

    /// Counts a record that is left out. What is appended after it can be read only after a [`Self::restart`].
    pub fn skip(&mut self, t_ns: Option<u64>, record: &Record) {
        self.tally.observe_at(t_ns, record);
    }

    /// Drops all but the lasting records. What follows begins in the step with the number `step`.
    pub fn restart(&mut self, step: u64) -> io::Result<()> {
        let counts = Counts { steps: step, ..self.tally.counts() };
        let turned = self.turn(counts, 0, segment::DETACHED);
        turned.and_then(|()| self.store.drop_before(self.segment.extent.ordinal)).inspect_err(|error| self.stop(error))
    }

    /// Takes back the last step that `source` has ended, so that a later mark can end it.
    pub fn reopen_step(&mut self, source: crate::StepSource) {
        self.tally.reopen_step(source);
    }

    /// The totals of all that was appended or skipped.
    pub fn tally(&self) -> &Tally {
        &self.tally
    }

    pub fn status(&self) -> &Status {
        &self.status
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Starts a segment with room for a record, and encodes the record for it.
    #[cold]
    fn turn_for(&mut self, t_ns: Option<u64>, record: &Record) -> io::Result<()> {
        self.scratch.clear();
        Encoder::default().encode(t_ns, record, &mut self.scratch);
        self.turn(self.tally.counts(), self.scratch.len(), 0)?;
        self.encoder.encode(t_ns, record, &mut self.scratch);
        Ok(())
    }

    fn turn(&mut self, counts: Counts, room: usize, flags: u64) -> io::Result<()> {
        self.encoder.reset();
        self.encoder.encode(None, &counts.into(), &mut self.scratch);
        // A rank with very many groups or peers would otherwise write little but counts.
        let size = (segment::HEAD_BYTES + 4 * self.scratch.len() + room).next_multiple_of(BLOCK);
        let (offset, mapping) = self.store.take(size)?;
        let mut next = Segment::after(Some(self.segment.extent), offset, mapping);
        next.mapping.word(segment::LASTING_BEFORE).store(self.lasting.count, Relaxed);
        next.flag(segment::COUNTED | flags);
        next.commit(&self.scratch);
        next.publish(segment::MAGIC_VALUE, &self.status, header::NEWEST);
        let full = std::mem::replace(&mut self.segment, next);
        self.store.turn(self.segment.extent, Some(full.mapping));
        Ok(())
    }

    /// Writes the second copy of a lasting record.
    #[cold]
    fn keep(&mut self, t_ns: Option<u64>, record: &Record) -> io::Result<()> {
        if let Record::Group(group) = record {
            self.tally.join(group, self.rank);
        }
        let (Lasting { segment, encoder, count }, mut bytes) = (&mut self.lasting, Vec::new());
        encoder.encode(t_ns, record, &mut bytes);
        if bytes.len() > segment.room() {
            (*encoder, bytes) = Default::default();
            encoder.encode(t_ns, record, &mut bytes);
            let (offset, mapping) = self.store.take((segment::HEAD_BYTES + bytes.len()).next_multiple_of(BLOCK))?;
            *segment = Segment::after(Some(segment.extent), offset, mapping);
            segment.publish(segment::LASTING_MAGIC_VALUE, &self.status, header::NEWEST_LASTING);
        }
        segment.commit(&bytes);
        *count += 1;
        self.segment.flag(segment::LASTING);
        Ok(())
    }

    fn stop(&self, error: &io::Error) {
        self.status.set_stopped(errno_of(error));
    }
}

/// The `errno` that stands for an error in a shard's header.
pub fn errno_of(error: &io::Error) -> i32 {
    let fallback = if error.kind() == io::ErrorKind::FileTooLarge { Errno::FBIG } else { Errno::IO };
    error.raw_os_error().unwrap_or(fallback.raw_os_error())
}
