//! A trace with nothing in it that tells whose job it was, or where it ran.
//!
//! No text is searched for secrets. It is kept only if it is [`public`], and otherwise it is dropped, or gets a numbered
//! alias where findings need to tell it from others. [`records`] decides about each field.

mod aliases;
mod frames;
mod public;
mod records;
mod texts;

use std::sync::Arc;

use aliases::Aliases;
use commtrace_schemas::{Entry, Trace};

/// Redacts traces. A name gets the same alias in all of them, so that they can still be compared.
#[derive(Default)]
pub struct Redactor(Arc<Aliases>);

impl Redactor {
    /// It gives the same replay, and the same findings but for those about data. It is held in memory, in the form of a trace file.
    pub fn redact(&self, trace: Trace) -> Trace {
        let aliases = Arc::clone(&self.0);
        let run = records::run(&aliases, trace.run.clone());
        let groups = trace.groups.iter().map(|group| records::group(&aliases, group.clone())).collect();
        // Ranks are written in parallel. Names are numbered in order first, so that a trace always gets the same aliases.
        for rank in trace.ranks() {
            trace.for_each_record(rank, |entry| drop(records::any(&aliases, entry.record)));
        }
        let (bytes_read, mut stored) = (Arc::clone(&trace.bytes_read), Vec::new());
        let redacted = Trace::streamed(run, groups, move |rank, visit| {
            trace.for_each_record(rank, |Entry { t_ns, record }| {
                records::any(&aliases, record).into_iter().for_each(|record| visit(Entry { t_ns, record }));
            });
        });
        // Only a stored trace can be cut to where its ranks line up, or to its tail.
        redacted.write(&mut stored).expect("memory takes every write");
        let mut redacted = Trace::from_bytes(stored).expect("it has just been written");
        redacted.bytes_read = bytes_read;
        redacted
    }
}
