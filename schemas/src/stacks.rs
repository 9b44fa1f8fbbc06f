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
    /// Each as it is stored, and stripped.
    by_frames: Mutex<FxHashMap<Frames, Frames>>,
    by_bytes: Mutex<FxHashMap<Fingerprint, SharedStack>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Stacks {
    pub fn intern(&self, frames: Vec<Frame>) -> SharedStack {
        let mut known = lock(&self.by_frames);
        if let Some((stored, stripped)) = known.get_key_value(frames.as_slice()) {
            return SharedStack { stored: Arc::clone(stored), stripped: Arc::clone(stripped) };
        }
        let stored = Arc::<[Frame]>::from(frames);
        let mut stripped = Arc::clone(&stored);
        if stored.iter().any(credentials::may_be_in_frame) {
            let mut frames = stored.to_vec();
            credentials::strip_frames(&mut frames);
            if *frames != *stored {
                let frames = Arc::from(frames);
                stripped = Arc::clone(known.entry(Arc::clone(&frames)).or_insert(frames));
            }
        }
        known.insert(Arc::clone(&stored), Arc::clone(&stripped));
        SharedStack { stored, stripped }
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
