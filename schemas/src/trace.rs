//! One world's records, wherever they are stored.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use crate::file::{FileWriter, SIGNATURE, TraceFile};
use crate::folder::{self, World};
use crate::{End, Entry, Error, FORMAT_VERSION, Group, MAX_RANKS, Rank, Record, Result, Run, jsonl, shard};

/// A trace. The world's records are in memory, and a rank's are read when they are asked for.
pub struct Trace {
    /// The version of the format in which it was stored.
    pub format_version: u32,
    pub run: Run,
    /// In the order of their ids.
    pub groups: Vec<Group>,
    /// What was wrong with the input as a whole. What is wrong with one rank's records is among those.
    pub warnings: Vec<String>,
    store: Store,
}

enum Store {
    File(TraceFile),
    Shards(Box<World>),
    Memory(BTreeMap<Rank, Vec<Entry>>),
}

impl Trace {
    /// Opens a trace file, a folder of shards, one shard or a JSON Lines file, and tells them apart by content.
    ///
    /// `world` chooses among the worlds of a folder, by number or id.
    pub fn open(path: &Path, world: Option<&str>) -> Result<Self> {
        let trace = if path.is_dir() {
            folder::choose(path, folder::worlds(path)?, world)?.into()
        } else {
            let mut file = File::open(path).map_err(Error::reading(path))?;
            // SAFETY: commtrace replaces trace files by renaming and never changes one in place. Of a shard, which
            // does change, only the constant first bytes are looked at.
            let map = unsafe { memmap2::Mmap::map(&file) }.ok().filter(|map| !map.is_empty());
            let mut piped = Vec::new();
            if map.is_none() {
                file.read_to_end(&mut piped).map_err(Error::reading(path))?;
            }
            let bytes = map.as_deref().unwrap_or(&piped);
            if bytes.starts_with(SIGNATURE) {
                let format_version = version_of(path, bytes)?;
                let file = map.map_or_else(|| TraceFile::in_memory(piped), |map| TraceFile::mapped(file, &map));
                Self { format_version, ..Self::from_file(path, file)? }
            } else if bytes.starts_with(shard::MAGIC) {
                folder::choose(path, folder::worlds_of(&[path.to_owned()])?, world)?.into()
            } else {
                jsonl::read(path, bytes)?
            }
        };
        if trace.run.world_size > MAX_RANKS {
            return Err(Error::TooManyRanks { path: path.to_owned(), found: trace.run.world_size.into() });
        }
        Ok(trace)
    }

    /// A trace made of records in memory. A rank without an `end` record has ended in an unknown way.
    pub fn from_records(run: Run, groups: Vec<Group>, ranks: BTreeMap<Rank, Vec<Entry>>) -> Self {
        Self::new(run, groups, Vec::new(), Store::Memory(ranks))
    }

    fn new(run: Run, mut groups: Vec<Group>, warnings: Vec<String>, store: Store) -> Self {
        groups.sort_by_key(|group| group.pg_id);
        Self { format_version: FORMAT_VERSION, run, groups, warnings, store }
    }

    fn from_file(path: &Path, file: TraceFile) -> Result<Self> {
        let (mut run, mut groups, mut warnings) = (None, Vec::new(), Vec::new());
        if !file.has_index {
            warnings
                .push("the file is cut short or its index is damaged; the chunks that are whole were read".to_owned());
        }
        file.read(None, |entry| match entry.record {
            Record::Run(found) => run = Some(found),
            Record::Group(group) => groups.push(group),
            Record::Lost(lost) => warnings.push(format!("the run's description or groups are lost: {}", lost.reason)),
            Record::Note(note) => warnings.push(note.text),
            _ => {}
        });
        let run = run
            .or_else(|| Some(Run { world_size: file.last_rank()?.0.saturating_add(1), ..Run::default() }))
            .ok_or_else(|| Error::not_a_trace(path, "a trace's signature, but not one whole chunk after it"))?;
        Ok(Self::new(run, groups, warnings, Store::File(file)))
    }

    pub fn ranks(&self) -> impl Iterator<Item = Rank> + use<> {
        (0..self.run.world_size).map(Rank)
    }

    /// Gives one rank's records in its own order: a `lost` record stands for each hole, and an `end` record is last.
    pub fn for_each_record(&self, rank: Rank, mut visit: impl FnMut(Entry)) {
        let mut end = None;
        let take = |entry: Entry| if matches!(entry.record, Record::End(_)) { end = Some(entry) } else { visit(entry) };
        match &self.store {
            Store::File(file) => file.read(Some(rank), take),
            Store::Shards(world) => world.read(rank).into_iter().for_each(take),
            Store::Memory(ranks) => ranks.get(&rank).into_iter().flatten().cloned().for_each(take),
        }
        visit(end.unwrap_or_else(|| Entry::untimed(End::unknown("the end of its records is missing"))));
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
        let mut writer = FileWriter::new(out)?;
        writer.write_records(None, &self.world_entries())?;
        for rank in self.ranks() {
            writer.write_records(Some(rank), &self.read_rank(rank))?;
        }
        writer.finish()
    }
}

impl From<World> for Trace {
    fn from(world: World) -> Self {
        Self::new(world.run.clone(), world.groups.clone(), world.warnings.clone(), Store::Shards(Box::new(world)))
    }
}

fn version_of(path: &Path, bytes: &[u8]) -> Result<u32> {
    match rmp_serde::from_slice(&bytes[SIGNATURE.len()..]) {
        Ok(found) if found > FORMAT_VERSION => Err(Error::NewerFormat { path: path.to_owned(), found }),
        Ok(version @ 1..) => Ok(version),
        _ => Err(Error::not_a_trace(path, "a signature without a version")),
    }
}
