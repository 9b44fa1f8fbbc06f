//! A rank's time and its jitter.
//!
//! All ranks keep time by slots. The ranks of an op issue it early in one slot, and it completes later in that slot,
//! after the last of them has come. Whatever ranks must agree on is a hash of the slot, so each rank is made alone.

use commtrace_schemas::{PgId, Rank};

pub const START_NS: u64 = 1_800_000_000_000_000_000;
pub const SLOT_NS: u64 = 1_000_000;
/// The job speeds up and slows down over this many slots, so that its steps differ in length.
const DRIFT_SLOTS: u64 = 64;
const HEAP: u64 = 0x7f00_0000_0000;

/// A well-mixed number that depends on all the words, by SplitMix64's finalizer.
pub fn hash(words: &[u64]) -> u64 {
    words.iter().fold(0, |state: u64, &word| {
        let mut mixed = (state ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
        mixed = (mixed ^ mixed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    })
}

/// The times of one op on one rank.
#[derive(Clone, Copy)]
pub struct Span {
    pub ready_ns: u64,
    pub done_ns: u64,
    pub queued_ns: u64,
}

pub struct Clock {
    pub slot: u64,
    pub now_ns: u64,
    rank: u64,
    seed: Option<u64>,
    draws: u64,
}

impl Clock {
    pub fn new(rank: Rank, seed: Option<u64>) -> Self {
        Self { slot: 0, now_ns: START_NS, rank: rank.0.into(), seed, draws: 0 }
    }

    pub fn has_jitter(&self) -> bool {
        self.seed.is_some()
    }

    /// The time of the next record.
    pub fn tick(&mut self) -> u64 {
        self.now_ns += if self.has_jitter() { 2_000 + self.draw(4_000) } else { 3_000 };
        self.now_ns
    }

    /// Moves on to the next slot, at which each rank is a little late, for an op on this group.
    pub fn next_slot(&mut self, pg_id: PgId) -> Span {
        self.slot += 1;
        let (slot, regular_ns) = (self.slot, START_NS + self.slot * SLOT_NS);
        let Some(seed) = self.seed else {
            self.now_ns = regular_ns + ((slot << 20 | self.rank).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) % 40_000;
            return Span { ready_ns: self.now_ns + 5_000, done_ns: regular_ns + 400_000, queued_ns: 0 };
        };
        // A slot lasts 675 µs at the least, and its op is complete within 410.
        let (knot, part) = (slot / DRIFT_SLOTS, slot % DRIFT_SLOTS);
        let [before, after] = [knot, knot + 1].map(|knot| hash(&[seed, knot]) % (8 * SLOT_NS));
        let drift_ns = (before * (DRIFT_SLOTS - part) + after * part) / DRIFT_SLOTS;
        let shared = hash(&[seed, slot, pg_id.0.into()]);
        let start_ns = regular_ns + drift_ns + shared % 200_000;
        self.now_ns = start_ns + self.draw(120_000);
        let queued_ns = self.draw(3_000);
        let ready_ns = self.now_ns + 12_000 + self.draw(8_000) + queued_ns;
        Span { ready_ns, done_ns: start_ns + 330_000 + (shared >> 32) % 70_000 + self.draw(4_000), queued_ns }
    }

    /// A buffer's address. An allocator hands out another of its cached blocks almost every time.
    pub fn address(&mut self) -> u64 {
        let Some(seed) = self.seed else { return HEAP + ((self.slot % 509) << 26) };
        // No op is in flight for 16 slots, so none gets a block that another still owns.
        let block = 16 * self.draw(32) + self.slot % 16;
        HEAP + ((hash(&[seed, self.rank]) % 4096) << 28) + (block << 26) + ((hash(&[self.rank, block]) % 4096) << 9)
    }

    /// The rank's next random number below `bound`.
    fn draw(&mut self, bound: u64) -> u64 {
        self.draws += 1;
        let draw = hash(&[self.seed.unwrap_or(0), self.rank << 40 | self.draws]) % bound;
        // The lesser of two, since short delays are more common than long ones.
        draw.min(hash(&[draw, self.draws]) % bound)
    }
}
