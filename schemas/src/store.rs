//! Where a rank's records are kept, and reading them from some point on.

use std::collections::BTreeMap;

use crate::file::TraceFile;
use crate::folder::World;
use crate::memory::Encoded;
use crate::sink::Sink;
use crate::stacks::Stacks;
use crate::{End, EndState, Entry, Rank};

/// What a record in memory is taken to weigh, in choices that go by stored bytes.
const BYTES_A_RECORD: u64 = 16;

pub(crate) enum Store {
    File(TraceFile),
    Shards(Box<World>),
    Memory {
        ranks: BTreeMap<Rank, Encoded>,
        /// Whether a rank without an `end` record has finished.
        is_finished_by_default: bool,
    },
    Made(Box<Maker>),
}

/// Gives a rank's records, one at a time.
type Maker = dyn Fn(Rank, &mut dyn FnMut(Entry)) + Send + Sync;

/// A chunk or a segment.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Piece {
    pub offset: u64,
    pub ordinal: u64,
    /// Of a segment's records. A chunk gives its own.
    pub len: u32,
    pub crc: u32,
    /// How many lasting records come before it, if reading can start here.
    pub lasting_before: u64,
}

/// A rank's pieces from some point to its end. If that is not the rank's beginning, its records begin with the lasting
/// ones from before the point, and then a `counts` record.
#[derive(Clone, Debug, Default)]
pub(crate) struct Stretch {
    pub pieces: Vec<Piece>,
    /// The ordinal that the first piece has, unless it is missing.
    pub first: u64,
    /// Whether the store has records from before it.
    pub is_tail: bool,
}

impl Stretch {
    /// Leaves out the pieces before the one with this index.
    pub fn start_at(&mut self, index: usize) {
        if index > 0 {
            self.pieces.drain(..index);
            self.first = self.pieces[0].ordinal;
        }
    }

    /// Its pieces, each with the ordinal of one that is missing before it.
    pub fn with_gaps(&self) -> impl Iterator<Item = (&Piece, Option<u64>)> {
        let expected = std::iter::once(self.first).chain(self.pieces.iter().map(|piece| piece.ordinal.wrapping_add(1)));
        self.pieces
            .iter()
            .zip(expected)
            .map(|(piece, expected)| (piece, (piece.ordinal != expected).then_some(expected)))
    }
}

/// A stretch that is to be read.
#[derive(Clone)]
pub(crate) struct Reading<'a> {
    pub stretch: &'a Stretch,
    pub stacks: &'a Stacks,
    /// Is told the bytes of each piece that has been read.
    pub on_piece: &'a dyn Fn(u64),
}

impl Store {
    /// The rank's last bytes, at least so many if it has them. `u64::MAX` gives all that it has.
    pub fn stretch(&self, rank: Rank, bytes: u64) -> Stretch {
        match self {
            Self::File(file) => file.stretch(Some(rank), bytes),
            Self::Shards(world) => world.shard(rank).map(|shard| shard.stretch(bytes)).unwrap_or_default(),
            Self::Memory { .. } | Self::Made(_) => Stretch::default(),
        }
    }

    /// Gives records, with a `lost` record for each hole.
    pub fn read(&self, rank: Rank, reading: Reading<'_>, sink: &mut impl Sink) {
        match self {
            Self::File(file) => file.read(Some(rank), reading, sink),
            Self::Shards(world) => world.read(rank, reading, sink),
            Self::Memory { ranks, is_finished_by_default } => {
                let records = ranks.get(&rank).inspect(|records| records.read(reading.stacks, sink));
                if *is_finished_by_default && !records.is_some_and(|records| records.has_end) {
                    sink.entry(Entry::untimed(End::new(EndState::Finished)));
                }
                (reading.on_piece)(self.bytes(rank));
            }
            Self::Made(make) => make(rank, &mut |entry| {
                sink.forget_templates();
                sink.entry(entry);
            }),
        }
    }

    /// About how many bytes the rank's records take.
    pub fn bytes(&self, rank: Rank) -> u64 {
        match self {
            Self::File(file) => file.bytes(rank),
            Self::Shards(world) => world.shard(rank).map_or(0, |shard| shard.bytes()),
            Self::Memory { ranks, .. } => ranks.get(&rank).map_or(0, |records| records.count * BYTES_A_RECORD),
            Self::Made(_) => 0,
        }
    }

    /// About how many bytes of all ranks' records are not in memory.
    pub fn bytes_on_disk(&self) -> u64 {
        match self {
            Self::File(file) => file.bytes_on_disk(),
            Self::Shards(world) => world.shards().map(|shard| shard.bytes()).sum(),
            Self::Memory { .. } | Self::Made(_) => 0,
        }
    }

    /// About how many of a rank's bytes a reader of its tail can pass over.
    pub fn skippable_bytes(&self, rank: Rank) -> u64 {
        match self {
            Self::File(file) => file.skippable_bytes(rank),
            Self::Shards(world) => world.shard(rank).map_or(0, |shard| shard.skippable_bytes()),
            Self::Memory { .. } | Self::Made(_) => self.bytes(rank),
        }
    }

    /// Whether the rank's oldest records may be gone. It is told without reading any from a disk.
    pub fn may_begin_late(&self, rank: Rank) -> bool {
        match self {
            Self::File(file) => file.may_begin_late(rank),
            Self::Shards(world) => world.shard(rank).is_some_and(|shard| shard.has_dropped()),
            Self::Memory { ranks, .. } => ranks.get(&rank).is_some_and(|records| records.begins_late == Some(true)),
            Self::Made(_) => false,
        }
    }
}
