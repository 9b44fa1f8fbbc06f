//! How a rank ended, from what it wrote about that, its status and whether its process exists.

use std::io;

use super::{FRESH_NS, Header, Liveness, Shard};
use crate::{End, EndState, Entry, Note, Record};

/// What a shard's records say of the matter.
#[derive(Default)]
pub(super) struct Ending {
    written: Option<Entry>,
    /// Whether the rank has made no call since it last found itself stalled.
    is_in_stall: bool,
    ends_in_hole: bool,
    last_ns: u64,
}

impl Ending {
    /// Passes a record on, unless it is an `end`.
    #[inline]
    pub fn observe(&mut self, entry: Entry, visit: &mut impl FnMut(Entry)) {
        match entry.record {
            Record::End(_) => return self.written = Some(entry),
            Record::Stall(_) => self.is_in_stall = true,
            Record::Op(_) | Record::Return(_) | Record::Step(_) | Record::GraphLaunch(_) => self.is_in_stall = false,
            _ => {}
        }
        self.ends_in_hole = matches!(entry.record, Record::Lost(_));
        self.last_ns = self.last_ns.max(entry.t_ns.unwrap_or(0));
        visit(entry);
    }

    /// Gives the rank's one `end` record.
    pub fn conclude(self, shard: &Shard, visit: &mut impl FnMut(Entry)) {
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
            visit(Entry::untimed(Note { text }));
        }
        visit(Entry { t_ns, record: End { heartbeat_ns: Some(status.heartbeat_ns), ..end }.into() });
    }
}
