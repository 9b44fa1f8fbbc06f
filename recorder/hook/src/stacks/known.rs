//! The ids of the stacks that have been written, by their fingerprints.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use commtrace_recorder::BriefLock;
use commtrace_schemas::StackId;
use rustc_hash::FxHashMap;

/// How many different stacks are kept. A job that makes code as it runs could otherwise fill its memory with them.
const MAX_STACKS: usize = 1 << 15;
const RECENT: usize = 1 << 10;
const ID_MASK: u64 = 0xffff;

pub struct Known {
    all: BriefLock<FxHashMap<u64, StackId>>,
    /// Read without a lock. A fingerprint's lowest bits choose the word, which has its highest bits and the id.
    recent: Box<[AtomicU64; RECENT]>,
}

impl Known {
    pub fn new() -> Self {
        Self { all: BriefLock::default(), recent: Box::new([const { AtomicU64::new(0) }; _]) }
    }

    #[inline]
    pub fn get(&self, fingerprint: u64) -> Option<StackId> {
        let recent = &self.recent[fingerprint as usize % RECENT];
        let word = recent.load(Acquire);
        if word != 0 && word ^ fingerprint <= ID_MASK {
            return Some(StackId((word & ID_MASK) as u32));
        }
        let id = *self.all.lock().get(&fingerprint)?;
        if u64::from(id.0) <= ID_MASK {
            recent.store(fingerprint & !ID_MASK | u64::from(id.0), Release);
        }
        Some(id)
    }

    pub fn is_full(&self) -> bool {
        self.all.lock().len() >= MAX_STACKS
    }

    pub fn insert(&self, fingerprint: u64, id: StackId) {
        self.all.lock().insert(fingerprint, id);
    }
}
