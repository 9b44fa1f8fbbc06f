//! Cuts a JSON object of any size into its fields, and a field's array into its items, without parsing them.
//!
//! torch writes its JSON by hand, and some of it is malformed: `inf`, stray quotes, bytes that are not UTF-8. A parser
//! would stop at the first such item of millions. Here it costs that item, and a file that is cut off costs its last.

use std::io::BufRead;

use rayon::prelude::*;
use wide::u8x16;

/// The most bytes of one value that are kept. A longer one reads as empty, and so as malformed.
const LONGEST: usize = 16 << 20;
/// A batch of items has about so many bytes, which stay in a core's cache, and no more than so many items.
const BATCH_BYTES: usize = 256 << 10;
const BATCH_ITEMS: usize = 4096;
/// Fewer items are not worth handing to another thread.
const ITEMS_A_TASK: usize = 32;

/// The text has ended, or has stopped being JSON, before the object's end.
#[derive(Clone, Copy)]
pub struct CutOff;

pub struct Scanner<'a> {
    text: &'a mut dyn BufRead,
}

/// Some items of an array, one after the other.
#[derive(Default)]
pub struct Batch {
    text: String,
    /// Where the first starts, and where each ends.
    bounds: Vec<usize>,
}

impl Batch {
    /// What `parse` makes of each item, on all cores.
    pub fn parse<'a, T: Send>(&'a self, parse: impl Fn(&'a str) -> T + Sync) -> impl Iterator<Item = (&'a str, T)> {
        let item = |bounds: &[usize]| &self.text[bounds[0]..bounds[1]];
        let parsed: Vec<_> = self.bounds.par_windows(2).with_min_len(ITEMS_A_TASK).map(|it| parse(item(it))).collect();
        self.bounds.windows(2).map(item).zip(parsed)
    }
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a mut dyn BufRead) -> Self {
        Self { text }
    }

    /// Goes into the next value if it begins with this bracket.
    pub fn enter(&mut self, bracket: u8) -> Result<bool, CutOff> {
        let found = self.peek()? == bracket;
        self.text.consume(usize::from(found));
        Ok(found)
    }

    /// The name of the object's next field, whose value has to be taken next.
    pub fn key(&mut self) -> Result<Option<String>, CutOff> {
        if self.enter(b'}')? { Ok(None) } else { serde_json::from_slice(&self.value()?).map(Some).map_err(|_| CutOff) }
    }

    pub fn value(&mut self) -> Result<Vec<u8>, CutOff> {
        let mut value = Vec::new();
        self.append_value(&mut value).map(|()| value)
    }

    /// Gives the items of the array that has been entered to `take`. The next batch is read meanwhile.
    pub fn items(&mut self, mut take: impl FnMut(&Batch) -> Result<(), CutOff> + Send) -> Result<(), CutOff> {
        let (mut batch, mut next) = Default::default();
        let (mut has_more, mut taken) = (self.fill(&mut batch), Ok(()));
        while let Ok(true) = has_more {
            has_more = rayon::in_place_scope(|scope| {
                scope.spawn(|_| taken = take(&batch));
                self.fill(&mut next)
            });
            taken?;
            std::mem::swap(&mut batch, &mut next);
        }
        take(&batch).and(has_more.map(drop))
    }

    /// Says whether the array goes on. After an error, the batch has the items before it.
    fn fill(&mut self, Batch { text, bounds }: &mut Batch) -> Result<bool, CutOff> {
        let mut bytes = std::mem::take(text).into_bytes();
        bytes.clear();
        bounds.splice(.., [0]);
        let mut append = || {
            while bytes.len() < BATCH_BYTES && bounds.len() <= BATCH_ITEMS {
                if self.enter(b']')? {
                    return Ok(false);
                }
                let start = bytes.len();
                self.append_value(&mut bytes)?;
                if !bytes[start..].is_ascii() {
                    let item = bytes.split_off(start);
                    bytes.extend(String::from_utf8_lossy(&item).bytes());
                }
                bounds.push(bytes.len());
            }
            Ok(true)
        };
        let has_more = append();
        bytes.truncate(bounds[bounds.len() - 1]);
        *text = String::from_utf8(bytes).expect("each item has been made UTF-8");
        has_more
    }

    fn append_value(&mut self, out: &mut Vec<u8>) -> Result<(), CutOff> {
        if matches!(self.peek()?, b'}' | b']') {
            return Err(CutOff);
        }
        let (mut state, start, mut length) = (State::default(), out.len(), 0usize);
        loop {
            let chunk = self.text.fill_buf().ok().filter(|chunk| !chunk.is_empty()).ok_or(CutOff)?;
            let end = state.find_end(chunk);
            let used = end.unwrap_or(chunk.len());
            length = length.saturating_add(used);
            if length <= LONGEST {
                out.extend_from_slice(&chunk[..used]);
            } else {
                out.truncate(start);
            }
            self.text.consume(used);
            if end.is_some() {
                return Ok(());
            }
        }
    }

    /// The next byte that is neither space nor a separator.
    fn peek(&mut self) -> Result<u8, CutOff> {
        loop {
            let chunk = self.text.fill_buf().ok().filter(|chunk| !chunk.is_empty()).ok_or(CutOff)?;
            let skipped = chunk.iter().take_while(|byte| byte.is_ascii_whitespace() || b",:".contains(byte)).count();
            let next = chunk.get(skipped).copied();
            self.text.consume(skipped);
            if let Some(next) = next {
                return Ok(next);
            }
        }
    }
}

#[derive(Default)]
struct State {
    depth: u64,
    in_string: bool,
    is_escaped: bool,
}

impl State {
    /// How many of the bytes still belong to the value, if it ends among them.
    fn find_end(&mut self, bytes: &[u8]) -> Option<usize> {
        let (blocks, rest) = bytes.as_chunks();
        let end = blocks.iter().enumerate().find_map(|(index, block)| Some(64 * index + self.end_in_block(block)?));
        end.or_else(|| Some(bytes.len() - rest.len() + self.end_in_bytes(rest)?))
    }

    /// As [`Self::end_in_bytes`], with a bit for each byte. Escapes, stray quotes and lone scalars are left to that.
    fn end_in_block(&mut self, block: &[u8; 64]) -> Option<usize> {
        let bits = |test: fn(u8x16) -> u8x16| {
            let parts = block.as_chunks().0.iter().map(|&part| u64::from(test(u8x16::new(part)).to_bitmask()));
            parts.rev().fold(0, |all, part| all << 16 | part)
        };
        let quotes = bits(|it| it.simd_eq(b'"')) ^ u64::from(self.in_string);
        // A byte is in a string if an odd number of quotes come up to it.
        let in_string = [1, 2, 4, 8, 16, 32].iter().fold(quotes, |odd, shift| odd ^ odd << shift);
        let is_unusual = bits(|it| it.simd_eq(b'\\') | it.simd_eq(b'\n')) & in_string != 0;
        if is_unusual || self.is_escaped || (self.depth == 0 && (self.in_string || block[0] != b'{')) {
            return self.end_in_bytes(block);
        }
        // A brace is a square bracket with this bit set.
        let opening = bits(|it| (it | u8x16::splat(0x20)).simd_eq(b'{'));
        let mut brackets = (opening | bits(|it| (it | u8x16::splat(0x20)).simd_eq(b'}'))) & !in_string;
        while brackets != 0 {
            let at = brackets.trailing_zeros();
            self.depth = self.depth + 2 * (opening >> at & 1) - 1;
            if self.depth == 0 {
                return Some(at as usize + 1);
            }
            brackets &= brackets - 1;
        }
        self.in_string = in_string >> 63 == 1;
        None
    }

    fn end_in_bytes(&mut self, bytes: &[u8]) -> Option<usize> {
        for (at, &byte) in bytes.iter().enumerate() {
            if self.in_string {
                match byte {
                    _ if self.is_escaped => self.is_escaped = false,
                    b'\\' => self.is_escaped = true,
                    // No string goes on past its line, so a stray quote does no harm beyond that.
                    b'"' | b'\n' if self.depth == 0 => return Some(at + 1),
                    b'"' | b'\n' => self.in_string = false,
                    _ => {}
                }
                continue;
            }
            match byte {
                b'"' => self.in_string = true,
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' | b',' if self.depth == 0 => return Some(at),
                b'}' | b']' if self.depth == 1 => return Some(at + 1),
                b'}' | b']' => self.depth -= 1,
                _ => {}
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn blocks_end_a_value_where_single_bytes_do(
            text in r#"[{\["a]\{{0,9}("[a{}\[\]]{0,40}"|[a ,:;=]{0,30}|[{}\[\]]|[{}\[\]\n]|["\\é]){0,60}"#,
            cut in 0..200usize,
        ) {
            let (first, second) = text.as_bytes().split_at(cut.min(text.len()));
            let mut state = State::default();
            let end = state.find_end(first).or_else(|| Some(first.len() + state.find_end(second)?));
            prop_assert_eq!(end, State::default().end_in_bytes(text.as_bytes()));
        }
    }
}
