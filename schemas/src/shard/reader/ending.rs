//! How a rank ended, from what it wrote about that, its status and whether its process exists.

use std::io;

use rustc_hash::FxHashSet;

use super::{FRESH_NS, Header, Liveness, Shard};
use crate::sink::Sink;
use crate::stacks::SharedStack;
use crate::{End, EndState, Entry, Note, Record, StackId, ThreadId};

/// Passes a shard's records on, but for an `end`, and notes what they say of the matter.
pub(super) struct Ending<'a, S> {
    sink: &'a mut S,
    written: Option<Entry>,
    /// Whether the rank has made no call since it last found itself stalled.
    is_in_stall: bool,
    background: FxHashSet<ThreadId>,
    ends_in_hole: bool,
    last_ns: u64,
}

/// The thread that a record shows to be moving.
fn mover(record: &Record) -> Option<ThreadId> {
    match record {
        Record::Op(call) => Some(call.thread),
        Record::Return(call) => Some(call.thread),
        Record::Step(call) => Some(call.thread),
        Record::GraphLaunch(call) => Some(call.thread),
        _ => None,
    }
}

impl<S: Sink> Sink for Ending<'_, S> {
    /// With its [`mover`].
    type Template = (S::Template, Option<ThreadId>);

    fn template(&mut self, record: &Record) -> Self::Template {
        (self.sink.template(record), mover(record))
    }

    #[inline(always)]
    fn row(&mut self, (template, mover): Self::Template, t_ns: Option<u64>, values: &[u64]) {
        self.observe(t_ns, mover);
        self.sink.row(template, t_ns, values);
    }

    fn stack(&mut self, t_ns: Option<u64>, id: StackId, stack: &SharedStack) {
        self.observe(t_ns, None);
        self.sink.stack(t_ns, id, stack);
    }

    #[inline]
    fn entry(&mut self, entry: Entry) {
        if matches!(entry.record, Record::End(_)) {
            return self.written = Some(entry);
        }
        self.observe(entry.t_ns, mover(&entry.record));
        match &entry.record {
            Record::Stall(stall) => self.is_in_stall |= !stall.early,
            Record::Thread(thread) if thread.background => _ = self.background.insert(thread.id),
            Record::Thread(thread) => _ = self.background.remove(&thread.id),
            _ => {}
        }
        self.ends_in_hole = matches!(entry.record, Record::Lost(_));
        self.sink.entry(entry);
    }

    fn forget_templates(&mut self) {
        self.sink.forget_templates();
    }
}

impl<'a, S: Sink> Ending<'a, S> {
    pub fn new(sink: &'a mut S) -> Self {
        Self {
            sink,
            written: None,
            is_in_stall: false,
            background: FxHashSet::default(),
            ends_in_hole: false,
            last_ns: 0,
        }
    }

    #[inline]
    fn observe(&mut self, t_ns: Option<u64>, mover: Option<ThreadId>) {
        self.is_in_stall = self.is_in_stall && mover.is_none_or(|thread| self.background.contains(&thread));
        self.ends_in_hole = false;
        self.last_ns = self.last_ns.max(t_ns.unwrap_or(0));
    }

    /// Gives the rank's one `end` record.
    pub fn conclude(self, shard: &Shard) {
        let Header { status, liveness, may_lag, .. } = shard.header;
        let (signal, signal_ns) = status.signal.unzip();
        let (t_ns, end) = if let Some(errno) = status.stopped_errno {
            (None, End::unknown(format!("its recording stopped: {}", io::Error::from_raw_os_error(errno))))
        } else if let Some(Entry { t_ns, record: Record::End(end) }) = self.written {
            (t_ns, End { signal: end.signal.or(signal), ..end })
        } else if self.ends_in_hole || shard.segments.is_cut_short {
            (None, End::unknown("the end of its shard is missing or damaged"))
        } else if shard.header.is_alive(shard.opened_ns) {
            let stalled = status.stuck_since_ns.is_some() || self.is_in_stall;
            let state = if stalled { EndState::Stalled } else { EndState::Running };
            (Some(shard.opened_ns), End { signal, ..End::new(state) })
        } else if signal_ns.is_some_and(|t_ns| status.heartbeat_ns < t_ns.saturating_add(FRESH_NS)) {
            (signal_ns, End { signal, ..End::new(EndState::Died) })
        } else if liveness == Liveness::Gone {
            let reason = Some("its process vanished without a word, as under SIGKILL".to_owned());
            (Some(self.last_ns.max(status.heartbeat_ns)), End { reason, ..End::new(EndState::Died) })
        } else {
            (None, End::unknown("its shard is stale: the heartbeat stopped, and its process cannot be seen from here"))
        };
        if may_lag && end.state == EndState::Died {
            let text = "its last calls may be missing: it was killed before its spool was copied".to_owned();
            self.sink.entry(Entry::untimed(Note { text }));
        }
        let (heartbeat_ns, quiet_ns, idle_ns) = (Some(status.heartbeat_ns), status.quiet_ns(), status.idle_ns());
        self.sink.entry(Entry { t_ns, record: End { heartbeat_ns, quiet_ns, idle_ns, ..end }.into() });
    }
}
