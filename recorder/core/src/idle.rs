//! Waits for work, such as a server's on its message queue.
//!
//! A wait is written when it is over, as a `host_span`. The waits of a loop that polls make one span, however long that
//! goes on. A wait that lasts is in the shard's header, where no bound on the shard's size drops it.

use commtrace_schemas::shard::now_ns;
use commtrace_schemas::{HostSpan, HostSpanKind, ThreadId};

use crate::recorder::{Recorder, State};

/// A server takes a message or three for a forward pass, and works between them. With more waits than this, it polls.
const MOST_WAITS_A_STEP: u32 = 4;
/// A loop that polls is back in its wait within this time.
const LONGEST_POLL_NS: u64 = 1_000_000_000;
/// A shorter wait is for the next pass of a busy server, and not worth showing in the header.
const LEAST_SHOWN_NS: u64 = 100_000_000;

#[derive(Default)]
pub(crate) struct Idle {
    /// The latest wait or run of polls, until it is written.
    spell: Option<Spell>,
    /// What that is on.
    what: String,
    /// Since the last step.
    waits: u32,
    /// Whether the job says where its passes begin, so that no call between two polls can be part of one.
    has_passes: bool,
    is_shown: bool,
}

#[derive(Clone, Copy)]
struct Spell {
    thread: ThreadId,
    start_ns: u64,
    /// How many waits the thread is in, and when it last entered or left the outermost.
    depth: u32,
    edge_ns: u64,
}

impl Idle {
    /// Since when the rank has been idle, if it is in a wait now.
    pub fn since_ns(&self) -> Option<u64> {
        self.spell.filter(|spell| spell.depth > 0).map(|spell| spell.start_ns)
    }

    /// Whether a call that was entered at `since_ns` is part of the wait, as a broadcast of requests is.
    pub fn covers(&self, thread: ThreadId, since_ns: u64) -> bool {
        self.spell.is_some_and(|it| it.depth > 0 && since_ns >= it.edge_ns && it.thread == thread)
    }

    /// Whether the rank is in a wait, or between two polls.
    pub fn is_waiting(&self) -> bool {
        self.spell.is_some_and(|spell| spell.depth > 0 || self.polls())
    }

    fn polls(&self) -> bool {
        self.waits > MOST_WAITS_A_STEP
    }
}

impl Recorder {
    /// Enters a wait for work. Waits nest. Once a thread has marked steps, only such threads' count.
    pub fn enter_idle(&self, thread: ThreadId, what: &str) {
        let state = &mut *self.state();
        if let Some(spell) = state.threads.idle.spell.as_mut().filter(|spell| spell.depth > 0) {
            return spell.depth = spell.depth.saturating_add((spell.thread == thread).into());
        }
        let threads = &state.threads.states;
        if !threads[thread.index()].trains && threads.iter().any(|other| other.trains) {
            return;
        }
        let (called_ns, idle) = (threads[thread.index()].moved_ns, &mut state.threads.idle);
        idle.waits = idle.waits.saturating_add(1);
        let goes_on = |it: &Spell| it.thread == thread && (idle.has_passes || called_ns <= it.edge_ns);
        let start_ns = idle.spell.filter(goes_on).map(|spell| spell.start_ns);
        if start_ns.is_none() {
            self.end_spell(state);
        }
        if state.threads.idle.what != what {
            what.clone_into(&mut state.threads.idle.what);
        }
        let now = now_ns();
        state.threads.idle.spell = Some(Spell { thread, start_ns: start_ns.unwrap_or(now), depth: 1, edge_ns: now });
    }

    pub fn leave_idle(&self, thread: ThreadId) {
        let state = &mut *self.state();
        let polls = state.threads.idle.polls();
        match &mut state.threads.idle.spell {
            Some(spell) if spell.thread == thread && spell.depth > 1 => spell.depth -= 1,
            Some(spell) if spell.thread == thread && polls => state.wake(),
            Some(spell) if spell.thread == thread => self.end_spell(state),
            _ => {}
        }
    }

    /// A forward pass begins, which ends every wait.
    pub fn begin_pass(&self) {
        let state = &mut *self.state();
        state.threads.idle.has_passes = true;
        self.end_waits(state);
    }

    pub(crate) fn end_waits(&self, state: &mut State) {
        state.threads.idle.waits = 0;
        self.end_spell(state);
    }

    fn end_spell(&self, state: &mut State) {
        state.wake();
        let Some(Spell { thread, start_ns, edge_ns, .. }) = state.threads.idle.spell.take() else { return };
        if self.is_in_range() {
            let (kind, duration_ns) = (HostSpanKind::Idle, edge_ns.saturating_sub(start_ns));
            let span = HostSpan { kind, start_ns, duration_ns, thread, frames: Vec::new() };
            state.log.write_everywhere(Some(now_ns()), &span.into());
        }
        if std::mem::take(&mut state.threads.idle.is_shown) {
            state.log.shards().for_each(|shard| shard.writer.status().set_idle_since(None));
        }
    }

    /// Shows a wait that lasts, and ends one that the thread has left for good.
    pub(crate) fn update_idle(&self) {
        let (state, now) = (&mut *self.state(), now_ns());
        let Some(Spell { thread, start_ns, depth, edge_ns }) = state.threads.idle.spell else { return };
        if depth == 0 && now.saturating_sub(edge_ns) > LONGEST_POLL_NS {
            self.end_spell(state);
        } else if state.threads.idle.is_waiting() && now.saturating_sub(start_ns) >= LEAST_SHOWN_NS {
            let record = &mut state.threads.states[thread.index()].record;
            // A loop that polls two queues in turn is said to wait on one.
            if !std::mem::replace(&mut state.threads.idle.is_shown, true)
                && record.idles_on.as_ref() != Some(&state.threads.idle.what)
            {
                record.idles_on = Some(state.threads.idle.what.clone());
                state.log.define(record.clone());
            }
            state.log.shards().for_each(|shard| shard.writer.status().set_idle_since(Some(start_ns)));
        }
    }
}

impl State {
    /// Leaves all waits. That counts as a move, or the time in them would pass for a stall.
    fn wake(&mut self) {
        if let Some(spell) = self.threads.idle.spell.as_mut().filter(|spell| spell.depth > 0) {
            (spell.depth, spell.edge_ns) = (0, self.log.tick());
            let Spell { thread, edge_ns, .. } = *spell;
            self.threads.moved(thread, edge_ns);
        }
    }
}
