//! Reads a shard, which its rank may still be writing, and works out how the rank ended.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::layout::{BLOCK, HEADER_WORDS, MAGIC, header, segment};
use super::liveness::{Liveness, Writer};
use super::{StatusView, now_ns};
use crate::{End, EndState, Entry, Error, FORMAT_VERSION, Rank, Record, Result, stream};

/// A writer that is out of sight counts as alive if its heartbeat is younger than this.
const FRESH_NS: u64 = 5_000_000_000;

/// What a shard says without any of its records being read.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub rank: Rank,
    pub status: StatusView,
    writer: Writer,
    liveness: Liveness,
}

impl Header {
    pub fn read(path: &Path) -> Result<Self> {
        Self::read_from(&File::open(path).map_err(Error::reading(path))?, path)
    }

    fn read_from(file: &File, path: &Path) -> Result<Self> {
        let read = || {
            let words = read_words::<HEADER_WORDS>(file, 0).ok();
            let has_magic = |words: &[u64; HEADER_WORDS]| words[..2].iter().flat_map(|w| w.to_le_bytes()).eq(*MAGIC);
            words.filter(has_magic).ok_or_else(|| Error::not_a_trace(path, "a file without a shard's header"))
        };
        let words = read()?;
        if words[header::VERSION] > FORMAT_VERSION.into() {
            return Err(Error::NewerFormat { path: path.to_owned(), found: words[header::VERSION] as u32 });
        }
        let writer = Writer::from_words(std::array::from_fn(|index| words[header::WRITER + index]));
        let liveness = if words[header::GONE_NS] != 0 { Liveness::Gone } else { writer.liveness(file) };
        // Read again, for whatever a writer that has just gone did last.
        Ok(Self { rank: Rank(words[header::RANK] as u32), status: StatusView::from_header(&read()?), writer, liveness })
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
        File::options().write(true).open(path)?.write_all_at(&now_ns().to_le_bytes(), header::GONE_NS as u64 * 8)?;
    }
    Ok(header.liveness == Liveness::Gone)
}

/// A shard as it stood when it was opened. What its rank appends later is left out.
pub struct Shard {
    pub path: PathBuf,
    pub header: Header,
    opened_ns: u64,
    segments: Vec<Segment>,
    cut_short: bool,
}

struct Segment {
    offset: u64,
    ordinal: u64,
    lasting: bool,
    len: usize,
    crc: u32,
}

impl Shard {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(Error::reading(path))?;
        let header = Header::read_from(&file, path)?;
        let file_len = file.metadata().map_err(Error::reading(path))?.len();
        let (mut segments, mut offset) = (Vec::new(), BLOCK as u64);
        // The head of a later segment is read first: once it exists, the one before it is complete.
        let mut offsets = Vec::new();
        while let Ok(head) = read_words::<{ segment::WORDS }>(&file, offset) {
            let size = head[segment::SIZE];
            let whole = head[segment::MAGIC] == segment::MAGIC_VALUE && size > 0 && size.is_multiple_of(BLOCK as u64);
            offsets.extend(whole.then_some(offset));
            offset = offset.saturating_add(if whole { size } else { BLOCK as u64 });
        }
        for &offset in offsets.iter().rev() {
            let head = read_words::<{ segment::WORDS }>(&file, offset).map_err(Error::reading(path))?;
            segments.push(Segment {
                offset: offset + segment::HEAD_BYTES as u64,
                ordinal: head[segment::ORDINAL],
                lasting: head[segment::FLAGS] & segment::LASTING != 0,
                len: (head[segment::COMMIT] as u32 as u64).min(file_len) as usize,
                crc: (head[segment::COMMIT] >> 32) as u32,
            });
        }
        segments.sort_by_key(|segment| segment.ordinal);
        let cut_short =
            header.liveness != Liveness::Alive && offset != file_len && header.status.stopped_errno.is_none();
        Ok(Self { path: path.to_owned(), header, opened_ns: now_ns(), segments, cut_short })
    }

    /// The records that later ones lean on. A group that was written again is there once, as it was written last.
    pub fn read_lasting(&self) -> Vec<Entry> {
        let mut entries = self.read_segments(|segment| segment.lasting);
        entries.retain(|entry| entry.record.is_lasting());
        let (mut lasting, mut places) = (Vec::<Entry>::with_capacity(entries.len()), HashMap::new());
        for entry in entries {
            let place = match &entry.record {
                Record::Group(group) => *places.entry(group.pg_id).or_insert(lasting.len()),
                _ => lasting.len(),
            };
            match lasting.get_mut(place) {
                Some(earlier) => *earlier = entry,
                None => lasting.push(entry),
            }
        }
        lasting
    }

    /// All records, with a `lost` record for each hole, and one `end` record last.
    pub fn read(&self) -> Vec<Entry> {
        let mut entries = self.read_segments(|_| true);
        let written = entries.extract_if(.., |entry| matches!(entry.record, Record::End(_))).last();
        let end = self.end(written, &entries);
        entries.push(end);
        entries
    }

    fn read_segments(&self, wanted: impl Fn(&Segment) -> bool) -> Vec<Entry> {
        let file = match File::open(&self.path) {
            Ok(file) => file,
            Err(error) => return vec![Entry::lost(format!("its shard cannot be read: {error}"))],
        };
        let (mut entries, mut bytes, mut expected) = (Vec::new(), Vec::new(), 0);
        for segment in &self.segments {
            if segment.ordinal != expected {
                entries.push(Entry::lost(format!("segment {expected} of its shard is missing")));
            }
            expected = segment.ordinal.wrapping_add(1);
            if wanted(segment) {
                bytes.resize(segment.len, 0);
                if file.read_exact_at(&mut bytes, segment.offset).is_ok() && crc32fast::hash(&bytes) == segment.crc {
                    stream::decode(&bytes, &mut entries);
                } else {
                    entries.push(Entry::lost(format!("segment {} of its shard fails its checksum", segment.ordinal)));
                }
            }
        }
        entries
    }

    /// How the rank ended, from what it wrote about that, its status and whether its process exists.
    fn end(&self, written: Option<Entry>, entries: &[Entry]) -> Entry {
        let Header { status, liveness, .. } = self.header;
        let silent_ns = self.opened_ns.saturating_sub(status.heartbeat_ns);
        let (signal, signal_ns) = status.signal.unzip();
        let damaged = self.cut_short || entries.last().is_some_and(|entry| matches!(entry.record, Record::Lost(_)));
        let (t_ns, end) = if let Some(errno) = status.stopped_errno {
            (None, End::unknown(format!("its recording stopped: {}", io::Error::from_raw_os_error(errno))))
        } else if let Some(Entry { t_ns, record: Record::End(end) }) = written {
            (t_ns, End { signal: end.signal.or(signal), ..end })
        } else if damaged {
            (None, End::unknown("the end of its shard is missing or damaged"))
        } else if liveness == Liveness::Alive || (liveness == Liveness::OutOfSight && silent_ns < FRESH_NS) {
            let stalled = status.stuck_since_ns.is_some() || ends_in_stall(entries);
            let state = if stalled { EndState::Stalled } else { EndState::Running };
            (Some(self.opened_ns), End { signal, ..End::new(state) })
        } else if signal_ns.is_some_and(|t_ns| status.heartbeat_ns < t_ns.saturating_add(FRESH_NS)) {
            (signal_ns, End { signal, ..End::new(EndState::Died) })
        } else if liveness == Liveness::Gone {
            let last_ns = entries.iter().filter_map(|entry| entry.t_ns).fold(status.heartbeat_ns, u64::max);
            let reason = Some("its process vanished without a word, as under SIGKILL".to_owned());
            (Some(last_ns), End { reason, ..End::new(EndState::Died) })
        } else {
            (None, End::unknown("its shard is stale: the heartbeat stopped, and its process cannot be seen from here"))
        };
        Entry { t_ns, record: End { heartbeat_ns: Some(status.heartbeat_ns), ..end }.into() }
    }
}

/// Whether the rank has made no call since it last found itself stalled.
fn ends_in_stall(entries: &[Entry]) -> bool {
    let last = entries.iter().rev().map(|entry| &entry.record).find(|record| {
        matches!(
            record,
            Record::Stall(_) | Record::Op(_) | Record::Return(_) | Record::Step(_) | Record::GraphLaunch(_)
        )
    });
    matches!(last, Some(Record::Stall(_)))
}

fn read_words<const N: usize>(file: &File, offset: u64) -> io::Result<[u64; N]> {
    let mut bytes = [[0; 8]; N];
    file.read_exact_at(bytes.as_flattened_mut(), offset)?;
    Ok(bytes.map(u64::from_le_bytes))
}
