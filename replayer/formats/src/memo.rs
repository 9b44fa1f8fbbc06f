//! A cache for what is worked out from a value that a job repeats.

use std::hash::{Hash, Hasher};

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

/// The keys' bytes at which the cache is emptied, so that values which never repeat cost no memory.
const MOST_BYTES: usize = 1 << 20;

/// Its keys may borrow, since it keeps only the bytes that they give a hasher. Those differ for different keys of a type.
pub struct Memo<V> {
    values: IndexMap<Box<[u8]>, V, FxBuildHasher>,
    key: Key,
    bytes: usize,
}

struct Key(Vec<u8>);

impl<V> Default for Memo<V> {
    fn default() -> Self {
        Self { values: IndexMap::default(), key: Key(Vec::new()), bytes: 0 }
    }
}

impl<V> Memo<V> {
    pub fn get(&mut self, key: impl Hash, make: impl FnOnce() -> V) -> &mut V {
        self.key.0.clear();
        key.hash(&mut self.key);
        let key = self.key.0.as_slice();
        let index = self.values.get_index_of(key).unwrap_or_else(|| {
            if self.bytes > MOST_BYTES {
                self.values.clear();
                self.bytes = 0;
            }
            self.bytes += key.len();
            self.values.insert_full(key.into(), make()).0
        });
        &mut self.values[index]
    }
}

impl Hasher for Key {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        unreachable!("a key is only written to")
    }
}
