//! Collects records, and packs them as a block.

use std::cell::RefCell;
use std::sync::Arc;

use rmp::encode::{write_array_len, write_bin, write_nil, write_uint};
use zstd::zstd_safe::zstd_sys::ZSTD_EndDirective::{ZSTD_e_end, ZSTD_e_flush};
use zstd::zstd_safe::{CCtx, CParameter, InBuffer, OutBuffer};

use super::column::{self, BitWriter};
use super::predict::{COLUMNS, Coder, Column, Predictor, Shape};
use super::{BLOCK, FIRST_TEMPLATE, NEXT_TEMPLATE, WHOLE};
use crate::limits::MAX_EXPANSION;
use crate::stream::Encoder;
use crate::{Frame, Record, Stack, StackId};

/// zstd takes as much time at higher levels as all else together, for a few percent.
const LEVEL: i32 = 1;
/// Tokens of noise match by chance. Such matches save nothing, and are slow to read.
const MIN_MATCH: u32 = 7;
/// A part of a block with so many bytes is worth an entropy table of its own.
const OWN_TABLE: usize = 2560;
/// About what a record takes in a shard. A block's size is reckoned in those bytes.
const ROW_WEIGHT: usize = 16;

const INFALLIBLE: &str = "writing to a Vec cannot fail";

/// A block whose stacks have no numbers yet.
pub(crate) struct Block {
    size: usize,
    packed: Vec<u8>,
    pub stacks: Vec<Arc<[Frame]>>,
}

impl Block {
    /// Appends it as a record. `numbers` are those of its stacks.
    pub fn write(&self, numbers: &[u32], out: &mut Vec<u8>) {
        let runs = Vec::from_iter(numbers.chunk_by(|&one, &next| one + 1 == next));
        write_array_len(out, 6).expect(INFALLIBLE);
        write_uint(out, BLOCK).expect(INFALLIBLE);
        write_nil(out).expect(INFALLIBLE);
        write_uint(out, self.size as u64).expect(INFALLIBLE);
        write_bin(out, &self.packed).expect(INFALLIBLE);
        write_array_len(out, 2 * runs.len() as u32).expect(INFALLIBLE);
        for number in runs.iter().flat_map(|run| [run[0].into(), run.len() as u64]) {
            write_uint(out, number).expect(INFALLIBLE);
        }
        let padding = self.size.div_ceil(MAX_EXPANSION).saturating_sub(self.packed.len());
        write_bin(out, &vec![0; padding]).expect(INFALLIBLE);
    }
}

/// Encoded records, and how many they are.
#[derive(Default)]
struct Run {
    encoder: Encoder,
    bytes: Vec<u8>,
    count: u32,
}

impl Run {
    fn push(&mut self, t_ns: Option<u64>, record: &Record) {
        self.encoder.encode(t_ns, record, &mut self.bytes);
        self.count += 1;
    }

    fn write(&self, out: &mut Vec<u8>) {
        write_array_len(out, self.count).expect(INFALLIBLE);
        out.extend(&self.bytes);
    }

    fn clear(&mut self) {
        self.bytes.clear();
        (self.encoder, self.count) = Default::default();
    }
}

#[derive(Default)]
struct Columns([Vec<u64>; COLUMNS]);

impl Coder for Columns {
    #[inline(always)]
    fn number(&mut self, column: Column, predicted: u64, actual: u64) -> u64 {
        self.0[column as usize].push(actual.wrapping_sub(predicted));
        actual
    }

    #[inline(always)]
    fn derived(&mut self, column: Column, predicted: u64, actual: impl FnOnce() -> u64) -> u64 {
        self.number(column, predicted, actual())
    }

    fn splits(&mut self, unit: u64, middle: u64, splits: &mut [u64]) {
        let units = splits.iter().map(|&split| if unit == 1 { split } else { split / unit });
        self.0[Column::Split as usize].extend(units.map(|units| units.wrapping_sub(middle)));
    }
}

#[derive(Default)]
pub(crate) struct BlockWriter {
    predictor: Predictor,
    /// The time of the first row that has one.
    start_ns: Option<u64>,
    columns: Columns,
    templates: Run,
    whole: Run,
    stacks: Vec<Arc<[Frame]>>,
    /// For each of the caller's templates, without a time and with one: its id in this block, or 0.
    ids: Vec<[u32; 2]>,
    stack_ids: [u32; 2],
    values: Vec<u64>,
    weight: usize,
}

impl BlockWriter {
    /// About how many bytes its records would take in a shard.
    #[inline]
    pub fn weight(&self) -> usize {
        self.weight
    }

    /// `number` is the caller's for the template. They are small, and hold until [`Self::forget_templates`].
    #[inline]
    pub fn row(&mut self, number: usize, template: &Record, t_ns: Option<u64>, values: &[u64]) {
        if number >= self.ids.len() {
            self.ids.resize(number + 1, [0; 2]);
        }
        let timed = usize::from(t_ns.is_some());
        self.ids[number][timed] = self.push_row(self.ids[number][timed], template, t_ns, values);
    }

    pub fn forget_templates(&mut self) {
        self.ids.clear();
    }

    /// Adds a stack that the file holds once.
    pub fn stack(&mut self, t_ns: Option<u64>, id: StackId, frames: &Arc<[Frame]>) {
        let timed = usize::from(t_ns.is_some());
        self.stack_ids[timed] = self.push_row(self.stack_ids[timed], &Stack::default().into(), t_ns, &[id.0.into()]);
        self.stacks.push(Arc::clone(frames));
    }

    /// Adds a record as it is.
    pub fn whole(&mut self, t_ns: Option<u64>, record: &Record) {
        let before = self.whole.bytes.len();
        self.whole.push(t_ns, record);
        self.columns.number(Column::Template, 0, WHOLE);
        self.weight += ROW_WEIGHT.max(self.whole.bytes.len() - before);
    }

    /// Returns the template's id, which is given as 0 if the block does not have it yet.
    #[inline]
    fn push_row(&mut self, mut id: u32, template: &Record, t_ns: Option<u64>, values: &[u64]) -> u32 {
        self.columns.number(Column::Template, 0, if id == 0 { NEXT_TEMPLATE } else { id.into() });
        if id == 0 {
            id = self.add_template(template, t_ns);
        }
        self.values.iter_mut().zip(values).for_each(|(copy, &value)| *copy = value);
        let number = (u64::from(id) - FIRST_TEMPLATE) as usize;
        self.predictor.row(&mut self.columns, number, t_ns.unwrap_or(0), &mut self.values);
        self.weight += ROW_WEIGHT.max(values.len());
        id
    }

    #[inline(never)]
    fn add_template(&mut self, template: &Record, t_ns: Option<u64>) -> u32 {
        if self.templates.count == 0 {
            self.predictor.reset();
        }
        if let (None, Some(t_ns)) = (self.start_ns, t_ns) {
            self.start_ns = Some(t_ns);
            self.predictor.start_at(t_ns);
        }
        let shape = Shape::of(template, t_ns.is_some()).expect("a row has a shape");
        self.values.resize(self.values.len().max(shape.values as usize), 0);
        self.templates.push(t_ns.map(|_| 0), template);
        (self.predictor.add(shape) as u64 + FIRST_TEMPLATE) as u32
    }

    /// Packs what was added since the last block.
    pub fn finish(&mut self) -> Block {
        let (mut columns, mut ends, mut bits) = (Vec::new(), Vec::new(), BitWriter::default());
        let used = self.columns.0.iter().rposition(|numbers| !numbers.is_empty()).map_or(0, |last| last + 1);
        write_array_len(&mut columns, used as u32).expect(INFALLIBLE);
        let mut tokens = Vec::new();
        for (index, numbers) in self.columns.0[..used].iter_mut().enumerate() {
            tokens.clear();
            let factor = column::write(numbers, &mut tokens, (!column::recurs(index)).then_some(&mut bits));
            write_array_len(&mut columns, 2).expect(INFALLIBLE);
            write_uint(&mut columns, factor).expect(INFALLIBLE);
            write_bin(&mut columns, &tokens).expect(INFALLIBLE);
            ends.extend((factor != 0).then_some(columns.len()));
        }
        let mut body = Vec::with_capacity(bits.bytes.len() + columns.len() + self.whole.bytes.len() + 1024);
        write_array_len(&mut body, 5).expect(INFALLIBLE);
        write_uint(&mut body, self.start_ns.unwrap_or(0)).expect(INFALLIBLE);
        write_bin(&mut body, &bits.bytes).expect(INFALLIBLE);
        let bits_end = body.len();
        body.extend(columns);
        self.templates.write(&mut body);
        self.whole.write(&mut body);
        let ends = [0].into_iter().chain(ends).map(|end| bits_end + end);
        let stacks = std::mem::take(&mut self.stacks);
        self.clear();
        Block { size: body.len(), packed: compress(&body, ends), stacks }
    }

    /// Drops what was added since the last block.
    pub fn clear(&mut self) {
        self.columns.0.iter_mut().for_each(Vec::clear);
        self.templates.clear();
        self.whole.clear();
        self.stacks.clear();
        self.ids.fill([0; 2]);
        (self.start_ns, self.stack_ids, self.weight) = Default::default();
    }
}

/// One zstd frame. `ends` are the places at which the kind of bytes changes.
fn compress(body: &[u8], ends: impl Iterator<Item = usize>) -> Vec<u8> {
    thread_local! {
        static CONTEXT: RefCell<CCtx<'static>> = RefCell::new(CCtx::create());
    }
    const VALID: &str = "zstd has room, and valid parameters";
    CONTEXT.with_borrow_mut(|context| {
        for parameter in [CParameter::CompressionLevel(LEVEL), CParameter::MinMatch(MIN_MATCH)] {
            context.set_parameter(parameter).expect(VALID);
        }
        context.set_pledged_src_size(Some(body.len() as u64)).expect(VALID);
        let mut packed = Vec::with_capacity(zstd::zstd_safe::compress_bound(body.len()) + 4 * COLUMNS);
        let (mut out, mut start) = (OutBuffer::around(&mut packed), 0);
        for (end, directive) in ends.map(|end| (end, ZSTD_e_flush)).chain([(body.len(), ZSTD_e_end)]) {
            if end - start >= OWN_TABLE || directive == ZSTD_e_end {
                let mut part = InBuffer::around(&body[start..end]);
                while context.compress_stream2(&mut out, &mut part, directive).expect(VALID) > 0 {}
                start = end;
            }
        }
        packed.shrink_to_fit();
        packed
    })
}
