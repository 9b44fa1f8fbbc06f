//! One world's records, wherever they are stored.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use memmap2::Mmap;
use memmap2::UncheckedAdvice::DontNeed;

use crate::file::{self, SIGNATURE, TraceFile};
use crate::folder::{self, World};
use crate::rows::RowReader;
use crate::sink::{Finisher, Records, Rows, Sink};
use crate::stacks::Stacks;
use crate::store::{Reading, Store};
use crate::{
    End, Entry, Error, FORMAT_VERSION, Frame, Group, PgId, Rank, Record, Result, Run, StackId, Written, credentials,
    jsonl, limits, shard,
};

/// A trace. The world's records are in memory, and a rank's are read when they are asked for.
pub struct Trace {
    /// The version of the format in which it was stored.
    pub format_version: u32,
    pub run: Run,
    /// In the order of their ids.
    pub groups: Vec<Group>,
    /// What was wrong with the input as a whole. What is wrong with one rank's records is among those.
    pub warnings: Vec<String>,
    /// How many of [`Self::stored_bytes`] have been read, for whoever shows progress.
    pub bytes_read: Arc<AtomicU64>,
    pub(crate) store: Arc<Store>,
    stacks: Arc<Stacks>,
    is_cleaned: bool,
}

impl Trace {
    /// Opens a trace file, a folder of shards, one shard or a JSON Lines file, and tells them apart by content.
    ///
    /// `world` chooses among the worlds of a folder, by number or id.
    pub fn open(path: &Path, world: Option<&str>) -> Result<Self> {
        let trace: Self = if path.is_dir() {
            folder::choose(path, folder::worlds(path)?, world)?
        } else {
            let mut file = File::open(path).map_err(Error::reading(path))?;
            // SAFETY: commtrace replaces trace files by renaming and never changes one in place. Of a shard, which
            // does change, only the constant first bytes are looked at.
            let map = unsafe { Mmap::map(&file) }.ok().filter(|map| !map.is_empty());
            let mut piped = Vec::new();
            if map.is_none() {
                file.read_to_end(&mut piped).map_err(Error::reading(path))?;
            }
            let bytes = map.as_deref().unwrap_or(&piped);
            if bytes.starts_with(SIGNATURE) {
                let version = version_of(path, bytes)?;
                let file = match map {
                    Some(map) => TraceFile::mapped(file, &map, version),
                    None => TraceFile::in_memory(piped, version),
                };
                Self::from_file(path, file)?
            } else if bytes.starts_with(shard::MAGIC) {
                folder::choose(path, folder::worlds_of(&[path.to_owned()])?, world)?
            } else {
                jsonl::read(path, bytes, |read| {
                    // SAFETY: the mapping is shared and only read, so a page that is dropped comes back as it was.
                    let release = |map: &Mmap| unsafe { map.unchecked_advise_range(DontNeed, read.start, read.len()) };
                    let _ = map.as_ref().map(release);
                })?
            }
        };
        trace.within_bounds(path)
    }

    /// Refuses a trace with too many ranks. `path` names it in the error.
    pub fn within_bounds(self, path: &Path) -> Result<Self> {
        limits::check_ranks(self.run.world_size).map_err(Error::too_large(path))?;
        Ok(self)
    }

    /// A trace made of records in memory. A rank without an `end` record has ended in an unknown way.
    pub fn from_records(run: Run, groups: Vec<Group>, ranks: BTreeMap<Rank, Vec<Entry>>) -> Self {
        let ranks = ranks.into_iter().map(|(rank, entries)| (rank, entries.into_iter().collect())).collect();
        Self::new(run, groups, Vec::new(), Store::Memory { ranks, is_finished_by_default: false })
    }

    /// A trace whose ranks' records are made whenever they are read.
    pub fn from_fn(run: Run, groups: Vec<Group>, make: impl Fn(Rank) -> Vec<Entry> + Send + Sync + 'static) -> Self {
        Self::streamed(run, groups, move |rank, visit| make(rank).into_iter().for_each(visit))
    }

    /// As [`Self::from_fn`], for ranks too long to hold at once.
    pub fn streamed(
        run: Run,
        groups: Vec<Group>,
        make: impl Fn(Rank, &mut dyn FnMut(Entry)) + Send + Sync + 'static,
    ) -> Self {
        Self::new(run, groups, Vec::new(), Store::Made(Box::new(make)))
    }

    /// Whether these are the first bytes of a trace file.
    pub fn is_signed(head: &[u8]) -> bool {
        head.starts_with(SIGNATURE)
    }

    /// A trace file or JSON Lines that is in memory, as one from an archive is. `path` names it in errors.
    pub fn from_memory(path: &Path, bytes: Vec<u8>) -> Result<Self> {
        if !bytes.starts_with(SIGNATURE) {
            return jsonl::read(path, &bytes, drop)?.within_bounds(path);
        }
        let version = version_of(path, &bytes)?;
        Self::from_file(path, TraceFile::in_memory(bytes, version))?.within_bounds(path)
    }

    /// What [`Self::write`] wrote.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        Self::from_file(Path::new("memory"), TraceFile::in_memory(bytes, FORMAT_VERSION))
    }

    pub(crate) fn new(run: Run, mut groups: Vec<Group>, warnings: Vec<String>, store: Store) -> Self {
        groups.sort_by_key(|group| group.pg_id);
        Self {
            format_version: FORMAT_VERSION,
            run,
            groups,
            warnings,
            bytes_read: Arc::default(),
            store: Arc::new(store),
            stacks: Arc::default(),
            is_cleaned: false,
        }
    }

    fn from_file(path: &Path, file: TraceFile) -> Result<Self> {
        let (mut run, mut groups, mut warnings) = (None, Vec::new(), Vec::new());
        if !file.has_index {
            warnings
                .push("the file is cut short or its index is damaged; the chunks that are whole were read".to_owned());
        }
        let all = file.stretch(None, u64::MAX);
        let reading = Reading { stretch: &all, stacks: &Stacks::default(), on_piece: &|_| {} };
        let mut take = |entry: Entry| match entry.record {
            Record::Run(found) => run = Some(found),
            Record::Group(group) => groups.push(group),
            Record::Lost(lost) => warnings.push(format!("the run's description or groups are lost: {}", lost.reason)),
            Record::Note(note) => warnings.push(note.text),
            _ => {}
        };
        file.read(None, reading, &mut Records::new(&mut take));
        let run = run
            .or_else(|| Some(Run { world_size: file.last_rank()?.0.saturating_add(1), ..Run::default() }))
            .ok_or_else(|| Error::not_a_trace(path, "a trace's signature, but not one whole chunk after it"))?;
        Ok(Self { format_version: file.version, ..Self::new(run, groups, warnings, Store::File(file)) })
    }

    pub fn ranks(&self) -> impl Iterator<Item = Rank> + use<> {
        (0..self.run.world_size).map(Rank)
    }

    pub fn group(&self, pg_id: PgId) -> Option<&Group> {
        self.groups.binary_search_by_key(&pg_id, |group| group.pg_id).ok().map(|at| &self.groups[at])
    }

    /// The trace as a job's readers take it. No record has [`credentials`] in it, whatever is stored, and a rank whose
    /// recording was limited to some steps has finished.
    pub fn cleaned(&self) -> Self {
        let mut run = self.run.clone();
        credentials::strip_run(&mut run);
        Self {
            format_version: self.format_version,
            run,
            groups: self.groups.clone(),
            warnings: self.warnings.clone(),
            bytes_read: Arc::clone(&self.bytes_read),
            store: Arc::clone(&self.store),
            stacks: Arc::clone(&self.stacks),
            is_cleaned: true,
        }
    }

    /// The trace as it is stored, for a pass that nobody's progress counts.
    pub(crate) fn unwatched(&self) -> Self {
        Self { bytes_read: Arc::default(), is_cleaned: false, ..self.cleaned() }
    }

    /// Whether any rank's oldest records may be gone. It is told without reading any from a disk.
    pub fn may_begin_late(&self) -> bool {
        self.ranks().any(|rank| self.store.may_begin_late(rank))
    }

    /// About how many bytes its ranks' records take where they are stored.
    pub fn stored_bytes(&self) -> u64 {
        self.ranks().map(|rank| self.store.bytes(rank)).sum()
    }

    /// About how many bytes of its longest rank a reader of its tail could pass over.
    pub fn skippable_bytes(&self) -> u64 {
        self.ranks().map(|rank| self.store.skippable_bytes(rank)).max().unwrap_or(0)
    }

    /// Whether all that a rank's records say is why there are none. Those of a large rank are not read to tell.
    pub fn is_silent(&self, rank: Rank) -> bool {
        let mut is_silent = self.store.bytes(rank) <= 64 << 10;
        if is_silent {
            self.for_each_record(rank, |Entry { record, .. }| {
                is_silent &= matches!(record, Record::End(_) | Record::Note(_) | Record::Lost(_) | Record::Counts(_));
            });
        }
        is_silent
    }

    /// Gives one rank's records in its own order: a `lost` record stands for each hole, and an `end` record is last.
    pub fn for_each_record(&self, rank: Rank, mut visit: impl FnMut(Entry)) {
        self.read_records(rank, &mut visit);
    }

    /// It is not generic, so that the decoders are compiled once and not for each caller.
    fn read_records(&self, rank: Rank, visit: &mut dyn FnMut(Entry)) {
        let mut finisher = Finisher::new(self.is_cleaned);
        self.read(rank, u64::MAX, &mut Records::new(&mut |entry| finisher.pass(entry, &mut *visit)));
        visit(finisher.end());
    }

    /// Gives what [`Self::for_each_record`] gives, with calls and outcomes as rows. It is many times as fast.
    pub fn read_rows(&self, rank: Rank, reader: &mut impl RowReader) {
        self.read_last_rows(rank, u64::MAX, reader);
    }

    /// The same from a checkpoint before the rank's last `bytes`, if it has one, which is what it returns.
    pub fn read_last_rows(&self, rank: Rank, bytes: u64, reader: &mut impl RowReader) -> bool {
        let mut rows = Rows::new(reader, &self.stacks, Finisher::new(self.is_cleaned));
        let is_tail = self.read(rank, bytes, &mut rows);
        rows.finish();
        is_tail
    }

    /// How a rank of the [cleaned](Self::cleaned) trace ended, from its last records.
    pub fn end_of(&self, rank: Rank) -> End {
        let mut last = LastEnd(End::default());
        let mut rows = Rows::new(&mut last, &self.stacks, Finisher::new(true));
        self.read(rank, 1, &mut rows);
        rows.finish();
        last.0
    }

    fn read(&self, rank: Rank, bytes: u64, sink: &mut impl Sink) -> bool {
        let (stretch, on_piece) =
            (&self.store.stretch(rank, bytes), &|bytes| _ = self.bytes_read.fetch_add(bytes, Relaxed));
        self.store.read(rank, Reading { stretch, stacks: &self.stacks, on_piece }, sink);
        stretch.is_tail
    }

    /// All that [`Self::for_each_record`] gives, at once.
    pub fn read_rank(&self, rank: Rank) -> Vec<Entry> {
        let mut entries = Vec::new();
        self.for_each_record(rank, |entry| entries.push(entry));
        entries
    }

    /// The records that belong to no rank.
    pub fn world_entries(&self) -> Vec<Entry> {
        let groups = self.groups.iter().cloned().map(Entry::untimed);
        std::iter::once(Entry::untimed(self.run.clone())).chain(groups).collect()
    }

    /// Writes it as one trace file. For a folder of shards, this is the merge.
    pub fn write(&self, out: impl Write) -> io::Result<()> {
        self.write_counting(out).map(drop)
    }

    /// As [`Self::write`], and says what it found.
    pub fn write_counting(&self, out: impl Write) -> io::Result<Written> {
        file::write(self, out)
    }
}

struct LastEnd(End);

impl RowReader for LastEnd {
    type Template = ();

    fn template(&mut self, _: &Record) {}

    fn row(&mut self, (): (), _: Option<u64>, _: &[u64]) {}

    fn stack(&mut self, _: StackId, _: &Arc<[Frame]>) {}

    fn record(&mut self, entry: Entry) {
        if let Record::End(end) = entry.record {
            self.0 = end;
        }
    }
}

impl From<World> for Trace {
    fn from(world: World) -> Self {
        let groups = world.groups().cloned().collect();
        let format_version = world.shards().map(|shard| shard.header.version).min().unwrap_or(FORMAT_VERSION);
        let (run, warnings) = (world.run.clone(), world.warnings.clone());
        Self { format_version, ..Self::new(run, groups, warnings, Store::Shards(Box::new(world))) }
    }
}

fn version_of(path: &Path, bytes: &[u8]) -> Result<u32> {
    match rmp_serde::from_slice(&bytes[SIGNATURE.len()..]) {
        Ok(found) if found > FORMAT_VERSION => Err(Error::NewerFormat { path: path.to_owned(), found }),
        Ok(version @ 1..) => Ok(version),
        _ => Err(Error::not_a_trace(path, "a signature without a version")),
    }
}
