//! Reads JSON Lines, as `export` writes them and as people and their editors do.

use std::borrow::Cow;
use std::collections::btree_map::Entry as Slot;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::limits::MAX_RECORD_BYTES;
use crate::{
    End, EndState, Entry, Error, Frame, Group, MAX_RANKS, Origin, PgId, Rank, Record, Result, Run, Stack, StackId,
    Trace,
};

pub(crate) fn read(path: &Path, bytes: &[u8]) -> Result<Trace> {
    let text = decode_text(bytes);
    match text.trim_ascii_start() {
        [b'{', b'\r' | b'\n', ..] => {
            return Err(Error::not_a_trace(path, "indented JSON of another kind; JSON Lines have one object a line"));
        }
        [b'{', ..] => {}
        [b'[', ..] => return Err(Error::not_a_trace(path, "a JSON array, where each line must be one object")),
        [_, ..] => {
            let start = bytes[..bytes.len().min(16)].escape_ascii();
            return Err(Error::not_a_trace(path, format!("a file that starts with \"{start}\"")));
        }
        [] => return Err(Error::not_a_trace(path, "an empty file")),
    }
    let mut reader = Reader::default();
    let ending = if text.contains(&b'\n') { b'\n' } else { b'\r' };
    for (number, line) in (1..).zip(text.split(|&byte| byte == ending)) {
        if !line.trim_ascii().is_empty() {
            let at_line = |problem| Error::Line { path: path.to_owned(), line: number, problem };
            reader.add_line(number, line).map_err(at_line)?;
        }
    }
    reader.finish().map_err(|(line, problem)| Error::Line { path: path.to_owned(), line, problem })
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

#[derive(Default)]
struct Reader {
    run: Option<Run>,
    groups: BTreeMap<PgId, Group>,
    /// Each record, with the `site` that stands in for its stack.
    ranks: BTreeMap<Rank, Vec<(Entry, Option<String>)>>,
    /// The highest rank named so far, and the line that named it.
    highest: Option<(Rank, usize)>,
    /// The line on which each unknown field first stood.
    ignored: BTreeMap<String, usize>,
}

impl Reader {
    fn add_line(&mut self, number: usize, line: &[u8]) -> std::result::Result<(), String> {
        if line.len() > MAX_RECORD_BYTES {
            return Err(format!("it has {} bytes, and the limit is {} MiB", line.len(), MAX_RECORD_BYTES >> 20));
        }
        let mut fields: Map<String, Value> = serde_json::from_slice(line).map_err(|error| {
            let problem = error.to_string();
            let problem = problem.split(" at line ").next().unwrap_or_default();
            format!(
                "each line must be one whole JSON object, and this one fails at column {}: {problem}",
                error.column()
            )
        })?;
        fields.values_mut().for_each(make_whole);
        let event: String = take(&mut fields, "event")?.ok_or("the line has no \"event\" field")?;
        let rank: Option<Rank> = take(&mut fields, "rank")?;
        let (t_ns, site) = (take(&mut fields, "t_ns")?, take(&mut fields, "site")?);
        let mut note_ignored = |field: serde_ignored::Path<'_>| {
            self.ignored.entry(format!("{:?} of {event:?}", field.to_string())).or_insert(number);
        };
        let (fields, mut track) = (Value::Object(fields), serde_path_to_error::Track::new());
        let tracked = serde_path_to_error::Deserializer::new(&fields, &mut track);
        let record = Record::from_event(&event, serde_ignored::Deserializer::new(tracked, &mut note_ignored));
        let field = track.path();
        let place = if field.iter().len() == 0 { &event } else { &field.to_string() };
        match record.map_err(|error| format!("{place:?}: {error}"))? {
            Record::Run(run) if self.run.is_none() => self.run = Some(run),
            Record::Run(_) => return Err("a second \"run\" line; a file holds one world".to_owned()),
            Record::Group(group) => self.add_group(number, group)?,
            record => {
                let rank = rank.ok_or_else(|| format!("a line with the event {event:?} needs a \"rank\""))?;
                self.saw(rank, number);
                self.ranks.entry(rank).or_default().push((Entry { t_ns, record }, site));
            }
        }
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
        if self.highest.is_none_or(|(highest, _)| rank > highest) {
            self.highest = Some((rank, number));
        }
    }

    fn finish(self) -> std::result::Result<Trace, (usize, String)> {
        let limit = self.run.as_ref().map_or(MAX_RANKS, |run| run.world_size);
        if let Some((rank, line)) = self.highest.filter(|(rank, _)| rank.0 >= limit) {
            return Err((line, format!("rank {rank} is out of range: ranks must be below {limit}")));
        }
        let world_size = self.highest.map_or(0, |(rank, _)| rank.0 + 1);
        let run = self.run.unwrap_or(Run { world_size, origin: Origin::Imported, ..Run::default() });
        let mut lines = self.ranks;
        // A world past the limit is about to be refused.
        let ranks = (0..run.world_size).take_while(|_| run.world_size <= MAX_RANKS).map(Rank);
        let ranks = ranks.map(|rank| (rank, complete(lines.remove(&rank).unwrap_or_default()))).collect();
        let mut trace = Trace::from_records(run, self.groups.into_values().collect(), ranks);
        let ignored = self.ignored.into_iter();
        trace
            .warnings
            .extend(ignored.map(|(field, line)| format!("line {line}: the unknown field {field} was ignored")));
        Ok(trace)
    }
}

/// Gives each `site` a stack of one frame, and ends the rank as finished if the file does not say how it ended.
fn complete(lines: Vec<(Entry, Option<String>)>) -> Vec<Entry> {
    let defined =
        lines.iter().filter_map(|(entry, _)| if let Record::Stack(s) = &entry.record { Some(s.id) } else { None });
    let defined: HashSet<_> = defined.collect();
    let mut free_ids = (0..=u32::MAX).map(StackId).filter(|id| !defined.contains(id));
    let (mut entries, mut stacks) = (Vec::with_capacity(lines.len() + 1), HashMap::new());
    for (mut entry, site) in lines {
        if let (Some(stack @ None), Some(site)) = (entry.record.stack_mut(), site) {
            *stack = *stacks.entry(site).or_insert_with_key(|site: &String| {
                let id = free_ids.next()?;
                entries.push(Entry::untimed(Stack { id, frames: vec![Frame::from_site(site)] }));
                Some(id)
            });
        }
        entries.push(entry);
    }
    if !entries.iter().any(|entry| matches!(entry.record, Record::End(_))) {
        entries.push(Entry::untimed(End::new(EndState::Finished)));
    }
    entries
}

/// Turns `1024.0`, as a script's division writes it, into `1024`. No field has a fraction.
fn make_whole(value: &mut Value) {
    const EXACT_BELOW: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    if let Value::Array(items) = value {
        items.iter_mut().for_each(make_whole);
    } else if let Some(number) = value.as_f64().filter(|number| number.fract() == 0.0 && number.abs() < EXACT_BELOW) {
        *value = (number as i64).into();
    }
}

fn take<T: DeserializeOwned>(fields: &mut Map<String, Value>, name: &str) -> std::result::Result<Option<T>, String> {
    serde_json::from_value(fields.remove(name).unwrap_or_default()).map_err(|error| format!("{name:?}: {error}"))
}
