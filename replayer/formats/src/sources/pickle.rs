//! Reads a pickled dict of plain data. Nothing is ever looked up or called: an opcode that would do so ends the reading.
//!
//! A pickle can name one value many times, and within itself. So values stay in one table and are never copied, and
//! serde walks them only as deep as the type that it fills, and only so many times.

use std::cell::Cell;
use std::io::BufRead;

use rustc_hash::FxHashMap;
use serde::de::value::{Error, MapDeserializer, SeqDeserializer};
use serde::de::{Error as _, IntoDeserializer, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};

/// The longest string holds a group's ranks.
const LONGEST_TEXT: u64 = 16 << 20;
const MOST_OPCODES: u64 = 1 << 26;
/// Entries share their frames, so a dump is walked several times over.
const VISITS_AN_OPCODE: u64 = 64;

enum Value {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(Box<str>),
    List(Vec<u32>),
    /// Keys and values in turn.
    Dict(Vec<u32>),
}

enum Stop {
    CutOff,
    Refused(&'static str),
}

#[derive(Default)]
pub struct Pickle {
    pub is_cut_off: bool,
    values: Vec<Value>,
    stack: Vec<u32>,
    marks: Vec<usize>,
    memo: FxHashMap<u64, u32>,
    visits_left: Cell<u64>,
}

const CODE: &str = "a pickle that names a class or makes a call, which no dump does; nothing in it was run";
const NO_DICT: &str = "a pickle of something other than a dump";
const DAMAGED: Stop = Stop::Refused("a damaged pickle");

impl Pickle {
    /// The pickle, or as much as there is of it, or else what the bytes are instead.
    pub fn read(bytes: &mut dyn BufRead) -> Result<Self, &'static str> {
        let mut this = Self::default();
        for opcodes in 1..MOST_OPCODES {
            this.visits_left.set(opcodes * VISITS_AN_OPCODE);
            match this.step(bytes) {
                Err(Stop::Refused(what)) => return Err(what),
                Err(Stop::CutOff) => return this.salvage(),
                Ok(false) => return if this.stack.is_empty() { Err(NO_DICT) } else { Ok(this) },
                // A large list of numbers is not worth reading to its end.
                Ok(true) if matches!(this.values[..], [Value::List(_), _, ..]) => return Err(NO_DICT),
                Ok(true) => {}
            }
        }
        Err("a pickle with more values than any dump has")
    }

    pub fn root(&self) -> Node<'_> {
        Node { pickle: self, id: self.stack[0] }
    }

    /// Runs one opcode, and says whether more follow.
    fn step(&mut self, bytes: &mut dyn BufRead) -> Result<bool, Stop> {
        match number(bytes, 1)? as u8 {
            b'.' => return Ok(false),
            0x80 => _ = number(bytes, 1)?,
            0x95 => _ = number(bytes, 8)?,
            b'(' => self.marks.push(self.stack.len()),
            b'N' => self.push(Value::None),
            opcode @ (0x88 | 0x89) => self.push(Value::Bool(opcode == 0x88)),
            b'K' => self.push(Value::Int(number(bytes, 1)? as i64)),
            b'M' => self.push(Value::Int(number(bytes, 2)? as i64)),
            b'J' => self.push(Value::Int((number(bytes, 4)? as i32).into())),
            0x8a => self.push(long(bytes)?),
            b'G' => self.push(Value::Float(f64::from_bits(number(bytes, 8)?.swap_bytes()))),
            0x8c | b'U' | b'C' => self.push(text(bytes, 1)?),
            b'X' | b'T' | b'B' => self.push(text(bytes, 4)?),
            b'}' => self.push(Value::Dict(Vec::new())),
            b']' | b')' => self.push(Value::List(Vec::new())),
            opcode @ 0x85..=0x87 => self.take_last(usize::from(opcode - 0x84)).map(|it| self.push(Value::List(it)))?,
            b't' => self.take_marked().map(|items| self.push(Value::List(items)))?,
            b'a' => self.take_last(1).and_then(|items| self.extend(items))?,
            b's' => self.take_last(2).and_then(|items| self.extend(items))?,
            b'e' | b'u' => self.take_marked().and_then(|items| self.extend(items))?,
            b'q' => self.remember(number(bytes, 1)?)?,
            b'r' => self.remember(number(bytes, 4)?)?,
            0x94 => self.remember(self.memo.len() as u64)?,
            b'h' => self.stack.push(*self.memo.get(&number(bytes, 1)?).ok_or(DAMAGED)?),
            b'j' => self.stack.push(*self.memo.get(&number(bytes, 4)?).ok_or(DAMAGED)?),
            b'c' | b'i' | b'o' | b'R' | b'b' | b'P' | b'Q' | 0x81..=0x84 | 0x92 | 0x93 => {
                return Err(Stop::Refused(CODE));
            }
            // A file system may fill up with zeros what a killed writer did not get to.
            0 => return Err(Stop::CutOff),
            _ => return Err(Stop::Refused(NO_DICT)),
        }
        Ok(true)
    }

    fn push(&mut self, value: Value) {
        self.stack.push(self.values.len() as u32);
        self.values.push(value);
    }

    fn remember(&mut self, slot: u64) -> Result<(), Stop> {
        self.stack.last().map(|&id| _ = self.memo.insert(slot, id)).ok_or(DAMAGED)
    }

    fn take_last(&mut self, count: usize) -> Result<Vec<u32>, Stop> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).ok_or(DAMAGED)?))
    }

    fn take_marked(&mut self) -> Result<Vec<u32>, Stop> {
        let mark = self.marks.pop().ok_or(DAMAGED)?;
        self.take_last(self.stack.len().checked_sub(mark).ok_or(DAMAGED)?)
    }

    fn extend(&mut self, items: Vec<u32>) -> Result<(), Stop> {
        match self.stack.last().map(|&id| &mut self.values[id as usize]) {
            Some(Value::List(old) | Value::Dict(old)) => old.extend(items),
            _ => return Err(DAMAGED),
        }
        Ok(())
    }

    /// Closes the dict and the list in it that were being written. What lay deeper is left empty.
    fn salvage(mut self) -> Result<Self, &'static str> {
        while !self.marks.is_empty() {
            let is_shallow = self.marks.len() <= 2;
            _ = self.take_marked().and_then(|items| if is_shallow { self.extend(items) } else { Ok(()) });
        }
        self.is_cut_off = true;
        if self.stack.is_empty() { Err("a pickle that is cut off at its start") } else { Ok(self) }
    }
}

fn number(bytes: &mut dyn BufRead, width: usize) -> Result<u64, Stop> {
    let mut word = [0; 8];
    bytes.read_exact(&mut word[..width]).map_err(|_| Stop::CutOff)?;
    Ok(u64::from_le_bytes(word))
}

fn long(bytes: &mut dyn BufRead) -> Result<Value, Stop> {
    match number(bytes, 1)? as usize {
        0 => Ok(Value::Int(0)),
        width @ 1..=8 => Ok(Value::Int(((number(bytes, width)? << (64 - 8 * width)) as i64) >> (64 - 8 * width))),
        width => (0..width).try_for_each(|_| number(bytes, 1).map(drop)).map(|()| Value::None),
    }
}

fn text(bytes: &mut dyn BufRead, width: usize) -> Result<Value, Stop> {
    let length = Some(number(bytes, width)?).filter(|&length| length <= LONGEST_TEXT).ok_or(Stop::Refused(NO_DICT))?;
    let mut text = vec![0; length as usize];
    bytes.read_exact(&mut text).map_err(|_| Stop::CutOff)?;
    Ok(Value::Text(String::from_utf8_lossy(&text).into()))
}

/// One value of a pickle.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    pickle: &'a Pickle,
    id: u32,
}

impl<'a> Node<'a> {
    fn value(self) -> &'a Value {
        &self.pickle.values[self.id as usize]
    }

    /// A list's items, or a dict's keys and values.
    pub fn items(self) -> impl Iterator<Item = Self> {
        let ids = if let Value::List(ids) | Value::Dict(ids) = self.value() { &ids[..] } else { &[] };
        ids.iter().map(move |&id| Self { id, ..self })
    }

    fn pairs(self) -> impl Iterator<Item = (Self, Self)> {
        self.items().step_by(2).zip(self.items().skip(1).step_by(2))
    }

    pub fn field(self, name: &str) -> Option<Self> {
        self.pairs().find(|(key, _)| matches!(key.value(), Value::Text(key) if **key == *name)).map(|(_, value)| value)
    }

    fn pay(self, visits: usize) -> Result<(), Error> {
        let left = self.pickle.visits_left.get().checked_sub(visits as u64);
        left.map(|left| self.pickle.visits_left.set(left)).ok_or_else(|| Error::custom("it repeats too much"))
    }
}

impl<'a> Deserializer<'a> for Node<'a> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        self.pay(if let Value::Text(text) = self.value() { 1 + text.len() / 256 } else { 1 })?;
        match *self.value() {
            Value::None => visitor.visit_unit(),
            Value::Bool(flag) => visitor.visit_bool(flag),
            Value::Int(number) => visitor.visit_i64(number),
            Value::Float(number) => visitor.visit_f64(number),
            Value::Text(ref text) => visitor.visit_borrowed_str(text),
            Value::List(_) => visitor.visit_seq(SeqDeserializer::new(self.items())),
            Value::Dict(_) => visitor.visit_map(MapDeserializer::new(self.pairs())),
        }
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        if matches!(self.value(), Value::None) { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_ignored_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    forward_to_deserialize_any! {
        <V: Visitor<'a>>
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct newtype_struct seq
        tuple tuple_struct map struct enum identifier
    }
}

impl<'a> IntoDeserializer<'a, Error> for Node<'a> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
