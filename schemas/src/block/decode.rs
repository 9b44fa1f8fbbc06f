//! Unpacks a block, straight to rows.

use std::cell::Cell;
use std::slice::Iter;

use zstd::zstd_safe::DCtx;

use super::cache::TemplateCache;
use super::column::{self, BitReader};
use super::predict::{COLUMNS, Coder, Column, Layout, Predictor, Shape};
use super::{FIRST_TEMPLATE, MOST_NUMBERS, MOST_TEMPLATES, NEXT_TEMPLATE, WHOLE, may_be_template};
use crate::decode::{Decoder, note_skipped, type_and_time};
use crate::limits::{MAX_BLOCK_BYTES, MAX_EXPANSION};
use crate::sink::Sink;
use crate::stacks::{SharedStack, Stacks};
use crate::unpack::{Elements, Input, Malformed, malformed};
use crate::{Entry, Record, StackId, rows};

/// The stacks that a file holds once.
pub(crate) trait StackSource {
    fn stack(&self, number: u64, stacks: &Stacks) -> Option<&SharedStack>;
}

/// What a thread keeps from one block to the next, since a short rank would else be read in less time than this takes
/// to allocate.
#[derive(Default)]
struct Scratch {
    context: DCtx<'static>,
    body: Vec<u8>,
    numbers: Vec<u64>,
    values: Vec<u64>,
    predictor: Predictor,
}

thread_local! {
    static SCRATCH: Cell<Option<Box<Scratch>>> = const { Cell::new(None) };
}

/// A template as the sink knows it, unless it is that of a stack or of a type from a later release.
#[derive(Clone, Copy)]
struct Template<T> {
    handle: Option<T>,
    shape: Shape,
}

/// Reads one rank's blocks.
pub(crate) struct BlockReader<'a, T> {
    source: Option<&'a dyn StackSource>,
    /// The templates of earlier blocks, if there are several blocks.
    known: Option<TemplateCache<Template<T>>>,
    templates: Vec<Template<T>>,
}

impl<'a, T: Copy> BlockReader<'a, T> {
    pub fn new(source: Option<&'a dyn StackSource>, has_many_blocks: bool) -> Self {
        Self { source, known: has_many_blocks.then(TemplateCache::new), templates: Vec::new() }
    }

    /// Gives at most `left` records of the block with these fields, and counts those down.
    pub fn read(
        &mut self,
        fields: &mut Elements<'_, '_>,
        stacks: &Stacks,
        left: &mut u64,
        sink: &mut impl Sink<Template = T>,
    ) -> Result<(), Malformed> {
        let (count, bytes) = fields.skip()?;
        let mut input = Input::new(bytes);
        let (size, packed) = (input.unsigned()?, input.bytes()?);
        if size > MAX_BLOCK_BYTES.min(MAX_EXPANSION * bytes.len()) as u64 {
            let mebibytes = MAX_BLOCK_BYTES >> 20;
            return malformed(&format!("it unpacks to more than {mebibytes} MiB or {MAX_EXPANSION} times its size"));
        }
        let runs = if count > 2 { input.array()?.len() / 2 } else { 0 };
        let runs = (0..runs).map_while(|_| input.unsigned().ok().zip(input.unsigned().ok()));
        let numbers = runs.flat_map(|(first, count)| first..first.saturating_add(count));

        let mut scratch = SCRATCH.take().unwrap_or_default();
        scratch.body.clear();
        scratch.body.reserve(size as usize);
        let outcome = match scratch.context.decompress(&mut scratch.body, packed) {
            Ok(found) if found as u64 == size => self.read_body(&mut scratch, numbers, stacks, left, sink),
            _ => malformed("a block is no zstd frame of the size that it claims"),
        };
        SCRATCH.set(Some(scratch));
        outcome
    }

    fn read_body(
        &mut self,
        Scratch { body, numbers, values, predictor, .. }: &mut Scratch,
        mut stack_numbers: impl Iterator<Item = u64>,
        stacks: &Stacks,
        left: &mut u64,
        sink: &mut impl Sink<Template = T>,
    ) -> Result<(), Malformed> {
        let mut input = Input::new(body);
        if input.array()?.len() < 5 {
            return malformed("a block lacks a part");
        }
        predictor.reset();
        predictor.start_at(input.unsigned()?);
        let mut columns = read_columns(&mut input, numbers)?;
        self.read_templates(&mut input, predictor, values, sink)?;
        let mut whole_left = input.array()?.len();
        let mut whole = Decoder::new(input.rest, stacks);

        let ids = columns.rest[Column::Template as usize].as_slice();
        let ids = &ids[..ids.len().min(usize::try_from(*left).unwrap_or(usize::MAX))];
        *left -= ids.len() as u64;
        let (mut next_template, values) = (0, &mut values[..]);
        for &id in ids {
            let number = match id {
                WHOLE => {
                    whole_left = whole_left.checked_sub(1).map_or_else(|| malformed("a block lacks a record"), Ok)?;
                    whole.next_in_block(sink)?;
                    continue;
                }
                NEXT_TEMPLATE => {
                    next_template += 1;
                    next_template - 1
                }
                _ => (id - FIRST_TEMPLATE) as usize,
            };
            let Some(Template { handle, shape }) = self.templates.get(number) else {
                return malformed("a row has no template");
            };
            let t_ns = predictor.row(&mut columns, number, 0, values);
            if columns.has_run_out {
                return malformed("a column is too short");
            }
            match (handle, shape.layout) {
                (&Some(handle), _) => sink.row(handle, t_ns, &values[..shape.values as usize]),
                (None, Layout::Stack) => {
                    match stack_numbers.next().and_then(|number| self.source?.stack(number, stacks)) {
                        Some(stack) => sink.stack(t_ns, StackId(values[0] as u32), stack),
                        None => sink.entry(Entry::lost("both copies of a stack are missing or damaged")),
                    }
                }
                (None, _) => note_skipped(&mut whole.has_skipped, sink),
            }
        }
        Ok(())
    }

    fn read_templates<S: Sink<Template = T>>(
        &mut self,
        input: &mut Input<'_>,
        predictor: &mut Predictor,
        values: &mut Vec<u64>,
        sink: &mut S,
    ) -> Result<(), Malformed> {
        if self.known.as_ref().is_none_or(|known| known.len() > S::MOST_TEMPLATES) {
            self.known.iter_mut().for_each(|known| *known = TemplateCache::new());
            sink.forget_templates();
        }
        let (count, mut most_values) = (input.array()?.len(), 0);
        if count > MOST_TEMPLATES {
            return malformed("a block has too many templates");
        }
        self.templates.clear();
        self.templates.reserve(count);
        for _ in 0..count {
            let template = match &mut self.known {
                None => read_template(input, values, sink)?,
                Some(known) => known.take(input, |input| read_template(input, values, sink))?,
            };
            most_values = most_values.max(template.shape.values as usize);
            predictor.add(template.shape);
            self.templates.push(template);
        }
        values.resize(most_values, 0);
        Ok(())
    }
}

#[inline]
fn read_template<S: Sink>(
    input: &mut Input<'_>,
    values: &mut Vec<u64>,
    sink: &mut S,
) -> Result<Template<S::Template>, Malformed> {
    let mut fields = input.array()?;
    let (code, t_ns) = type_and_time(&mut fields, &mut 0)?;
    let Some(record) = &mut Record::read_array(code, &mut fields)? else {
        return Ok(Template { handle: None, shape: Shape::unknown(t_ns.is_some()) });
    };
    let Some(shape) = may_be_template(record).then(|| Shape::of(record, t_ns.is_some())).flatten() else {
        return malformed("a template is of a record that cannot be a row");
    };
    Ok(Template { handle: rows::split(record, values).then(|| sink.template(record)), shape })
}

fn read_columns<'n>(input: &mut Input<'_>, numbers: &'n mut Vec<u64>) -> Result<Columns<'n>, Malformed> {
    let (rest, len) = (input.rest, input.bytes()?.len());
    let mut bits = BitReader::new(&rest[rest.len() - input.rest.len() - len..], len);
    let (count, mut ends, mut found) = (input.array()?.len(), [0; COLUMNS], 0);
    for (index, end) in ends.iter_mut().enumerate() {
        if index < count {
            let rest = input.array()?.len().saturating_sub(2);
            let (factor, tokens) = (input.unsigned()?, input.bytes()?);
            input.skip(rest)?;
            let most = found + tokens.len();
            if most > MOST_NUMBERS {
                return malformed("a block has too many numbers");
            } else if most > found {
                numbers.resize(most.max(numbers.len()), 0);
                let bits = (!column::recurs(index)).then_some(&mut bits);
                found += column::read(factor, tokens, bits, &mut numbers[found..most])?;
            }
        }
        *end = found;
    }
    input.skip(count.saturating_sub(COLUMNS))?;
    let rest = std::array::from_fn(|index| numbers[index.checked_sub(1).map_or(0, |it| ends[it])..ends[index]].iter());
    Ok(Columns { rest, has_run_out: false })
}

struct Columns<'a> {
    rest: [Iter<'a, u64>; COLUMNS],
    has_run_out: bool,
}

impl Coder for Columns<'_> {
    #[inline(always)]
    fn number(&mut self, column: Column, predicted: u64, _: u64) -> u64 {
        let Some(&error) = self.rest[column as usize].next() else {
            self.has_run_out = true;
            return 0;
        };
        predicted.wrapping_add(error)
    }

    #[inline(always)]
    fn derived(&mut self, column: Column, predicted: u64, _: impl FnOnce() -> u64) -> u64 {
        self.number(column, predicted, 0)
    }

    fn splits(&mut self, unit: u64, middle: u64, splits: &mut [u64]) {
        let column = &mut self.rest[Column::Split as usize];
        let Some((errors, rest)) = column.as_slice().split_at_checked(splits.len()) else {
            return self.has_run_out = true;
        };
        splits
            .iter_mut()
            .zip(errors)
            .for_each(|(split, &error)| *split = middle.wrapping_add(error).wrapping_mul(unit));
        *column = rest.iter();
    }
}
