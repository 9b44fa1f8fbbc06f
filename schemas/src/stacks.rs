//! The different stacks of a trace. Every rank defines its own, and nearly all are equal.

use std::hash::BuildHasher;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::{Frame, credentials};

type Frames = Arc<[Frame]>;

#[derive(Clone)]
pub(crate) struct SharedStack {
    stored: Frames,
    /// Without credentials. Nearly always the same as `stored`.
    stripped: Frames,
}

impl SharedStack {
    #[inline]
    pub fn frames(&self, is_stripped: bool) -> &Arc<[Frame]> {
        if is_stripped { &self.stripped } else { &self.stored }
    }
}

/// Stands for a stack's encoded frames, which would double its memory. Two hashes make a collision by chance unthinkable.
#[derive(PartialEq, Eq, Hash)]
struct Fingerprint {
    len: usize,
    hash: u64,
    crc: u32,
}

#[derive(Default)]
pub(crate) struct Stacks {
    /// By their hash, which is too long in the making to be made again when the map grows.
    by_frames: Mutex<FxHashMap<u64, Vec<SharedStack>>>,
    by_bytes: Mutex<FxHashMap<Fingerprint, SharedStack>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Stacks {
    pub fn intern(&self, frames: Vec<Frame>) -> SharedStack {
        let stripped = frames.iter().any(credentials::may_be_in_frame).then(|| {
            let mut stripped = frames.clone();
            credentials::strip_frames(&mut stripped);
            stripped
        });
        let stripped =
            stripped.filter(|stripped| *stripped != frames).map(|stripped| self.share(stripped, None).stored);
        self.share(frames, stripped)
    }

    /// Adds a stack, unless it is there.
    fn share(&self, frames: Vec<Frame>, stripped: Option<Frames>) -> SharedStack {
        let hash = FxBuildHasher.hash_one(&frames);
        let mut by_frames = lock(&self.by_frames);
        let known = by_frames.entry(hash).or_insert_with(|| Vec::with_capacity(1));
        known.iter().find(|stack| *stack.stored == *frames).cloned().unwrap_or_else(|| {
            let stored = Frames::from(frames);
            let stack = SharedStack { stripped: stripped.unwrap_or_else(|| Arc::clone(&stored)), stored };
            known.push(stack.clone());
            stack
        })
    }

    /// The stack whose frames are encoded as `bytes`. They are decoded only the first time.
    pub fn of_bytes<E>(&self, bytes: &[u8], decode: impl FnOnce() -> Result<Vec<Frame>, E>) -> Result<SharedStack, E> {
        let fingerprint =
            Fingerprint { len: bytes.len(), hash: FxBuildHasher.hash_one(bytes), crc: crc32fast::hash(bytes) };
        if let Some(stack) = lock(&self.by_bytes).get(&fingerprint) {
            return Ok(stack.clone());
        }
        let stack = self.intern(decode()?);
        lock(&self.by_bytes).insert(fingerprint, stack.clone());
        Ok(stack)
    }
}
