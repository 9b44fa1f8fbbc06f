//! Reads a shard, which its rank may still be writing, and works out how the rank ended.

mod ending;
mod segments;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ending::Ending;
use rustc_hash::FxHashMap;
use segments::{Segments, first_kept, read_piece};

use super::layout::header;
use super::liveness::{Liveness, Writer};
use super::votes::{Vote, has_magic, read_header, write_word};
use super::{StatusView, now_ns};
use crate::decode::{PlainReader, RawGroup, find_groups, first_run};
use crate::sink::Sink;
use crate::store::{Piece, Reading, Stretch};
use crate::{Entry, Error, FORMAT_VERSION, Rank, Result, Run};

/// A writer that is out of sight counts as alive if its heartbeat is younger than this.
const FRESH_NS: u64 = 5_000_000_000;
/// Of a large ring that turns, the oldest one in so many segments are left to the writer, who is about to drop them.
const HEAD_START: usize = 8;

/// What a shard says without any of its records being read.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub rank: Rank,
    pub(crate) version: u32,
    pub status: StatusView,
    writer: Writer,
    liveness: Liveness,
    /// Whether it is a copy of a spool that may have more.
    may_lag: bool,
}

impl Header {
    pub fn read(path: &Path) -> Result<Self> {
        Self::read_from(&File::open(path).map_err(Error::reading(path))?, path)
    }

    fn read_from(file: &File, path: &Path) -> Result<Self> {
        let read = || match read_header(file) {
            Ok((words, Vote::Agreed | Vote::Unopposed)) if has_magic(&words) => Ok(words),
            _ => Err(Error::not_a_trace(path, "a file without a shard's header, or with a damaged one")),
        };
        let words = read()?;
        if words[header::VERSION] > FORMAT_VERSION.into() {
            return Err(Error::NewerFormat { path: path.to_owned(), found: words[header::VERSION] as u32 });
        }
        let writer = Writer::from_words(std::array::from_fn(|index| words[header::WRITER + index]));
        let liveness = if words[header::GONE_NS] != 0 { Liveness::Gone } else { writer.liveness(file) };
        // Read again, for whatever a writer that has just gone did last.
        let words = read()?;
        let (rank, status) = (Rank(words[header::RANK] as u32), StatusView::from_header(&words));
        Ok(Self {
            rank,
            version: words[header::VERSION] as u32,
            status,
            writer,
            liveness,
            may_lag: words[header::COPIED_NS] != 0,
        })
    }

    fn is_alive(&self, now_ns: u64) -> bool {
        let is_fresh = now_ns.saturating_sub(self.status.heartbeat_ns) < FRESH_NS;
        self.liveness == Liveness::Alive || (self.liveness == Liveness::OutOfSight && is_fresh)
    }

    /// The writer's process id, if it is running on this host now.
    pub fn live_pid(&self) -> Option<u32> {
        (self.liveness == Liveness::Alive).then_some(self.writer.pid as u32)
    }
}

/// Notes in a shard that its writer no longer exists, if that can be seen from here, and says whether it is so.
///
/// Only the writer's own host can tell a killed rank from a stale copy. The note lets any other host tell too.
pub fn seal_if_gone(path: &Path) -> io::Result<bool> {
    let header = Header::read(path).map_err(io::Error::other)?;
    if header.liveness == Liveness::Gone && header.status.gone_ns.is_none() {
        write_word(&File::options().write(true).open(path)?, header::GONE_NS, now_ns())?;
    }
    Ok(header.liveness == Liveness::Gone)
}

/// A shard as it stood when it was opened. What its rank appends later is left out.
///
/// It keeps no file open and nothing mapped, since a folder may hold thousands.
pub struct Shard {
    pub path: PathBuf,
    pub header: Header,
    opened_ns: u64,
    segments: Segments,
    /// The records of a small ring that turns while it is read, by their segments' ordinals.
    held: Option<(Stretch, FxHashMap<u64, Vec<u8>>)>,
}

impl Shard {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(Error::reading(path))?;
        let header = Header::read_from(&file, path)?;
        let segments = Segments::find(&file, header.liveness == Liveness::Alive).map_err(Error::reading(path))?;
        Ok(Self { path: path.to_owned(), header, opened_ns: now_ns(), segments, held: None })
    }

    /// Whether its writer was running when it was opened.
    pub fn is_alive(&self) -> bool {
        self.header.is_alive(self.opened_ns)
    }

    pub(crate) fn set_silence(&mut self, silence: Duration) {
        if self.header.liveness == Liveness::OutOfSight {
            self.opened_ns = self.header.status.heartbeat_ns.saturating_add(silence.as_nanos() as u64);
        }
    }

    /// The rank in its name, if that still ends as its writer made it.
    pub(crate) fn named_rank(&self) -> Option<Rank> {
        let stem = self.path.file_stem()?.to_str()?.strip_suffix(&format!("-pid{}", self.header.writer.pid))?;
        stem.rsplit_once("-rank")?.1.parse().ok().map(Rank)
    }

    /// Gives its `group` records in their order, and returns its `run`.
    pub(crate) fn definitions(&self, mut visit: impl FnMut(RawGroup<'_>)) -> Option<Run> {
        let (file, mut bytes, mut run) = (File::open(&self.path).ok()?, Vec::new(), None);
        let mut read_whole = |pieces: &[Piece]| {
            let whole = pieces.iter().filter(|piece| {
                let is_whole = read_piece(&file, piece, &mut bytes);
                if is_whole {
                    run = (piece.ordinal == 0).then(|| first_run(&bytes)).flatten().or(run.take());
                    find_groups(&bytes, &mut visit);
                }
                is_whole
            });
            whole.count() == pieces.len().max(1)
        };
        let copies = &self.segments.copies;
        if copies.first().is_none_or(|first| first.ordinal != 0) || !read_whole(copies) {
            read_whole(&self.segments.with_lasting(&file));
        }
        run
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.segments.bytes()
    }

    /// A reader of the tail needs the lasting records instead. A shard without copies of them can only be read whole.
    pub(crate) fn skippable_bytes(&self) -> u64 {
        let lasting = self.segments.copies.iter().map(|piece| u64::from(piece.len)).reduce(u64::saturating_add);
        lasting.map_or(0, |lasting| self.bytes().saturating_sub(lasting))
    }

    pub(crate) fn has_dropped(&self) -> bool {
        let oldest_held = self.held.as_ref().and_then(|(stretch, _)| stretch.pieces.first());
        self.segments.first > 0 || oldest_held.is_some_and(|piece| piece.ordinal > 0)
    }

    /// Whether its rank may drop the oldest segments as they are read. One that has not yet may be just about to.
    fn may_turn(&self) -> bool {
        self.header.is_alive(self.opened_ns) && self.header.status.stuck_since_ns.is_none()
    }

    /// Copies its records, if its rank may overwrite them and they take no more than `room`.
    pub(crate) fn hold_if_turning(&mut self, room: u64) {
        let Some(file) = (self.may_turn() && self.bytes() <= room).then(|| File::open(&self.path).ok()).flatten()
        else {
            return;
        };
        let (mut stretch, mut held) = (self.segments.stretch(&file, u64::MAX), FxHashMap::default());
        for piece in stretch.pieces.iter().rev() {
            let mut bytes = Vec::new();
            if read_piece(&file, piece, &mut bytes) {
                held.insert(piece.ordinal, bytes);
            }
        }
        let first = first_kept(&file);
        let overtaken = stretch.pieces.iter().rposition(|it| it.ordinal < first && !held.contains_key(&it.ordinal));
        if let Some(last) = overtaken.filter(|last| last + 1 < stretch.pieces.len()) {
            stretch.start_at(last + 1);
        }
        self.held = Some((stretch, held));
    }

    pub(crate) fn stretch(&self, bytes: u64) -> Stretch {
        if let Some((stretch, _)) = self.held.as_ref().filter(|_| self.has_dropped() || bytes >= self.bytes()) {
            return stretch.clone();
        }
        let mut stretch = File::open(&self.path).map(|file| self.segments.stretch(&file, bytes)).unwrap_or_default();
        if self.has_dropped() && self.may_turn() && !stretch.is_tail {
            stretch.start_at(stretch.pieces.len() / HEAD_START);
        }
        stretch
    }

    /// Gives the rank's own records, with a `lost` record for each hole, and after the last part one `end` record.
    pub(crate) fn read(&self, reading: Reading<'_>, sink: &mut impl Sink) {
        let mut ending = Ending::new(sink);
        match File::open(&self.path) {
            Ok(file) => self.read_from(&file, reading, &mut ending),
            Err(error) => ending.entry(Entry::lost(format!("its shard cannot be read: {error}"))),
        }
        ending.conclude(self);
    }

    fn read_from(&self, file: &File, Reading { stretch, stacks, on_piece }: Reading<'_>, sink: &mut impl Sink) {
        let (mut buffer, mut reader) = (Vec::new(), PlainReader::new(stacks, false));
        let mut left = stretch.pieces.first().map_or(0, |piece| piece.lasting_before);
        for (ordinal, copies) in (0..).zip(&self.segments.copies) {
            if left == 0 || copies.ordinal != ordinal || !read_piece(file, copies, &mut buffer) {
                break;
            }
            reader.read(&buffer, &mut left, sink);
        }
        if left > 0 {
            sink.entry(Entry::lost("the lasting records of its shard are damaged"));
        }
        for (piece, missing) in stretch.with_gaps() {
            if let Some(missing) = missing {
                sink.entry(Entry::lost(format!("segment {missing} of its shard is missing")));
            }
            let held = self.held.as_ref().and_then(|(_, held)| held.get(&piece.ordinal));
            match held.or_else(|| read_piece(file, piece, &mut buffer).then_some(&buffer)) {
                Some(bytes) => reader.read(bytes, &mut { u64::MAX }, sink),
                None if piece.ordinal < first_kept(file) => sink.entry(Entry::lost(
                    "the job overwrote them while they were read; read a copy of the folder, or raise --max-size",
                )),
                None => sink.entry(Entry::lost(format!("segment {} of its shard fails its checksum", piece.ordinal))),
            }
            on_piece(piece.len.into());
        }
    }
}
