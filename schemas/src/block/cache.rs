//! Remembers templates by their bytes, so that those which every block of a rank has are decoded once.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::unpack::{Input, Malformed};

/// A job with thousands of templates goes through them in the same order each step. So the one after the last is tried
/// first, which takes no hash and misses no cache.
pub(super) struct TemplateCache<T> {
    bytes: Vec<u8>,
    /// In the order in which they came, each with the end of its bytes.
    templates: Vec<(T, usize)>,
    by_hash: FxHashMap<u64, u32>,
    next: usize,
}

impl<T: Copy> TemplateCache<T> {
    pub fn new() -> Self {
        Self { bytes: Vec::new(), templates: Vec::new(), by_hash: FxHashMap::default(), next: 0 }
    }

    pub fn len(&self) -> usize {
        self.templates.len()
    }

    /// The template that comes next in `input`. `decode` takes it if it is new.
    #[inline]
    pub fn take(
        &mut self,
        input: &mut Input<'_>,
        decode: impl FnOnce(&mut Input<'_>) -> Result<T, Malformed>,
    ) -> Result<T, Malformed> {
        if let Some(template) = self.take_if(self.next, input) {
            self.next += 1;
            return Ok(template);
        }
        let bytes = Input::new(input.rest).skip(1)?;
        let hash = FxBuildHasher.hash_one(bytes);
        if let Some(place) = self.by_hash.get(&hash).map(|&place| place as usize)
            && let Some(template) = self.take_if(place, input)
        {
            self.next = place + 1;
            return Ok(template);
        }
        let template = decode(input)?;
        self.by_hash.insert(hash, self.templates.len() as u32);
        self.bytes.extend(bytes);
        self.templates.push((template, self.bytes.len()));
        Ok(template)
    }

    /// No value's bytes begin with those of another.
    #[inline]
    fn take_if(&self, place: usize, input: &mut Input<'_>) -> Option<T> {
        let &(template, end) = self.templates.get(place)?;
        let start = place.checked_sub(1).map_or(0, |before| self.templates[before].1);
        input.rest = input.rest.strip_prefix(&self.bytes[start..end])?;
        Some(template)
    }
}
