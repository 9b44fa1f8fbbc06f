//! Calls and outcomes as rows: a template, which a job repeats, and the few values that differ each time.
//!
//! | Record | Values, with 0 for an absent field |
//! |---|---|
//! | `op` | `seq`, `in_addr`, `out_addr`; if it has splits, then `in_count`, `out_count`, `in_splits`…, `out_splits`… |
//! | `wait` | `seq` |
//! | `return`, `step`, `graph_launch` | none |
//! | `done` | `seq`, `done_ns`, `duration_ns`, `queued_ns`, `launch` |
//! | `waited` | `seq`, `stalled_ns`, `reached_ns` |
//! | `reached` | `call_ns`, `lag_ns` |
//! | `event_record`, `stream_wait`, `host_sync` | the event's id |
//! | `new_group`, `destroy_group` | `pg_id` |
//! | `compute` | `duration_ns` |

use std::sync::Arc;

use crate::{DestroyGroup, Entry, EventRecord, Frame, NewGroup, OpKey, Record, StackId, StreamWait};

/// Takes one rank's records, in their order.
pub trait RowReader {
    type Template: Copy;

    /// So many templates are remembered. A job whose sizes never repeat must not fill the memory of whoever only copies it.
    const MOST_TEMPLATES: usize = crate::block::MOST_TEMPLATES;

    /// A call or outcome record with 0 in its variable fields: an `Option` stays `Some(0)` or `None`, and splits keep
    /// their lengths. It may be called again for an equal record, such as once a chunk, but not once a row.
    fn template(&mut self, record: &Record) -> Self::Template;

    fn row(&mut self, template: Self::Template, t_ns: Option<u64>, values: &[u64]);

    /// Equal frames are one `Arc` for the whole [`crate::Trace`], across ranks, whatever the source.
    fn stack(&mut self, id: StackId, frames: &Arc<[Frame]>);

    /// Every other record.
    fn record(&mut self, entry: Entry);

    /// [`Self::stack`], for a reader that keeps the time of a `stack` record.
    #[inline]
    fn timed_stack(&mut self, _t_ns: Option<u64>, id: StackId, frames: &Arc<[Frame]>) {
        self.stack(id, frames);
    }

    /// No later row has one of the templates so far. It is called once there are very many, so that a reader which only
    /// copies rows need not keep them all.
    fn forget_templates(&mut self) {}
}

/// Makes a record its template, and replaces `values` with its own. `false`, with no change to it, if it is no row.
#[inline]
pub fn split(record: &mut Record, values: &mut Vec<u64>) -> bool {
    values.clear();
    exchange(record, |value| {
        values.push(value);
        0
    })
}

/// The record that [`split`] made into this template and these values.
#[inline]
pub fn join(template: &Record, values: &[u64]) -> Record {
    let mut record = template.clone();
    fill(&mut record, values);
    record
}

/// [`join`] in place. What its variable fields held does not matter.
#[inline]
pub fn fill(template: &mut Record, values: &[u64]) {
    let mut values = values.iter();
    exchange(template, |_| values.next().copied().unwrap_or(0));
}

/// Replaces each variable field with what `with` makes of it, in the order of a row's values. `false` if it is no row.
#[inline]
fn exchange(record: &mut Record, mut with: impl FnMut(u64) -> u64) -> bool {
    let mut each = |fields: &mut [Option<&mut u64>]| {
        for field in fields {
            let value = with(field.as_deref().copied().unwrap_or(0));
            field.iter_mut().for_each(|field| **field = value);
        }
    };
    fn seq(key: &mut Option<OpKey>) -> Option<&mut u64> {
        key.as_mut().map(|key| &mut key.seq)
    }
    match record {
        Record::Op(op) => {
            each(&mut [Some(&mut op.key.seq), op.in_addr.as_mut(), op.out_addr.as_mut()]);
            if !(op.in_splits.is_empty() && op.out_splits.is_empty()) {
                each(&mut [op.in_count.as_mut(), op.out_count.as_mut()]);
                op.in_splits.iter_mut().chain(&mut op.out_splits).for_each(|split| *split = with(*split));
            }
        }
        Record::Wait(wait) => each(&mut [seq(&mut wait.key)]),
        Record::Return(_) | Record::Step(_) | Record::GraphLaunch(_) => {}
        Record::Done(it) => each(&mut [
            seq(&mut it.key),
            it.done_ns.as_mut(),
            it.duration_ns.as_mut(),
            it.queued_ns.as_mut(),
            it.launch.as_mut(),
        ]),
        Record::Waited(it) => each(&mut [seq(&mut it.key), Some(&mut it.stalled_ns), it.reached_ns.as_mut()]),
        Record::Reached(it) => each(&mut [Some(&mut it.call_ns), Some(&mut it.lag_ns)]),
        Record::Compute(it) => each(&mut [Some(&mut it.duration_ns)]),
        Record::EventRecord(EventRecord { event, .. }) | Record::StreamWait(StreamWait { event, .. }) => {
            event.0 = with(event.0.into()) as u32;
        }
        Record::HostSync(sync) => {
            let value = with(sync.event.map_or(0, |event| event.0.into()));
            sync.event.iter_mut().for_each(|event| event.0 = value as u32);
        }
        Record::NewGroup(NewGroup { pg_id, .. }) | Record::DestroyGroup(DestroyGroup { pg_id, .. }) => {
            pg_id.0 = with(pg_id.0.into()) as u32;
        }
        _ => return false,
    }
    true
}
