//! MessagePack from a slice, for serde.
//!
//! Decoding is most of the time that it takes to read a trace. A general deserializer pays at every value for a reader
//! that may block and for a large error type, and cannot pass over a value without visiting it.

use std::fmt;

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

/// No record nests deeper than this, in this release or a later one.
const MAX_DEPTH: u32 = 32;
const NIL: u8 = 0xc0;
/// A newtype of this name is given its value's encoded bytes.
pub(crate) const AS_BYTES: &str = "as bytes";

/// Boxed twice so as to be one word, which keeps every result small.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Malformed(Box<Box<str>>);

impl de::Error for Malformed {
    #[cold]
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self(Box::new(message.to_string().into()))
    }
}

type Result<T> = std::result::Result<T, Malformed>;

#[cold]
pub(crate) fn malformed<T>(problem: &str) -> Result<T> {
    Err(de::Error::custom(problem))
}

pub(crate) struct Input<'a> {
    pub rest: &'a [u8],
    depth: u32,
}

/// A value, or the start of one that holds others.
enum Head<'a> {
    Nil,
    Bool(bool),
    Unsigned(u64),
    Signed(i64),
    Text(&'a [u8]),
    Bytes(&'a [u8]),
    Array(usize),
    Map(usize),
    Float(f64),
    /// An extension, which no field has.
    Other,
}

impl<'a> Input<'a> {
    #[inline]
    pub fn new(rest: &'a [u8]) -> Self {
        Self { rest, depth: 0 }
    }

    /// Enters the array that comes next.
    #[inline(always)]
    pub fn array(&mut self) -> Result<Elements<'_, 'a>> {
        match self.head()? {
            Head::Array(left) => Ok(Elements { input: self, left }),
            _ => malformed("needed an array"),
        }
    }

    /// Passes over a nil, if that comes next.
    #[inline(always)]
    pub fn takes_nil(&mut self) -> bool {
        self.rest.strip_prefix(&[NIL]).map(|rest| self.rest = rest).is_some()
    }

    /// Appends the next value as words, which differ for any two that do. `None` if it is malformed.
    #[inline(always)]
    pub fn words(&mut self, words: &mut Vec<u64>) -> Option<()> {
        match *self.rest {
            [byte @ (..=0x7f | NIL | 0xc2 | 0xc3), ref rest @ ..] => {
                self.rest = rest;
                words.push(byte.into());
            }
            [marker @ 0xcc..=0xcf, ..] => words.extend([marker.into(), self.unsigned().ok()?]),
            _ => {
                let word = |bytes: &[u8]| bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
                words.extend(self.skip(1).ok()?.chunks(8).map(word));
            }
        }
        Some(())
    }

    #[inline(always)]
    pub fn unsigned(&mut self) -> Result<u64> {
        match self.head()? {
            Head::Unsigned(value) => Ok(value),
            Head::Signed(value @ 0..) => Ok(value.cast_unsigned()),
            _ => malformed("needed an unsigned integer"),
        }
    }

    #[inline]
    pub fn bytes(&mut self) -> Result<&'a [u8]> {
        match self.head()? {
            Head::Bytes(bytes) => Ok(bytes),
            _ => malformed("needed bytes"),
        }
    }

    /// Passes over some values, and returns their bytes.
    pub fn skip(&mut self, mut values: usize) -> Result<&'a [u8]> {
        let start = self.rest;
        while values > 0 {
            values = values.saturating_add(match self.head()? {
                Head::Array(len) => len,
                Head::Map(len) => len.saturating_mul(2),
                _ => 0,
            }) - 1;
        }
        Ok(&start[..start.len() - self.rest.len()])
    }

    #[inline(always)]
    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..len).map_or_else(|| malformed("it ends too soon"), Ok)
    }

    #[inline(always)]
    fn number<const BYTES: usize>(&mut self) -> Result<u64> {
        let mut word = [0; 8];
        word[8 - BYTES..].copy_from_slice(self.take(BYTES)?);
        Ok(u64::from_be_bytes(word))
    }

    #[inline(always)]
    fn head(&mut self) -> Result<Head<'a>> {
        Ok(match self.take(1)?[0] {
            small @ ..=0x7f => Head::Unsigned(small.into()),
            marker @ 0x90..=0x9f => Head::Array((marker & 0xf).into()),
            marker @ 0xa0..=0xbf => Head::Text(self.take((marker & 0x1f).into())?),
            NIL => Head::Nil,
            marker @ (0xc2 | 0xc3) => Head::Bool(marker == 0xc3),
            0xcc => Head::Unsigned(self.number::<1>()?),
            0xcd => Head::Unsigned(self.number::<2>()?),
            0xce => Head::Unsigned(self.number::<4>()?),
            0xcf => Head::Unsigned(self.number::<8>()?),
            marker => return self.rarer_head(marker),
        })
    }

    fn rarer_head(&mut self, marker: u8) -> Result<Head<'a>> {
        let len = match marker {
            0x80..=0x8f => (marker & 0xf).into(),
            0xc4 | 0xc7 | 0xd0 | 0xd9 => self.number::<1>()?,
            0xc5 | 0xc8 | 0xd1 | 0xda | 0xdc | 0xde => self.number::<2>()?,
            0xc6 | 0xc9 | 0xca | 0xd2 | 0xdb | 0xdd | 0xdf => self.number::<4>()?,
            0xcb | 0xd3 => self.number::<8>()?,
            0xd4..=0xd8 => 1 << (marker - 0xd4),
            0xe0.. => return Ok(Head::Signed(marker.cast_signed().into())),
            _ => return malformed("a byte starts no value"),
        };
        Ok(match marker {
            0xd0 => Head::Signed((len as i8).into()),
            0xd1 => Head::Signed((len as i16).into()),
            0xd2 => Head::Signed((len as i32).into()),
            0xd3 => Head::Signed(len.cast_signed()),
            0xca => Head::Float(f32::from_bits(len as u32).into()),
            0xcb => Head::Float(f64::from_bits(len)),
            0xd9..=0xdb => Head::Text(self.take(len as usize)?),
            0xdc | 0xdd => Head::Array(len as usize),
            0x80..=0x8f | 0xde | 0xdf => Head::Map(len as usize),
            0xc4..=0xc6 => Head::Bytes(self.take(len as usize)?),
            0xc7..=0xc9 | 0xd4..=0xd8 => self.take(len as usize + 1).map(|_| Head::Other)?,
            _ => Head::Other,
        })
    }

    #[inline]
    fn nested<T>(&mut self, left: usize, visit: impl FnOnce(&mut Elements<'_, 'a>) -> Result<T>) -> Result<T> {
        if self.depth == MAX_DEPTH {
            return malformed("it nests too deeply");
        }
        self.depth += 1;
        let mut elements = Elements { input: self, left };
        let (value, left) = (visit(&mut elements)?, elements.left);
        self.depth -= 1;
        if left == 0 { Ok(value) } else { malformed("an array is too long") }
    }
}

impl<'a> de::Deserializer<'a> for &mut Input<'a> {
    type Error = Malformed;

    #[inline]
    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        match self.head()? {
            Head::Nil => visitor.visit_unit(),
            Head::Bool(value) => visitor.visit_bool(value),
            Head::Unsigned(value) => visitor.visit_u64(value),
            Head::Signed(value) => visitor.visit_i64(value),
            Head::Float(value) => visitor.visit_f64(value),
            Head::Text(bytes) => visitor.visit_borrowed_str(str::from_utf8(bytes).map_err(de::Error::custom)?),
            Head::Array(len) => self.nested(len, |elements| visitor.visit_seq(elements)),
            Head::Map(len) => self.nested(len, |elements| visitor.visit_map(elements)),
            Head::Bytes(_) | Head::Other => malformed("a value is of a type that its field cannot have"),
        }
    }

    #[inline]
    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        match self.rest {
            [NIL, rest @ ..] => {
                self.rest = rest;
                visitor.visit_none()
            }
            _ => visitor.visit_some(self),
        }
    }

    #[inline]
    fn deserialize_newtype_struct<V: Visitor<'a>>(self, name: &'static str, visitor: V) -> Result<V::Value> {
        if name == AS_BYTES { visitor.visit_bytes(self.skip(1)?) } else { visitor.visit_newtype_struct(self) }
    }

    fn deserialize_ignored_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        self.skip(1).and_then(|_| visitor.visit_unit())
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    serde::forward_to_deserialize_any! {
        <W: Visitor<'a>>
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct seq tuple
        tuple_struct map struct enum identifier
    }
}

/// What is left of an array or a map.
pub(crate) struct Elements<'i, 'a> {
    input: &'i mut Input<'a>,
    left: usize,
}

impl<'a> Elements<'_, 'a> {
    /// The next element modulo 2⁶⁴, unless it is nil or there is none.
    #[inline(always)]
    pub fn next_integer(&mut self) -> Result<Option<u64>> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        match self.input.head()? {
            Head::Unsigned(value) => Ok(Some(value)),
            Head::Signed(value) => Ok(Some(value.cast_unsigned())),
            Head::Nil => Ok(None),
            _ => malformed("needed an integer"),
        }
    }

    /// Passes over the rest of an array, which has been read elsewhere and is followed by `rest`.
    #[inline]
    pub fn end_at(&mut self, rest: &'a [u8]) {
        (self.left, self.input.rest) = (0, rest);
    }

    /// The array that is left if `bytes` has this many of its elements.
    pub fn of<'i>(input: &'i mut Input<'a>, left: usize) -> Elements<'i, 'a> {
        Elements { input, left }
    }

    /// How many elements are left.
    #[inline]
    pub fn len(&self) -> usize {
        self.left
    }

    /// How many elements are left, and the bytes that begin with them.
    #[inline]
    pub fn place(&self) -> (usize, &'a [u8]) {
        (self.left, self.input.rest)
    }

    /// Passes over the rest of an array. Returns how many elements that is, and their bytes.
    pub fn skip(&mut self) -> Result<(usize, &'a [u8])> {
        let left = std::mem::take(&mut self.left);
        Ok((left, self.input.skip(left)?))
    }
}

impl<'a> SeqAccess<'a> for Elements<'_, 'a> {
    type Error = Malformed;

    #[inline(always)]
    fn next_element_seed<T: DeserializeSeed<'a>>(&mut self, seed: T) -> Result<Option<T::Value>> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        seed.deserialize(&mut *self.input).map(Some)
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.left.min(self.input.rest.len()))
    }
}

impl<'a> MapAccess<'a> for Elements<'_, 'a> {
    type Error = Malformed;

    fn next_key_seed<K: DeserializeSeed<'a>>(&mut self, seed: K) -> Result<Option<K::Value>> {
        self.next_element_seed(seed)
    }

    fn next_value_seed<V: DeserializeSeed<'a>>(&mut self, seed: V) -> Result<V::Value> {
        seed.deserialize(&mut *self.input)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde::Deserialize;

    use super::Input;

    #[test]
    fn reads_and_skips_every_width_that_the_library_writes() {
        let signed: Vec<i64> = (0..63).flat_map(|bits| [1 << bits, -(1 << bits), -(1 << bits) - 1]).collect();
        let texts: Vec<_> = [0, 31, 32, 256, 70_000].map(|len| "x".repeat(len)).into();
        let maps: Vec<BTreeMap<u32, bool>> =
            [1, 16, 70_000].map(|len| (0..len).map(|key| (key, true)).collect()).into();
        let value = (signed, texts, maps, vec![Some(u64::MAX), None], vec![0u8; 70_000]);
        let bytes = rmp_serde::to_vec(&value).unwrap();
        assert_eq!(value, Deserialize::deserialize(&mut Input::new(&bytes)).unwrap());

        // Two floats, bytes and two extensions, as a later release might append them.
        let others = b"\xca1234\xcb12345678\xc4\x02ab\xd5\x01ab\xc7\x01\x01a";
        let both = [&bytes, &others[..], b"!"].concat();
        assert_eq!(Input::new(&both).skip(6).unwrap().len(), both.len() - 1);
        assert!(Input::new(&bytes[..bytes.len() - 1]).skip(1).is_err());
    }
}
