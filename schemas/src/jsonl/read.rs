//! Reads JSON Lines, as `export` writes them and as people and their editors do.

use std::borrow::Cow;
use std::collections::btree_map::Entry as Slot;
use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::path::Path;

use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::line::{self, Common};
use crate::memory::Encoded;
use crate::sink::Records;
use crate::stacks::Stacks;
use crate::store::Store;
use crate::{Entry, Error, Frame, Group, MAX_RANKS, Origin, PgId, Rank, Record, Result, Run, Stack, StackId, Trace};

/// About so much text is parsed by one thread at a time.
const PIECE_BYTES: usize = 2 << 20;

const MOST_TITLE_LINES: usize = 16;

/// A line's number, and what is wrong with it.
type Mistake = (usize, String);

/// `release` is told of bytes that are no longer needed.
pub(crate) fn read(path: &Path, bytes: &[u8], release: impl Fn(Range<usize>)) -> Result<Trace> {
    let text = decode_text(bytes);
    let ending = if text.contains(&b'\n') { b'\n' } else { b'\r' };
    let mut lines = text.split(|&byte| byte == ending).filter(|line| !is_blank(line)).map(<[u8]>::trim_ascii);
    match lines.next().unwrap_or_default() {
        b"{" => {
            return Err(Error::not_a_trace(path, "indented JSON of another kind; JSON Lines have one object a line"));
        }
        [b'{', ..] => {}
        [b'[', ..] => return Err(Error::not_a_trace(path, "a JSON array, where each line must be one object")),
        // A title or a prompt above the objects gets an error that names its line.
        _ if lines.take(MOST_TITLE_LINES).any(|line| line.starts_with(b"{\"event\"")) => {}
        [_, ..] => {
            let start = bytes[..bytes.len().min(16)].escape_ascii();
            return Err(Error::not_a_trace(path, format!("a file that starts with \"{start}\"")));
        }
        [] => return Err(Error::not_a_trace(path, "an empty file")),
    }
    let at_line = |(line, problem)| Error::Line { path: path.to_owned(), line, problem };
    let (mut reader, mut start) = (Reader::default(), 0);
    while start < text.len() {
        let piece_from = |start: usize| {
            let least = text.len().min(start + PIECE_BYTES);
            start..memchr::memchr(ending, &text[least..]).map_or(text.len(), |at| least + at + 1)
        };
        let pieces = std::iter::successors(Some(piece_from(start)), |last| Some(piece_from(last.end)));
        let pieces = Vec::from_iter(pieces.take(2 * rayon::current_num_threads()));
        let end = pieces.last().map_or(text.len(), |last| last.end);
        let parsed: Vec<_> = pieces.into_par_iter().map(|piece| Piece::parse(&text[piece], ending)).collect();
        parsed.into_iter().try_for_each(|piece| reader.add(piece)).map_err(at_line)?;
        release(start.min(bytes.len())..end.min(bytes.len()));
        start = end;
    }
    reader.finish().map_err(at_line)
}

/// The fences of a Markdown code block, in which traces get pasted, count as blank.
fn is_blank(line: &[u8]) -> bool {
    matches!(line.trim_ascii_start(), [] | [b'`', b'`', b'`', ..])
}

/// UTF-8 without a byte-order mark, from that or from the UTF-16 that PowerShell's `>` writes.
fn decode_text(bytes: &[u8]) -> Cow<'_, [u8]> {
    let utf16 = |units: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = units.as_chunks().0.iter().map(|&pair| unit(pair)).collect();
        Cow::Owned(String::from_utf16_lossy(&units).into_bytes())
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => Cow::Borrowed(rest),
    }
}

/// One rank's lines.
#[derive(Default)]
struct Lines {
    records: Encoded,
    /// For each record in which a `site` stands in for its stack: its place, and the site's number.
    sites: Vec<(u64, u32)>,
}

/// Numbers the different sites.
#[derive(Default)]
struct Sites {
    texts: Vec<String>,
    numbers: FxHashMap<String, u32>,
}

impl Sites {
    fn number(&mut self, site: String) -> u32 {
        *self.numbers.entry(site).or_insert_with_key(|site| {
            self.texts.push(site.clone());
            self.texts.len() as u32 - 1
        })
    }
}

/// Some lines in a row. Their numbers count from its start.
#[derive(Default)]
struct Piece {
    line_ends: usize,
    /// The `run` and `group` records, each with its line.
    world: Vec<(usize, Record)>,
    /// Each rank's, with the first line that named it.
    ranks: BTreeMap<Rank, (usize, Lines)>,
    sites: Sites,
    /// The line on which each unknown field first stood.
    ignored: BTreeMap<String, usize>,
    /// Nothing after it has been read.
    mistake: Option<Mistake>,
}

impl Piece {
    fn parse(text: &[u8], ending: u8) -> Self {
        let (mut piece, mut start) = (Self::default(), 0);
        for (number, end) in (1..).zip(memchr::memchr_iter(ending, text).chain([text.len()])) {
            let line = &text[std::mem::replace(&mut start, end + 1)..end];
            piece.line_ends = number - 1;
            if !is_blank(line)
                && let Err(problem) = piece.add_line(number, line)
            {
                piece.mistake = Some((number, problem));
                break;
            }
        }
        piece.ranks.values_mut().for_each(|(_, lines)| lines.records.close());
        piece
    }

    fn add_line(&mut self, number: usize, line: &[u8]) -> std::result::Result<(), String> {
        let (Common { rank, t_ns, site }, mut record) =
            line::parse(line, |field| _ = self.ignored.entry(field).or_insert(number))?;
        if matches!(record, Record::Run(_) | Record::Group(_)) {
            self.world.push((number, record));
            return Ok(());
        }
        let rank = rank.ok_or_else(|| format!("a line with the event {:?} needs a \"rank\"", record.event()))?;
        let (_, lines) = self.ranks.entry(rank).or_insert_with(|| (number, Lines::default()));
        if let (Some(None), Some(site)) = (record.stack_mut(), site) {
            lines.sites.push((lines.records.count, self.sites.number(site)));
        }
        lines.records.push(t_ns, &record);
        Ok(())
    }
}

#[derive(Default)]
struct Reader {
    /// How many lines have been added.
    lines: usize,
    run: Option<Run>,
    groups: BTreeMap<PgId, Group>,
    ranks: BTreeMap<Rank, Lines>,
    sites: Sites,
    /// The highest rank named so far, and the first line that named it.
    highest: Option<(Rank, usize)>,
    ignored: BTreeMap<String, usize>,
}

impl Reader {
    fn add(&mut self, piece: Piece) -> std::result::Result<(), Mistake> {
        let before = self.lines;
        self.lines += piece.line_ends;
        for (number, record) in piece.world.into_iter().map(|(number, record)| (before + number, record)) {
            match record {
                Record::Group(group) => self.add_group(number, group).map_err(|problem| (number, problem))?,
                Record::Run(run) if self.run.is_none() => self.run = Some(run),
                _ => return Err((number, "a second \"run\" line; a file holds one world".to_owned())),
            }
        }
        if let Some((number, problem)) = piece.mistake {
            return Err((before + number, problem));
        }
        let sites = Vec::from_iter(piece.sites.texts.into_iter().map(|site| self.sites.number(site)));
        for (rank, (number, later)) in piece.ranks {
            self.saw(rank, before + number);
            let Lines { records, sites: places } = self.ranks.entry(rank).or_default();
            places.extend(later.sites.iter().map(|&(place, site)| (records.count + place, sites[site as usize])));
            records.append(later.records);
        }
        piece.ignored.into_iter().for_each(|(field, number)| _ = self.ignored.entry(field).or_insert(before + number));
        Ok(())
    }

    fn add_group(&mut self, number: usize, group: Group) -> std::result::Result<(), String> {
        let mut members = HashSet::new();
        for &rank in &group.ranks {
            if !members.insert(rank) {
                return Err(format!("rank {rank} is in group {} twice", group.pg_id));
            }
            self.saw(rank, number);
        }
        match self.groups.entry(group.pg_id) {
            Slot::Vacant(slot) => drop(slot.insert(group)),
            Slot::Occupied(slot) if *slot.get() == group => {}
            Slot::Occupied(_) => return Err(format!("group {} was defined differently before", group.pg_id)),
        }
        Ok(())
    }

    fn saw(&mut self, rank: Rank, number: usize) {
        if self.highest.is_none_or(|(highest, line)| (rank, line) > (highest, number)) {
            self.highest = Some((rank, number));
        }
    }

    fn finish(self) -> std::result::Result<Trace, Mistake> {
        let limit = self.run.as_ref().map_or(MAX_RANKS, |run| run.world_size);
        if let Some((rank, line)) = self.highest.filter(|(rank, _)| rank.0 >= limit) {
            return Err((line, format!("rank {rank} is out of range: ranks must be below {limit}")));
        }
        let world_size = self.highest.map_or(0, |(rank, _)| rank.0 + 1);
        let run = self.run.unwrap_or(Run { world_size, origin: Origin::Imported, ..Run::default() });
        let ranks = self.ranks.into_par_iter().map(|(rank, lines)| (rank, with_stacks(lines, &self.sites.texts)));
        let store = Store::Memory { ranks: ranks.collect(), is_finished_by_default: true };
        let warning = |(field, line)| format!("line {line}: the unknown field {field} was ignored");
        Ok(Trace::new(run, self.groups.into_values().collect(), self.ignored.into_iter().map(warning).collect(), store))
    }
}

/// Gives each `site` a stack of one frame.
fn with_stacks(Lines { records, sites }: Lines, texts: &[String]) -> Encoded {
    if sites.is_empty() {
        return records;
    }
    let (mut defined, stacks) = (FxHashSet::default(), Stacks::default());
    let mut note_stack =
        |entry: Entry| defined.extend(if let Record::Stack(it) = entry.record { Some(it.id) } else { None });
    records.read(&stacks, &mut Records::new(&mut note_stack));
    let mut free_ids = (0..=u32::MAX).map(StackId).filter(|id| !defined.contains(id));
    let (mut complete, mut ids) = (Encoded::default(), FxHashMap::default());
    let (mut places, mut sites) = (0.., sites.into_iter().peekable());
    let mut add = |Entry { t_ns, mut record }| {
        let place = places.next();
        if let (Some((_, site)), Some(stack)) = (sites.next_if(|&(at, _)| Some(at) == place), record.stack_mut()) {
            *stack = *ids.entry(site).or_insert_with(|| {
                let id = free_ids.next()?;
                complete.push(None, &Stack { id, frames: vec![Frame::from_site(&texts[site as usize])] }.into());
                Some(id)
            });
        }
        complete.push(t_ns, &record);
    };
    records.read(&stacks, &mut Records::new(&mut add));
    complete.close();
    complete
}
