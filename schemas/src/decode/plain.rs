//! Reads plain records and repeats, as shards and format 1 have them, straight to rows.
//!
//! One pass over a record takes out its values, and leaves a few words that stand for the rest. Only the first record with
//! those words is decoded, to make their template.

use rustc_hash::FxHashMap;

use super::{Walk, give, lost, note_skipped};
use crate::sink::Sink;
use crate::stacks::Stacks;
use crate::stream::{REPEAT, may_be_repeated};
use crate::unpack::{Elements, Input, Malformed, malformed};
use crate::{Record, rows};

const RETURN: u64 = 22;

/// What a field is to a row. A number is its place among the row's values, as [`rows`] lays them out.
#[derive(Clone, Copy)]
enum Field {
    Fixed,
    Key,
    Value(usize),
    /// A value of 32 bits.
    Id,
    /// A value only if the op has splits.
    Count(usize),
    Splits,
}

#[derive(Clone, Copy)]
struct Template<T> {
    handle: T,
    may_be_repeated: bool,
}

/// A record of the run that is no repeat.
#[derive(Clone, Copy)]
enum Literal {
    /// Where it begins. Most are never repeated, so one is read a second time rather than kept.
    Unread(u32),
    /// Its place in `PlainReader::repeated`.
    Repeated(u32),
}

/// Reads one rank's runs.
pub(crate) struct PlainReader<'a, T> {
    stacks: &'a Stacks,
    /// If not, it passes over `run` and `group` records.
    with_world: bool,
    templates: FxHashMap<Box<[u64]>, Template<T>>,
    /// That of a `return` with no fields, which a third of all records are.
    bare_return: Option<T>,
    words: Vec<u64>,
    values: Vec<u64>,
    literals: Vec<Literal>,
    /// The template of each literal that has been repeated, and the values that it last had.
    repeated: Vec<(T, Vec<u64>)>,
}

impl<'a, T: Copy> PlainReader<'a, T> {
    pub fn new(stacks: &'a Stacks, with_world: bool) -> Self {
        let (templates, words, values, literals, repeated) = Default::default();
        Self { stacks, with_world, templates, bare_return: None, words, values, literals, repeated }
    }

    /// Takes at most `left` records, and counts those down. What it cannot read, it says in a `lost` record.
    pub fn read<S: Sink<Template = T>>(&mut self, run: &[u8], left: &mut u64, sink: &mut S) {
        if self.templates.len() > S::MOST_TEMPLATES {
            self.templates.clear();
            self.bare_return = None;
            sink.forget_templates();
        }
        self.literals.clear();
        self.repeated.clear();
        self.read_all(run, left, sink).unwrap_or_else(|error| sink.entry(lost(&error)));
    }

    fn read_all(&mut self, run: &[u8], left: &mut u64, sink: &mut impl Sink<Template = T>) -> Result<(), Malformed> {
        let (mut walk, mut has_skipped) = (Walk::new(run), false);
        while *left > 0 && !walk.is_over() {
            *left -= 1;
            let start = run.len() - walk.input.rest.len();
            let (code, t_ns, mut fields) = walk.next()?;
            let (template, values) = if code == REPEAT {
                self.repeat(run, &mut fields, sink)?
            } else {
                self.literals.push(Literal::Unread(start as u32));
                if let (RETURN, 0, Some(template)) = (code, fields.len(), self.bare_return) {
                    (template, &[][..])
                } else if let Some(template) = self.row(code, &mut fields, sink)? {
                    (template.handle, &self.values[..])
                } else {
                    if !give(code, t_ns, &mut fields, self.stacks, self.with_world, sink)? {
                        note_skipped(&mut has_skipped, sink);
                    }
                    continue;
                }
            };
            sink.row(template, t_ns, values);
        }
        Ok(())
    }

    /// Takes the fields of a row, and leaves its values in `self.values`. Takes nothing of any other record.
    #[inline(always)]
    fn row(
        &mut self,
        code: u64,
        fields: &mut Elements<'_, '_>,
        sink: &mut impl Sink<Template = T>,
    ) -> Result<Option<Template<T>>, Malformed> {
        let (count, bytes) = fields.place();
        let mut input = Input::new(bytes);
        if self.scan(code, count, &mut input).is_none() {
            return Ok(None);
        }
        match self.templates.get(&self.words[..]) {
            Some(&template) => {
                fields.end_at(input.rest);
                Ok(Some(template))
            }
            None => self.add_template(code, fields, sink),
        }
    }

    #[inline(never)]
    fn add_template(
        &mut self,
        code: u64,
        fields: &mut Elements<'_, '_>,
        sink: &mut impl Sink<Template = T>,
    ) -> Result<Option<Template<T>>, Malformed> {
        let is_bare_return = (code, fields.len()) == (RETURN, 0);
        let Some(mut record) = Record::read_array(code, fields)? else { return Ok(None) };
        rows::split(&mut record, &mut self.values);
        let template = Template { handle: sink.template(&record), may_be_repeated: may_be_repeated(&record) };
        self.templates.insert(self.words[..].into(), template);
        self.bare_return = self.bare_return.or(is_bare_return.then_some(template.handle));
        Ok(Some(template))
    }

    /// Fills `self.words` and `self.values`. `None` if the record is no row, or is malformed.
    #[inline(always)]
    fn scan(&mut self, code: u64, count: usize, input: &mut Input<'_>) -> Option<()> {
        use Field::{Count, Fixed as F, Id, Key, Splits, Value};
        let Self { words, values, .. } = self;
        words.clear();
        words.push(code);
        values.clear();
        values.extend([0; 5]);
        let mut scanner = Scanner { words, values, input, left: count, counts_at: [0; 2] };
        let len = match code {
            20 => {
                scanner.fields([Key, F, F, Count(3), Count(4), F, F, Value(1), F, F, F, Value(2), F, F, F, F, F])?;
                scanner.fields([Splits, Splits])?;
                scanner.end_op()
            }
            21 => scanner.fields([Key]).map(|()| 1)?,
            22 | 23 | 27 => 0,
            24 | 25 | 28 | 29 => scanner.fields([Id]).map(|()| 1)?,
            30 => scanner.fields([F, F, F, Id]).map(|()| 1)?,
            31 => scanner.fields([Value(0)]).map(|()| 1)?,
            40 => scanner.fields([Key, Value(1), Value(2), Value(4), F, F, F, Value(3)]).map(|()| 5)?,
            41 => scanner.fields([Key, Value(1), Value(2)]).map(|()| 3)?,
            49 => scanner.fields([Value(0), Value(1)]).map(|()| 2)?,
            _ => return None,
        };
        (0..scanner.left).try_for_each(|_| scanner.input.words(scanner.words))?;
        values.truncate(len);
        Some(())
    }

    #[inline(always)]
    fn repeat(
        &mut self,
        run: &[u8],
        fields: &mut Elements<'_, '_>,
        sink: &mut impl Sink<Template = T>,
    ) -> Result<(T, &[u64]), Malformed> {
        let Some(place) = fields.next_integer()? else { return malformed("missing field `n`") };
        let dseq = fields.next_integer()?.unwrap_or(0);
        if fields.len() > 0 {
            fields.skip()?;
        }
        let index = match self.literals.get(place as usize) {
            Some(&Literal::Repeated(index)) => index as usize,
            _ => self.read_again(run, place as usize, sink)?,
        };
        let (template, values) = &mut self.repeated[index];
        values[0] = values[0].wrapping_add(dseq);
        Ok((*template, values))
    }

    #[inline(never)]
    fn read_again(&mut self, run: &[u8], place: usize, sink: &mut impl Sink<Template = T>) -> Result<usize, Malformed> {
        if let Some(&Literal::Unread(start)) = self.literals.get(place)
            && let (code, _, mut fields) = Walk::new(&run[start as usize..]).next()?
            && let Some(Template { handle, may_be_repeated: true }) = self.row(code, &mut fields, sink)?
        {
            self.literals[place] = Literal::Repeated(self.repeated.len() as u32);
            self.repeated.push((handle, self.values.clone()));
            return Ok(self.repeated.len() - 1);
        }
        malformed("it repeats none that can be repeated")
    }
}

/// Parts one record's fields into words and values.
struct Scanner<'s, 'a> {
    words: &'s mut Vec<u64>,
    values: &'s mut Vec<u64>,
    input: &'s mut Input<'a>,
    /// How many fields are left.
    left: usize,
    /// The places of an op's counts among the words.
    counts_at: [usize; 2],
}

impl Scanner<'_, '_> {
    #[inline(always)]
    fn fields<const N: usize>(&mut self, fields: [Field; N]) -> Option<()> {
        for field in fields {
            if self.left == 0 {
                break;
            }
            self.left -= 1;
            self.field(field)?;
        }
        Some(())
    }

    #[inline(always)]
    fn field(&mut self, field: Field) -> Option<()> {
        if matches!(field, Field::Fixed) {
            return self.input.words(self.words);
        }
        let is_nil = self.input.takes_nil();
        self.words.push(is_nil.into());
        match field {
            Field::Fixed => {}
            _ if is_nil => {}
            Field::Key => {
                (self.input.array().ok()?.len() == 3).then_some(())?;
                self.values[0] = self.input.unsigned().ok()?;
                self.input.words(self.words)?;
                self.input.words(self.words)?;
            }
            Field::Value(place) => self.values[place] = self.input.unsigned().ok()?,
            Field::Id => self.values[0] = u32::try_from(self.input.unsigned().ok()?).ok()?.into(),
            Field::Count(place) => {
                (self.values[place], self.counts_at[place - 3]) = (self.input.unsigned().ok()?, self.words.len());
                self.words.push(self.values[place]);
            }
            Field::Splits => {
                let len = self.input.array().ok()?.len();
                self.words.push(len as u64);
                (0..len).try_for_each(|_| self.input.unsigned().ok().map(|split| self.values.push(split)))?;
            }
        }
        Some(())
    }

    /// Returns how many values the op has.
    #[inline(always)]
    fn end_op(&mut self) -> usize {
        if self.values.len() == 5 {
            return 3;
        }
        self.counts_at.iter().filter(|&&at| at > 0).for_each(|&at| self.words[at] = 0);
        self.values.len()
    }
}
