//! Cuts a JSON object of any size into its fields, and a field's array into its items, without parsing them.
//!
//! torch writes its JSON by hand, and some of it is malformed: `inf`, stray quotes, bytes that are not UTF-8. A parser
//! would stop at the first such item of millions. Here it costs that item, and a file that is cut off costs its last.

use std::io::BufRead;

use serde::{Deserialize, Deserializer};

/// The most bytes of one value that are kept. A longer one reads as empty, and so as malformed.
const LONGEST: usize = 16 << 20;

/// The text has ended, or has stopped being JSON, before the object's end.
pub struct CutOff;

pub struct Scanner<'a> {
    text: &'a mut dyn BufRead,
    value: Vec<u8>,
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a mut dyn BufRead) -> Self {
        Self { text, value: Vec::new() }
    }

    /// Goes into the next value if it begins with this bracket.
    pub fn enter(&mut self, bracket: u8) -> Result<bool, CutOff> {
        let found = self.peek()? == bracket;
        self.text.consume(usize::from(found));
        Ok(found)
    }

    /// The name of the object's next field, whose value has to be taken next.
    pub fn key(&mut self) -> Result<Option<String>, CutOff> {
        if self.enter(b'}')? { Ok(None) } else { serde_json::from_slice(self.value()?).map(Some).map_err(|_| CutOff) }
    }

    /// The next item of the array that has been entered.
    pub fn item(&mut self) -> Result<Option<&[u8]>, CutOff> {
        if self.enter(b']')? { Ok(None) } else { self.value().map(Some) }
    }

    pub fn value(&mut self) -> Result<&[u8], CutOff> {
        if matches!(self.peek()?, b'}' | b']') {
            return Err(CutOff);
        }
        let (mut state, mut length) = (State::default(), 0usize);
        self.value.clear();
        loop {
            let chunk = self.text.fill_buf().ok().filter(|chunk| !chunk.is_empty()).ok_or(CutOff)?;
            let end = state.find_end(chunk);
            let used = end.unwrap_or(chunk.len());
            length = length.saturating_add(used);
            if length <= LONGEST {
                self.value.extend_from_slice(&chunk[..used]);
            }
            self.text.consume(used);
            if end.is_some() {
                return Ok(if length <= LONGEST { &self.value } else { &[] });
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

/// A whole number, which torch writes as a number in some places and as a string in others. Anything else is none.
#[derive(Clone, Copy, Default)]
pub struct Whole(pub Option<i64>);

impl Whole {
    pub fn get<T: TryFrom<i64>>(self) -> Option<T> {
        self.0?.try_into().ok()
    }
}

impl<'de> Deserialize<'de> for Whole {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let exact = |number: f64| Some(number as i64).filter(|&whole| whole as f64 == number);
        serde_untagged::UntaggedEnumVisitor::new()
            .i64(|number| Ok(Some(number)))
            .u64(|number| Ok(number.try_into().ok()))
            .f64(|number| Ok(exact(number)))
            .string(|text| Ok(text.trim().parse().ok()))
            .unit(|| Ok(None))
            .deserialize(deserializer)
            .map(Self)
    }
}
