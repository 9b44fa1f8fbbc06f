//! Reads a pickled dict of plain data. Nothing is ever looked up or called: an opcode that would do so ends the reading.
//!
//! A pickle can name one value many times, and within itself. So values stay in one table and are never copied, and
//! serde walks them only as deep as the type that it fills, and only so many times.

use std::cell::Cell;
use std::hash::{Hash, Hasher};
use std::io::{BufRead, BufReader, Read};

use serde::de::value::{Error, MapDeserializer, SeqDeserializer};
use serde::de::{Error as _, IntoDeserializer, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};

/// The longest string holds a group's ranks.
const LONGEST_TEXT: u64 = 16 << 20;
const MOST_OPCODES: u64 = 1 << 26;
/// Entries share their frames, so a dump is walked several times over.
const VISITS_AN_OPCODE: u64 = 64;

/// A value's id is its place in the table, or from here on a small number itself, or one of the last three.
const SMALL: u32 = 1 << 31;
const NONE: u32 = u32::MAX - 2;
const FALSE: u32 = u32::MAX - 1;
const TRUE: u32 = u32::MAX;
/// The id of a slot of the memo that has not been set.
const UNSET: u32 = SMALL - 1;

type Bytes<'a> = BufReader<&'a mut dyn BufRead>;

#[derive(Clone, Copy)]
enum Value {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    /// With its place among the texts.
    Text(u32),
    List(Items),
    /// Keys and values in turn.
    Dict(Items),
}

/// A stretch of the pickle's `items`.
#[derive(Clone, Copy, Default)]
struct Items {
    start: u32,
    len: u32,
    capacity: u32,
}

enum Stop {
    CutOff,
    Refused(&'static str),
}

#[derive(Default)]
pub struct Pickle {
    pub is_cut_off: bool,
    values: Vec<Value>,
    texts: Vec<Box<str>>,
    items: Vec<u32>,
    stack: Vec<u32>,
    marks: Vec<usize>,
    memo: Vec<u32>,
    visits_left: Cell<u64>,
}

const CODE: &str = "a pickle that names a class or makes a call, which no dump does; nothing in it was run";
const NO_DICT: &str = "a pickle of something other than a dump";
const DAMAGED: Stop = Stop::Refused("a damaged pickle");

impl Pickle {
    /// The pickle, or as much as there is of it, or else what the bytes are instead.
    pub fn read(bytes: &mut dyn BufRead) -> Result<Self, &'static str> {
        let (mut this, mut bytes) = (Self::default(), BufReader::new(bytes));
        for opcodes in 1..MOST_OPCODES {
            let is_cut_off = match this.step(&mut bytes) {
                // A large list of numbers is not worth reading to its end.
                Ok(true) if this.stack.len() == 2 && matches!(this.values[..], [Value::List(_), ..]) => {
                    return Err(NO_DICT);
                }
                Ok(true) => continue,
                Ok(false) => false,
                Err(Stop::CutOff) => true,
                Err(Stop::Refused(what)) => return Err(what),
            };
            this.visits_left.set(opcodes * VISITS_AN_OPCODE);
            return if is_cut_off {
                this.salvage()
            } else {
                Some(this).filter(|it| !it.stack.is_empty()).ok_or(NO_DICT)
            };
        }
        Err("a pickle with more values than any dump has")
    }

    pub fn root(&self) -> Node<'_> {
        Node { pickle: self, id: self.stack[0] }
    }

    /// Runs one opcode, and says whether more follow.
    #[inline(always)]
    fn step(&mut self, bytes: &mut Bytes<'_>) -> Result<bool, Stop> {
        match number::<1>(bytes)? as u8 {
            b'.' => return Ok(false),
            0x80 => _ = number::<1>(bytes)?,
            0x95 => _ = number::<8>(bytes)?,
            b'(' => self.marks.push(self.stack.len()),
            b'N' => self.stack.push(NONE),
            0x88 => self.stack.push(TRUE),
            0x89 => self.stack.push(FALSE),
            b'K' => self.push(Value::Int(number::<1>(bytes)? as i64)),
            b'M' => self.push(Value::Int(number::<2>(bytes)? as i64)),
            b'J' => self.push(Value::Int((number::<4>(bytes)? as i32).into())),
            0x8a => self.push(long(bytes)?),
            b'G' => self.push(Value::Float(f64::from_bits(number::<8>(bytes)?.swap_bytes()))),
            0x8c | b'U' | b'C' => self.push_text(number::<1>(bytes)?, bytes)?,
            b'X' | b'T' | b'B' => self.push_text(number::<4>(bytes)?, bytes)?,
            b'}' => self.push(Value::Dict(Items::default())),
            b']' | b')' => self.push(Value::List(Items::default())),
            opcode @ 0x85..=0x87 => self.last(usize::from(opcode - 0x84)).and_then(|first| self.tuple(first))?,
            b't' => self.marked().and_then(|first| self.tuple(first))?,
            b'a' => self.extend(self.last(1)?)?,
            b's' => self.extend(self.last(2)?)?,
            b'e' | b'u' => self.marked().and_then(|first| self.extend(first))?,
            b'q' => self.remember(number::<1>(bytes)? as usize)?,
            b'r' => self.remember(number::<4>(bytes)? as usize)?,
            0x94 => self.remember(self.memo.len())?,
            b'h' => self.recall(number::<1>(bytes)? as usize)?,
            b'j' => self.recall(number::<4>(bytes)? as usize)?,
            b'c' | b'i' | b'o' | b'R' | b'b' | b'P' | b'Q' | 0x81..=0x84 | 0x92 | 0x93 => {
                return Err(Stop::Refused(CODE));
            }
            // A file system may fill up with zeros what a killed writer did not get to.
            0 => return Err(Stop::CutOff),
            _ => return Err(Stop::Refused(NO_DICT)),
        }
        Ok(true)
    }

    #[inline]
    fn push(&mut self, value: Value) {
        match value {
            Value::Int(number) if (0..(NONE - SMALL).into()).contains(&number) => {
                self.stack.push(SMALL + number as u32)
            }
            _ => {
                self.stack.push(self.values.len() as u32);
                self.values.push(value);
            }
        }
    }

    fn push_text(&mut self, length: u64, bytes: &mut Bytes<'_>) -> Result<(), Stop> {
        let mut text = vec![0; Some(length).filter(|&it| it <= LONGEST_TEXT).ok_or(Stop::Refused(NO_DICT))? as usize];
        bytes.read_exact(&mut text).map_err(|_| Stop::CutOff)?;
        self.push(Value::Text(self.texts.len() as u32));
        self.texts
            .push(String::from_utf8(text).unwrap_or_else(|it| String::from_utf8_lossy(it.as_bytes()).into()).into());
        Ok(())
    }

    /// Picklers number their slots in order, so one far beyond the values that there are is damage.
    fn remember(&mut self, slot: usize) -> Result<(), Stop> {
        let &id = self.stack.last().filter(|_| slot <= self.memo.len().max(self.values.len() + 256)).ok_or(DAMAGED)?;
        self.memo.resize(self.memo.len().max(slot + 1), UNSET);
        self.memo[slot] = id;
        Ok(())
    }

    #[inline]
    fn recall(&mut self, slot: usize) -> Result<(), Stop> {
        self.memo.get(slot).filter(|&&id| id != UNSET).map(|&id| self.stack.push(id)).ok_or(DAMAGED)
    }

    /// Where the last values are on the stack.
    fn last(&self, count: usize) -> Result<usize, Stop> {
        self.stack.len().checked_sub(count).ok_or(DAMAGED)
    }

    /// Where the values after the last mark are on the stack.
    fn marked(&mut self) -> Result<usize, Stop> {
        self.marks.pop().filter(|&mark| mark <= self.stack.len()).ok_or(DAMAGED)
    }

    fn tuple(&mut self, first: usize) -> Result<(), Stop> {
        self.push(Value::List(Items::default()));
        self.stack[first..].rotate_right(1);
        self.extend(first + 1)
    }

    /// Moves the stack's values from `first` on into the list or dict below them.
    fn extend(&mut self, first: usize) -> Result<(), Stop> {
        let below = first.checked_sub(1).and_then(|below| self.values.get_mut(self.stack[below] as usize));
        let new = self.stack.drain(first..);
        let Some(Value::List(old) | Value::Dict(old)) = below else { return Err(DAMAGED) };
        let (kept, len) = (old.len as usize, old.len + new.len() as u32);
        if len > old.capacity {
            let start = self.items.len();
            self.items.extend_from_within(old.start as usize..old.start as usize + kept);
            (old.start, old.capacity) = (start as u32, len.max(2 * old.capacity));
            self.items.resize(start + old.capacity as usize, NONE);
        }
        self.items[old.start as usize..][kept..len as usize].copy_from_slice(new.as_slice());
        old.len = len;
        Ok(())
    }

    /// Closes the dict and the list in it that were being written. What lay deeper is left empty.
    fn salvage(mut self) -> Result<Self, &'static str> {
        while !self.marks.is_empty() {
            match (self.marks.len(), self.marked()) {
                (..=2, Ok(first)) => _ = self.extend(first),
                (_, Ok(first)) => self.stack.truncate(first),
                (_, Err(_)) => {}
            }
        }
        self.is_cut_off = true;
        if self.stack.is_empty() { Err("a pickle that is cut off at its start") } else { Ok(self) }
    }
}

#[inline(always)]
fn number<const WIDTH: usize>(bytes: &mut Bytes<'_>) -> Result<u64, Stop> {
    let mut word = [0; 8];
    match bytes.buffer().first_chunk::<WIDTH>() {
        Some(ready) => {
            word[..WIDTH].copy_from_slice(ready);
            bytes.consume(WIDTH);
        }
        None => bytes.read_exact(&mut word[..WIDTH]).map_err(|_| Stop::CutOff)?,
    }
    Ok(u64::from_le_bytes(word))
}

fn long(bytes: &mut Bytes<'_>) -> Result<Value, Stop> {
    let width = number::<1>(bytes)?;
    // The bytes come in at the top, so that shifting them down extends the sign.
    let word = (0..width).try_fold(0, |word, _| Ok(word >> 8 | number::<1>(bytes)? << 56))?;
    Ok(if width > 8 { Value::None } else { Value::Int((word as i64).unbounded_shr(64 - 8 * width as u32)) })
}

/// One value of a pickle.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    pickle: &'a Pickle,
    id: u32,
}

impl<'a> Node<'a> {
    #[inline]
    fn value(self) -> Value {
        match self.id {
            ..SMALL => self.pickle.values[self.id as usize],
            SMALL..NONE => Value::Int((self.id - SMALL).into()),
            NONE => Value::None,
            FALSE | TRUE => Value::Bool(self.id == TRUE),
        }
    }

    fn text(self) -> Option<&'a str> {
        if let Value::Text(at) = self.value() { Some(&self.pickle.texts[at as usize]) } else { None }
    }

    fn ids(self) -> &'a [u32] {
        let (Value::List(items) | Value::Dict(items)) = self.value() else { return &[] };
        &self.pickle.items[items.start as usize..][..items.len as usize]
    }

    /// A list's items, or a dict's keys and values.
    pub fn items(self) -> impl Iterator<Item = Self> {
        self.ids().iter().map(move |&id| Self { id, ..self })
    }

    fn pairs(self) -> impl Iterator<Item = (Self, Self)> {
        self.ids().as_chunks().0.iter().map(move |&[key, id]| (Self { id: key, ..self }, Self { id, ..self }))
    }

    pub fn field(self, name: &str) -> Option<Self> {
        self.pairs().find(|(key, _)| key.text() == Some(name)).map(|(_, value)| value)
    }

    fn pay(self, visits: usize) -> Result<(), Error> {
        let left = self.pickle.visits_left.get().checked_sub(visits as u64);
        left.map(|left| self.pickle.visits_left.set(left)).ok_or_else(|| Error::custom("it repeats too much"))
    }
}

/// Lists of the very same values are alike. A long one counts as itself alone, so that hashing it costs little.
impl Hash for Node<'_> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let is_short_list = matches!(self.value(), Value::List(items) if items.len <= 256);
        if is_short_list { Ok(self.ids()) } else { Err(self.id) }.hash(hasher);
    }
}

impl<'a> Deserializer<'a> for Node<'a> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        self.pay(1 + self.text().map_or(0, str::len) / 256)?;
        match self.value() {
            Value::None => visitor.visit_unit(),
            Value::Bool(flag) => visitor.visit_bool(flag),
            Value::Int(number) => visitor.visit_i64(number),
            Value::Float(number) => visitor.visit_f64(number),
            Value::Text(at) => visitor.visit_borrowed_str(&self.pickle.texts[at as usize]),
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
