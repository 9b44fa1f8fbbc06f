//! Finds a shard's segments: back from the newest by their links, and only failing that by looking at every head.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::shard::layout::{BLOCK, header, read_words, segment};
use crate::shard::votes::{Vote, read_header};
use crate::store::{Piece, Stretch};

/// Up to this size, a shard's every head is looked at for one that is newer than its header's newest.
const SMALL_SHARD: u64 = 16 * BLOCK as u64;
/// A segment with less room than this may have been followed by another.
const NEARLY_FULL: u64 = 4 << 10;

pub(super) struct Segments {
    records: Records,
    /// The lasting segments, in their order.
    pub copies: Vec<Piece>,
    /// The lowest ordinal that had not been dropped.
    pub first: u64,
    pub is_cut_short: bool,
    file_len: u64,
}

enum Records {
    /// The newest, from which the links lead to the rest.
    Linked(Head),
    /// In their order.
    Listed(Vec<Head>),
}

#[derive(Clone, Copy)]
struct Head {
    magic: u64,
    size: u64,
    flags: u64,
    previous: u64,
    piece: Piece,
}

impl Head {
    fn read(file: &File, offset: u64, file_len: u64) -> Option<Self> {
        let words = read_words::<{ segment::WORDS }>(file, offset).ok()?;
        let (magic, size, commit) = (words[segment::MAGIC], words[segment::SIZE], words[segment::COMMIT]);
        let piece = Piece {
            offset: offset + segment::HEAD_BYTES as u64,
            ordinal: words[segment::ORDINAL],
            len: u64::from(commit as u32).min(size).min(file_len) as u32,
            crc: (commit >> 32) as u32,
            lasting_before: if words[segment::ORDINAL] == 0 { 0 } else { words[segment::LASTING_BEFORE] },
        };
        let is_head = matches!(magic, segment::MAGIC_VALUE | segment::LASTING_MAGIC_VALUE);
        let is_aligned = size > 0 && (size | offset).is_multiple_of(BLOCK as u64);
        // No checksum covers a head, and a later segment must not pass for the first.
        let is_false_first = piece.ordinal == 0 && words[segment::PREVIOUS] != 0;
        (is_head && is_aligned && !is_false_first).then_some(Self {
            magic,
            size,
            flags: words[segment::FLAGS],
            previous: words[segment::PREVIOUS],
            piece,
        })
    }

    /// Itself and the segments of its kind before it, newest first, for as long as the links hold.
    fn chain(self, file: &File, file_len: u64) -> impl Iterator<Item = Self> {
        std::iter::successors(Some(self), move |later| {
            let wanted = (later.magic, later.piece.ordinal.checked_sub(1)?);
            Self::read(file, later.previous, file_len).filter(|head| (head.magic, head.piece.ordinal) == wanted)
        })
    }

    /// The newest record segment, if the header's link leads to this one. A damaged link can lead to an older one, and
    /// a damaged ordinal can make this one seem older.
    fn or_newer(self, file: &File, file_len: u64) -> Option<Self> {
        let is_unlinked = self.piece.ordinal > 0 && self.chain(file, file_len).nth(1).is_none();
        if !(is_unlinked || file_len <= SMALL_SHARD || self.size - u64::from(self.piece.len) < NEARLY_FULL) {
            return Some(self);
        }
        let heads = scan(file, file_len, segment::MAGIC_VALUE);
        let is_sound = !is_unlinked || heads.iter().any(|head| head.offset() == self.offset());
        is_sound.then(|| heads.into_iter().fold(self, |last, next| if next.follows(&last) { next } else { last }))
    }

    /// The oldest segment from which records lead to this one without a gap.
    fn oldest_attached(self, file: &File, file_len: u64) -> Self {
        let is_attached = |head: &Self| head.flags & segment::DETACHED == 0;
        self.chain(file, file_len).fold(self, |later, earlier| if is_attached(&later) { earlier } else { later })
    }

    fn follows(&self, earlier: &Self) -> bool {
        self.previous == earlier.offset() && self.piece.ordinal.checked_sub(1) == Some(earlier.piece.ordinal)
    }

    fn offset(&self) -> u64 {
        self.piece.offset - segment::HEAD_BYTES as u64
    }

    fn end(&self) -> u64 {
        self.offset().saturating_add(self.size)
    }
}

impl Segments {
    /// `is_growing` says that the writer is running, and so may be in the middle of extending the file.
    pub fn find(file: &File, is_growing: bool) -> io::Result<Self> {
        // The newest record segment comes first: whatever it leans on is in the lasting segments by then.
        let (words, vote) = read_header(file)?;
        let (file_len, newest_at) = (file.metadata()?.len(), words[header::NEWEST]);
        let newest = Head::read(file, newest_at, file_len).filter(|head| head.magic == segment::MAGIC_VALUE);
        let is_settled = !is_growing && words[header::COPIED_NS] == 0;
        let newest = newest.and_then(|head| if is_settled { head.or_newer(file, file_len) } else { Some(head) });
        let copies_at = read_header(file)?.0[header::NEWEST_LASTING];
        let last_copies = Head::read(file, copies_at, file_len).filter(|it| it.magic == segment::LASTING_MAGIC_VALUE);
        let mut copies: Vec<_> = last_copies.into_iter().flat_map(|head| head.chain(file, file_len)).collect();
        copies.reverse();
        if copies_at != 0 && copies.first().is_none_or(|head| head.piece.ordinal != 0) {
            copies = scan(file, file_len, segment::LASTING_MAGIC_VALUE);
        }
        let mut first = words[header::FIRST];
        // Nothing vouches for a lone copy of that word, and a segment that is still there has not been dropped.
        if let Some(newest) = newest.filter(|_| first > 0 && is_settled && vote == Vote::Unopposed) {
            first = first.min(newest.oldest_attached(file, file_len).piece.ordinal);
        }
        let (records, is_whole) = match newest {
            Some(head) => (Records::Linked(head), head.end() <= file_len),
            None => {
                let mut heads = scan(file, file_len, segment::MAGIC_VALUE);
                heads.retain(|head| head.piece.ordinal >= first);
                let is_whole = newest_at == 0 && heads.iter().all(|head| head.end() <= file_len);
                (Records::Listed(heads), is_whole)
            }
        };
        let is_cut_short = !is_whole || !(is_growing || file_len.is_multiple_of(BLOCK as u64));
        Ok(Self { records, copies: copies.iter().map(|head| head.piece).collect(), first, is_cut_short, file_len })
    }

    /// About how many bytes the record segments hold.
    pub fn bytes(&self) -> u64 {
        match &self.records {
            Records::Linked(Head { piece, .. }) => {
                let full = piece.ordinal.saturating_sub(self.first).saturating_mul(BLOCK as u64);
                full.min(self.file_len) + u64::from(piece.len)
            }
            Records::Listed(heads) => heads.iter().map(|head| u64::from(head.piece.len)).sum(),
        }
    }

    /// The record segments that hold a lasting record.
    pub fn with_lasting(&self, file: &File) -> Vec<Piece> {
        let heads = self.all(file).into_iter();
        heads.filter(|head| head.flags & segment::LASTING != 0).map(|head| head.piece).collect()
    }

    /// The newest record segments, with so many bytes if there are enough.
    pub fn stretch(&self, file: &File, bytes: u64) -> Stretch {
        let (mut pieces, mut found) = (Vec::new(), 0);
        if let Records::Linked(newest) = self.records {
            for Head { piece, flags, .. } in newest.chain(file, self.file_len) {
                pieces.push(piece);
                found += u64::from(piece.len);
                if piece.ordinal <= self.first || (found >= bytes && flags & segment::COUNTED != 0) {
                    pieces.reverse();
                    return Stretch { pieces, first: piece.ordinal, is_tail: piece.ordinal > self.first };
                }
            }
        }
        let first = first_kept(file).max(self.first);
        pieces.reverse();
        match pieces.first() {
            // The link leads to a segment that has been dropped since.
            Some(oldest) if oldest.ordinal <= first => Stretch { first: oldest.ordinal, pieces, is_tail: false },
            _ => Stretch { pieces: self.all(file).iter().map(|head| head.piece).collect(), first, is_tail: false },
        }
    }

    fn all(&self, file: &File) -> Vec<Head> {
        match &self.records {
            Records::Listed(heads) => heads.clone(),
            Records::Linked(newest) => {
                let mut heads = scan(file, self.file_len, segment::MAGIC_VALUE);
                let older = first_kept(file)..newest.piece.ordinal;
                heads.retain(|head| older.contains(&head.piece.ordinal));
                heads.push(*newest);
                heads
            }
        }
    }
}

/// The lowest ordinal that has not been dropped by now.
pub(super) fn first_kept(file: &File) -> u64 {
    read_header(file).map_or(0, |(words, _)| words[header::FIRST])
}

/// Reads a segment's records, and says whether they pass their checksum.
pub(super) fn read_piece(file: &File, piece: &Piece, bytes: &mut Vec<u8>) -> bool {
    bytes.resize(piece.len as usize, 0);
    file.read_exact_at(bytes, piece.offset).is_ok() && crc32fast::hash(bytes) == piece.crc
}

/// All segments of one kind, in their order.
fn scan(file: &File, file_len: u64, magic: u64) -> Vec<Head> {
    let (mut offsets, mut offset) = (Vec::new(), BLOCK as u64);
    while offset < file_len {
        let head = Head::read(file, offset, file_len);
        offsets.extend(head.map(|_| offset));
        offset = offset.saturating_add(head.map_or(BLOCK as u64, |head| head.size));
    }
    // The head of a later segment is read first: once it exists, the one before it is complete.
    let heads = offsets.iter().rev().filter_map(|&offset| Head::read(file, offset, file_len));
    let mut heads: Vec<_> = heads.filter(|head| head.magic == magic).collect();
    drop_strays(&mut heads);
    heads.sort_by_key(|head| head.piece.ordinal);
    heads
}

/// Leaves out each head whose ordinal is damaged, which would put its records in another place.
///
/// Two heads that are linked bear each other out if their ordinals agree. One that nothing bears out is a stray if it
/// is linked with one that is borne out, or if it has a successor and no link of its own though it is not the first.
fn drop_strays(heads: &mut Vec<Head>) {
    let by_offset: FxHashMap<_, _> = heads.iter().map(|head| (head.offset(), *head)).collect();
    let links = Vec::from_iter(heads.iter().filter_map(|later| Some((*by_offset.get(&later.previous)?, *later))));
    let agreeing =
        links.iter().filter(|(earlier, later)| later.follows(earlier)).flat_map(|&(one, other)| [one, other]);
    let first = heads.iter().copied().filter(|head| head.piece.ordinal == 0);
    let borne_out: FxHashSet<_> = agreeing.chain(first).map(|head| head.offset()).collect();
    let mut doubted = FxHashSet::default();
    for (earlier, later) in &links {
        doubted.extend((earlier.previous == 0 || borne_out.contains(&later.offset())).then(|| earlier.offset()));
        doubted.extend(borne_out.contains(&earlier.offset()).then(|| later.offset()));
    }
    heads.retain(|head| borne_out.contains(&head.offset()) || !doubted.contains(&head.offset()));
}
