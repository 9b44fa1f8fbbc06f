//! Ways to divide a trace into pieces that can be dropped.

use std::collections::BTreeMap;

use commtrace_plan::{CallId, Options, Plan, Seat};
use commtrace_schemas::{Rank, Record};

use super::source::Source;

/// Records, each by its rank and its place among that rank's.
pub(super) type Piece = Vec<(Rank, usize)>;

/// One piece for each collective or message. Where the ops of a batch or a graph are in several, any of them keeps all.
pub(super) fn by_meeting(source: &Source) -> Vec<Piece> {
    let plan = Plan::of_meetings_in(&source.job, &Options::default(), Default::default());
    let records = |&(rank, call): &(Rank, CallId)| source.records_of(rank, call).map(move |record| (rank, record));
    let meetings = plan.meetings.iter().map(|meeting| meeting.seats().collect::<Vec<_>>());
    let piece = |seats: Vec<Seat>| seats.iter().flat_map(|seat| records(&(seat.rank, seat.call))).collect();
    meetings.chain(plan.skips.iter().map(|skip| vec![skip.seat])).map(piece).collect()
}

/// One piece for all that each line issues on each group.
pub(super) fn by_line(source: &Source) -> Vec<Piece> {
    let mut pieces = BTreeMap::<_, Piece>::new();
    for history in &source.job.ranks {
        for (call, issue) in history.issues() {
            let (site, op) = (source.job.site(history.rank, call.stack()), history.shape(issue.ops[0]));
            let records = source.records_of(history.rank, call.id).map(|record| (history.rank, record));
            pieces.entry((site, issue.pg_id, op.kind, op.in_count)).or_default().extend(records);
        }
    }
    pieces.into_values().collect()
}

/// What is not an op: each group's creation and end, and a rank's n-th step mark, sync or wait between streams.
pub(super) fn of_context(source: &Source) -> Vec<Piece> {
    let mut pieces = BTreeMap::<_, Piece>::new();
    for (rank, entries) in (0..).map(Rank).zip(&source.entries) {
        let mut counts = BTreeMap::<_, usize>::new();
        for (index, record) in entries.iter().map(|entry| &entry.record).enumerate() {
            let number = match record {
                Record::NewGroup(call) => call.pg_id.index(),
                Record::DestroyGroup(call) => call.pg_id.index(),
                Record::Step(_)
                | Record::Compute(_)
                | Record::HostSync(_)
                | Record::EventRecord(_)
                | Record::StreamWait(_) => *counts.entry(record.event()).and_modify(|count| *count += 1).or_default(),
                _ => continue,
            };
            pieces.entry((record.event(), number)).or_default().push((rank, index));
        }
    }
    pieces.into_values().collect()
}
