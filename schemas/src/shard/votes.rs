//! The header's three copies, by which a damaged word is outvoted.
//!
//! A checksum cannot cover a header. Signal handlers and other processes overwrite its words, and a process that is
//! killed between a word and its checksum would leave a shard that seems damaged. So each word is stored three times, in
//! the order of the copies, and its value is the median of the three. Two copies that agree are the median, whatever the
//! third holds. A store that is cut short therefore reads as the old value or the new one, and so do stores that race.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::SeqCst;

use super::layout::{HEADER_COPIES, HEADER_WORDS, MAGIC, header, read_words};
use super::segment::Mapping;

pub(super) type Words = [u64; HEADER_WORDS];

/// How far a header's copies vouch for it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Vote {
    Agreed,
    /// Its writer kept only one.
    Unopposed,
    /// No two agree on a word that never changes.
    Split,
}

pub(super) fn has_magic(words: &[u64]) -> bool {
    words[..2].iter().flat_map(|word| word.to_le_bytes()).eq(*MAGIC)
}

pub(super) fn read_header(file: &File) -> io::Result<(Words, Vote)> {
    let all = read_words::<{ HEADER_COPIES * HEADER_WORDS }>(file, 0)?;
    let copies: &[Words] = all.as_chunks().0;
    if !copies[1..].iter().any(|copy| has_magic(copy)) {
        return Ok((copies[0], Vote::Unopposed));
    }
    let (mut words, mut vote) = (copies[0], Vote::Agreed);
    for index in (0..HEADER_WORDS).filter(|&index| index != header::PROGRESS) {
        let mut values: [_; HEADER_COPIES] = std::array::from_fn(|copy| copies[copy][index]);
        values.sort_unstable();
        words[index] = values[1];
        if index < header::HEARTBEAT_NS && values[0] != values[1] && values[1] != values[2] {
            vote = Vote::Split;
        }
    }
    Ok((words, vote))
}

pub(super) fn write_header(file: &File, words: &Words) -> io::Result<()> {
    file.write_all_at(words.map(u64::to_le_bytes).as_flattened().repeat(HEADER_COPIES).as_slice(), 0)
}

/// Sets one word of a header that is not mapped.
pub(super) fn write_word(file: &File, index: usize, value: u64) -> io::Result<()> {
    places(index).try_for_each(|place| file.write_all_at(&value.to_le_bytes(), place as u64 * 8))
}

/// Sets one word of a mapped header. It neither locks nor allocates.
pub(super) fn store_word(header: &Mapping, index: usize, value: u64) {
    places(index).for_each(|place| header.word(place).store(value, SeqCst));
}

fn places(index: usize) -> impl Iterator<Item = usize> {
    (0..HEADER_COPIES).map(move |copy| copy * HEADER_WORDS + index)
}
