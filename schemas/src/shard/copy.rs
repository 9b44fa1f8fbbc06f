//! Keeps a copy of a live shard, the spool, on a file system that is too slow to write to directly.
//!
//! The copy is a ring of its own, with the spool's segments in other places, so it can be longer than the spool. It is
//! a valid shard at every instant, also to another host, which may get unsynced writes in any order. So each round
//! makes four kinds of write, with a sync between them: the mark of what is about to be dropped; records; the heads
//! that commit them; and the header's links to those heads.

mod tail;

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;

pub use tail::{pack_tail, unpack_tail};

use super::layout::{BLOCK, header, read_words, segment};
use super::liveness::Writer;
use super::now_ns;
use super::space::{Bound, Extent, Space};
use super::votes::{Words, read_header, write_header};

/// The most bytes of segments that are copied between two syncs.
const BATCH: u64 = 4 << 20;

/// A spool and its copy. After an error, the copy must be opened again. One of the kind `Interrupted` only means that
/// the writer dropped a segment while it was being read.
pub struct ShardCopy {
    spool: File,
    file: File,
    /// The copy's header as it was last written.
    header: Words,
    space: Space,
    batch_bytes: u64,
    /// The copy's newest segment of each kind.
    newest: [Option<Head>; 2],
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Lasting,
    Records,
}

impl Kind {
    /// Its segments' magic, and the header's word that points at the newest.
    fn words(self) -> (u64, usize) {
        match self {
            Self::Lasting => (segment::LASTING_MAGIC_VALUE, header::NEWEST_LASTING),
            Self::Records => (segment::MAGIC_VALUE, header::NEWEST),
        }
    }
}

#[derive(Clone, Copy)]
struct Head {
    offset: u64,
    words: [u64; segment::WORDS],
}

impl Head {
    fn extent(&self) -> Extent {
        Extent { offset: self.offset, size: self.words[segment::SIZE], ordinal: self.ordinal() }
    }

    fn ordinal(&self) -> u64 {
        self.words[segment::ORDINAL]
    }

    /// The length of its records, and their checksum.
    fn commit(&self) -> (u64, u32) {
        (self.words[segment::COMMIT] & u64::from(u32::MAX), (self.words[segment::COMMIT] >> 32) as u32)
    }

    fn body(&self) -> u64 {
        self.offset + segment::HEAD_BYTES as u64
    }
}

impl ShardCopy {
    /// Takes up the copy of `spool` at `path` where it was left, or else makes it. It replaces no other file.
    pub fn open(spool: &Path, path: &Path, max_bytes: u64) -> io::Result<Self> {
        let (spool, mut options) = (File::open(spool)?, File::options());
        let (mut header, bound) = (read_header(&spool)?.0, Bound::of(max_bytes));
        let batch_bytes = BATCH.min(max_bytes / 8);
        match options.read(true).write(true).open(path) {
            Ok(file) => {
                let (ours, header) = (header, read_header(&file)?.0);
                if header[..header::WRITER + Writer::PROCESS_WORDS] != ours[..header::WRITER + Writer::PROCESS_WORDS] {
                    return Err(ErrorKind::AlreadyExists.into());
                }
                let lasting = chain(&file, &header, Kind::Lasting, 0)?;
                let records = chain(&file, &header, Kind::Records, header[header::FIRST])?;
                let extents = |heads: &[Head]| Vec::from_iter(heads.iter().map(Head::extent));
                let space = Space::around(bound, &extents(&records), &extents(&lasting));
                let newest = [lasting.last().copied(), records.last().copied()];
                Ok(Self { spool, file, header, space, batch_bytes, newest })
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                // Under a name that no reader looks for, until it is a shard.
                let draft = path.with_extension("part");
                path.parent().map(fs::create_dir_all).transpose()?;
                let file = options.create(true).truncate(true).open(&draft)?;
                let file_words = header::WRITER + Writer::PROCESS_WORDS..header::WRITER + 6;
                header[file_words].copy_from_slice(&Writer::this(&file)?.to_words()[Writer::PROCESS_WORDS..]);
                header[header::NEWEST..=header::FIRST].fill(0);
                let mut copy = Self { spool, file, header, space: Space::new(bound), batch_bytes, newest: [None; 2] };
                let made = copy.update(false).and_then(|()| fs::rename(&draft, path));
                made.inspect_err(|_| drop(fs::remove_file(&draft))).map(|()| copy)
            }
            Err(error) => Err(error),
        }
    }

    /// The copy's file, which may have lost its name since.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Copies what the spool has gained. `is_last` says that it will gain no more, so that the copy then lacks nothing.
    pub fn update(&mut self, is_last: bool) -> io::Result<()> {
        // The status before the records, so that it claims nothing that they do not show. The lasting records after
        // them, so that none is missing that they lean on.
        let status = read_header(&self.spool)?.0;
        let mut records = chain(&self.spool, &status, Kind::Records, self.resumes_at(Kind::Records))?;
        let lasting = chain(&self.spool, &read_header(&self.spool)?.0, Kind::Lasting, self.resumes_at(Kind::Lasting))?;
        // Where the spool has dropped records that were not copied, nothing can be read across the gap.
        let oldest = records.first_mut().ok_or(ErrorKind::Interrupted)?;
        if oldest.ordinal() != self.resumes_at(Kind::Records) {
            oldest.words[segment::FLAGS] |= segment::DETACHED;
        }
        self.header[header::COPIED_NS] = now_ns();
        for (kind, mut heads) in [(Kind::Lasting, &lasting[..]), (Kind::Records, &records[..])] {
            while !heads.is_empty() {
                heads = &heads[self.copy_some(kind, heads)?..];
            }
        }
        let changing = header::HEARTBEAT_NS..=header::GONE_NS;
        self.header[changing.clone()].copy_from_slice(&status[changing]);
        self.header[header::QUIET_SINCE_NS] = status[header::QUIET_SINCE_NS];
        self.header[header::IDLE_SINCE_NS] = status[header::IDLE_SINCE_NS];
        if is_last {
            self.header[header::COPIED_NS] = 0;
        }
        self.write_header()
    }

    fn resumes_at(&self, kind: Kind) -> u64 {
        self.newest[kind as usize].map_or(0, |head| head.ordinal())
    }

    /// Copies the first of the spool's segments `heads`, and some that follow. Returns how many that was.
    fn copy_some(&mut self, kind: Kind, heads: &[Head]) -> io::Result<usize> {
        let (mut newest, mut bytes) = (self.newest[kind as usize], 0);
        let (mut parts, mut dropped, mut starts_over) = (Vec::new(), Vec::new(), None);
        for &head in heads {
            let known = newest.filter(|newest| newest.ordinal() == head.ordinal());
            bytes += head.extent().size;
            if !parts.is_empty() && bytes > self.batch_bytes {
                break;
            }
            let mut place = Head { offset: known.map_or(0, |known| known.offset), words: head.words };
            place.words[segment::PREVIOUS] = match known {
                Some(known) => known.words[segment::PREVIOUS],
                None => newest.map_or(0, |newest| newest.offset),
            };
            if known.is_none() {
                place.offset = self.space.take(head.extent().size, |extent| {
                    dropped.push(extent);
                    Ok(())
                })?;
                if head.words[segment::FLAGS] & segment::DETACHED != 0 {
                    starts_over = Some(head.ordinal());
                }
            }
            parts.push((known, place, self.read_gain(&head, known)?));
            newest = Some(place);
        }
        if let Some(last) = dropped.last() {
            self.header[header::FIRST] = last.ordinal + 1;
            self.write_header()?;
            self.erase(&dropped)?;
        }
        let count = parts.len();
        parts.retain(|(known, _, gain)| known.is_none() || !gain.is_empty());
        self.write_parts(&parts)?;
        self.newest[kind as usize] = newest;
        if parts.iter().all(|(known, ..)| known.is_some()) {
            return Ok(count);
        }
        self.file.sync_data()?;
        self.header[kind.words().1] = newest.map_or(0, |newest| newest.offset);
        if kind == Kind::Records {
            let new = parts.iter().filter(|(known, ..)| known.is_none());
            new.for_each(|(_, place, _)| self.space.add_to_ring(place.extent()));
            self.header[header::FIRST] = starts_over.unwrap_or(self.header[header::FIRST]);
        }
        self.write_header()?;
        let dropped = self.space.drop_before(self.header[header::FIRST]);
        self.erase(&dropped).map(|()| count)
    }

    /// The records that a segment of the spool has beyond those of its copy.
    fn read_gain(&self, head: &Head, known: Option<Head>) -> io::Result<Vec<u8>> {
        let ((had, crc_so_far), (len, crc)) = (known.map_or((0, 0), |known| known.commit()), head.commit());
        let mut gain = vec![0; len.min(head.extent().size).saturating_sub(had) as usize];
        self.spool.read_exact_at(&mut gain, head.body() + had)?;
        let mut hasher = crc32fast::Hasher::new_with_initial(crc_so_far);
        hasher.update(&gain);
        if hasher.finalize() == crc { Ok(gain) } else { Err(ErrorKind::Interrupted.into()) }
    }

    fn write_parts(&self, parts: &[(Option<Head>, Head, Vec<u8>)]) -> io::Result<()> {
        let Some(end) = parts.iter().map(|(_, place, _)| place.offset + place.extent().size).max() else {
            return Ok(());
        };
        if self.file.metadata()?.len() < end {
            self.file.set_len(end)?;
        }
        for (known, place, gain) in parts {
            self.file.write_all_at(gain, place.body() + known.map_or(0, |known| known.commit().0))?;
        }
        self.file.sync_data()?;
        parts.iter().try_for_each(|(_, place, _)| write_words(&self.file, &place.words, place.offset))
    }

    fn erase(&self, dropped: &[Extent]) -> io::Result<()> {
        dropped.iter().try_for_each(|extent| write_words(&self.file, &[0], extent.offset))
    }

    fn write_header(&self) -> io::Result<()> {
        write_header(&self.file, &self.header)?;
        self.file.sync_data()
    }
}

/// A shard's segments of one kind from the ordinal `first` on, as far as they have not been dropped.
fn chain(file: &File, header: &Words, kind: Kind, first: u64) -> io::Result<Vec<Head>> {
    let ((magic, newest), mut heads) = (kind.words(), Vec::<Head>::new());
    let mut offset = header[newest];
    while offset >= BLOCK as u64 && heads.last().is_none_or(|later| later.ordinal() > first) {
        let head = Head { offset, words: read_words(file, offset)? };
        let follows = heads.last().is_none_or(|later| later.ordinal() == head.ordinal().wrapping_add(1));
        if head.words[segment::MAGIC] != magic || !follows {
            break;
        }
        offset = head.words[segment::PREVIOUS];
        heads.push(head);
    }
    heads.reverse();
    Ok(heads)
}

fn write_words(file: &File, words: &[u64], offset: u64) -> io::Result<()> {
    file.write_all_at(&Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes())), offset)
}
