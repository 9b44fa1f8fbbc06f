//! Parses one line of JSON Lines.

use std::fmt;

use serde::de::value::{BorrowedStrDeserializer, MapAccessDeserializer};
use serde::de::{DeserializeOwned, DeserializeSeed, Deserializer, Error, MapAccess, Visitor};
use serde_json::{Map, Value};

use crate::limits::MAX_RECORD_BYTES;
use crate::{Rank, Record};

/// The fields that any line may have beside its record's.
#[derive(Default)]
pub(super) struct Common {
    pub rank: Option<Rank>,
    pub t_ns: Option<u64>,
    pub site: Option<String>,
}

/// `on_unknown` is told of each field that is ignored.
pub(super) fn parse(line: &[u8], on_unknown: impl FnMut(String)) -> Result<(Common, Record), String> {
    if line.len() > MAX_RECORD_BYTES {
        return Err(format!("it has {} bytes, and the limit is {} MiB", line.len(), MAX_RECORD_BYTES >> 20));
    }
    parse_usual(line).map_or_else(|| parse_any(line, on_unknown), Ok)
}

/// In one pass, for a line that begins with its `event` and has nothing that needs a word or a correction.
fn parse_usual(line: &[u8]) -> Option<(Common, Record)> {
    let mut json = serde_json::Deserializer::from_str(str::from_utf8(line).ok()?);
    json.deserialize_map(UsualLine).ok().filter(|_| json.end().is_ok())
}

struct UsualLine;

impl<'de> Visitor<'de> for UsualLine {
    type Value = (Common, Record);

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let Some(("event", event)) = map.next_entry::<&str, &str>()? else { return Err(Error::missing_field("event")) };
        let (mut common, mut has_unknown) = (Common::default(), false);
        let fields = MapAccessDeserializer::new(RecordFields { map, common: &mut common });
        let record = Record::from_event(event, serde_ignored::Deserializer::new(fields, &mut |_| has_unknown = true))?;
        if has_unknown { Err(Error::custom("a field is unknown")) } else { Ok((common, record)) }
    }
}

/// A line's fields, less the common ones.
struct RecordFields<'a, A> {
    map: A,
    common: &'a mut Common,
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for RecordFields<'_, A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, A::Error> {
        loop {
            match self.map.next_key()? {
                Some("rank") => self.common.rank = self.map.next_value()?,
                Some("t_ns") => self.common.t_ns = self.map.next_value()?,
                Some("site") => self.common.site = self.map.next_value()?,
                name => return name.map(|name| seed.deserialize(BorrowedStrDeserializer::new(name))).transpose(),
            }
        }
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, A::Error> {
        self.map.next_value_seed(seed)
    }
}

fn parse_any(line: &[u8], mut on_unknown: impl FnMut(String)) -> Result<(Common, Record), String> {
    if !line.trim_ascii_start().starts_with(b"{") {
        let start = line[..line.len().min(32)].trim_ascii().escape_ascii();
        return Err(format!("it starts with \"{start}\", and each line must be one JSON object; remove it"));
    }
    let mut fields: Map<String, Value> = serde_json::from_slice(line).map_err(|error| {
        let problem = error.to_string();
        let problem = problem.split(" at line ").next().unwrap_or_default();
        format!("each line must be one whole JSON object, and this one fails at column {}: {problem}", error.column())
    })?;
    fields.values_mut().for_each(make_whole);
    let event: String = take(&mut fields, "event")?.ok_or("the line has no \"event\" field")?;
    let common =
        Common { rank: take(&mut fields, "rank")?, t_ns: take(&mut fields, "t_ns")?, site: take(&mut fields, "site")? };
    let mut note_ignored = |field: serde_ignored::Path<'_>| on_unknown(format!("{:?} of {event:?}", field.to_string()));
    let (fields, mut track) = (Value::Object(fields), serde_path_to_error::Track::new());
    let tracked = serde_path_to_error::Deserializer::new(&fields, &mut track);
    let record = Record::from_event(&event, serde_ignored::Deserializer::new(tracked, &mut note_ignored));
    let field = track.path();
    let place = if field.iter().len() == 0 { &event } else { &field.to_string() };
    Ok((common, record.map_err(|error| format!("{place:?}: {error}"))?))
}

/// Turns `1024.0`, as a script's division writes it, into `1024`.
fn make_whole(value: &mut Value) {
    const EXACT_BELOW: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    if let Value::Array(items) = value {
        items.iter_mut().for_each(make_whole);
    } else if let Some(number) = value.as_f64().filter(|number| number.fract() == 0.0 && number.abs() < EXACT_BELOW) {
        *value = (number as i64).into();
    }
}

fn take<T: DeserializeOwned>(fields: &mut Map<String, Value>, name: &str) -> Result<Option<T>, String> {
    serde_json::from_value(fields.remove(name).unwrap_or_default()).map_err(|error| format!("{name:?}: {error}"))
}
