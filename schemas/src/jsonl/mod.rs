//! The text form of a trace: one JSON object a record, for grepping and for writing by hand.

mod read;
mod schema;

use std::collections::HashMap;
use std::io::{self, Write};

pub(crate) use read::read;
pub use schema::schema;
use serde::Serialize;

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
    write_entries(None, trace.world_entries(), &mut out)?;
    for rank in trace.ranks() {
        write_entries(Some(rank), trace.read_rank(rank), &mut out)?;
    }
    out.flush()
}

fn write_entries(rank: Option<Rank>, entries: Vec<Entry>, out: &mut impl Write) -> io::Result<()> {
    let mut sites = HashMap::new();
    for Entry { t_ns, mut record } in entries {
        if let Record::Stack(stack) = &record {
            sites.extend(stack.site().map(|frame| (stack.id, frame.site())));
        }
        let site = stack_field(&mut record).and_then(|stack| sites.get(&(*stack)?)).map(String::as_str);
        serde_json::to_writer(&mut *out, &Line { event: record.event(), rank, t_ns, record: &record, site })?;
        out.write_all(b"\n")?;
    }
    Ok(())
}

/// The `stack` field of a record that has one.
fn stack_field(record: &mut Record) -> Option<&mut Option<StackId>> {
    match record {
        Record::Op(call) => Some(&mut call.stack),
        Record::Wait(call) => Some(&mut call.stack),
        Record::NewGroup(call) => Some(&mut call.stack),
        Record::DestroyGroup(call) => Some(&mut call.stack),
        Record::GraphCapture(call) => Some(&mut call.stack),
        Record::GraphLaunch(call) => Some(&mut call.stack),
        Record::HostSync(call) => Some(&mut call.stack),
        _ => None,
    }
}
