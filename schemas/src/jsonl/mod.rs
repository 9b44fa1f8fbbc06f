//! The text form of a trace: one JSON object a record, for grepping and for writing by hand.

mod read;
mod schema;

use std::collections::HashMap;
use std::io::{self, Write};

pub(crate) use read::read;
pub use schema::schema;
use serde::Serialize;

use crate::text::harmless;
use crate::{Entry, Rank, Record, StackId, Trace};

#[derive(Serialize)]
struct Line<'a> {
    event: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    rank: Option<Rank>,
    #[serde(skip_serializing_if = "Option::is_none")]
    t_ns: Option<u64>,
    #[serde(flatten)]
    record: &'a Record,
    /// Follows from `stack`, and is there for people.
    #[serde(skip_serializing_if = "Option::is_none")]
    site: Option<&'a str>,
}

/// Writes every record of `trace`.
pub fn write(trace: &Trace, mut out: impl Write) -> io::Result<()> {
    let mut sites = HashMap::new();
    trace.world_entries().into_iter().try_for_each(|entry| write_line(None, entry, &mut sites, &mut out))?;
    for rank in trace.ranks() {
        let mut outcome = Ok(());
        sites.clear();
        trace.for_each_record(rank, |entry| {
            if outcome.is_ok() {
                outcome = write_line(Some(rank), entry, &mut sites, &mut out);
            }
        });
        outcome?;
    }
    out.flush()
}

/// Writes some records of one rank, or of the world.
pub fn write_entries(
    rank: Option<Rank>,
    entries: impl IntoIterator<Item = Entry>,
    mut out: impl Write,
) -> io::Result<()> {
    let mut sites = HashMap::new();
    entries.into_iter().try_for_each(|entry| write_line(rank, entry, &mut sites, &mut out))
}

fn write_line(
    rank: Option<Rank>,
    Entry { t_ns, mut record }: Entry,
    sites: &mut HashMap<StackId, String>,
    out: &mut impl Write,
) -> io::Result<()> {
    if let Record::Stack(stack) = &record {
        sites.extend(stack.site().map(|frame| (stack.id, frame.site())));
    }
    let site = record.stack_mut().and_then(|stack| sites.get(&(*stack)?)).map(String::as_str);
    let line = serde_json::to_string(&Line { event: record.event(), rank, t_ns, record: &record, site })?;
    out.write_all(harmless(&line).as_bytes())?;
    out.write_all(b"\n")
}
