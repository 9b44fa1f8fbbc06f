//! Finds the latest call that issued a key.

use commtrace_schemas::{OpKey, PgId};
use rustc_hash::FxHashMap;

use crate::CallId;

/// Keys count up, so a row of calls holds most of them, and stays in the processor's cache where a large map would not.
#[derive(Default)]
pub(super) struct Keys {
    /// For each of a group's two counters, the first number that it had, and the calls from that number on.
    counters: FxHashMap<(PgId, bool), (u64, Vec<CallId>)>,
    /// The keys that came out of turn.
    others: FxHashMap<OpKey, CallId>,
}

impl Keys {
    pub fn is_empty(&self) -> bool {
        self.counters.is_empty()
    }

    #[inline]
    pub fn insert(&mut self, key: OpKey, call: CallId) {
        let (first, calls) = self.counters.entry((key.pg_id, key.is_p2p)).or_insert((key.seq, Vec::new()));
        match key.seq.checked_sub(*first) {
            Some(at) if at == calls.len() as u64 => calls.push(call),
            Some(at) if at < calls.len() as u64 => calls[at as usize] = call,
            _ => _ = self.others.insert(key, call),
        }
    }

    #[inline]
    pub fn get(&self, key: OpKey) -> Option<CallId> {
        let (first, calls) = self.counters.get(&(key.pg_id, key.is_p2p))?;
        let in_turn = key.seq.checked_sub(*first).and_then(|at| calls.get(usize::try_from(at).ok()?));
        in_turn.or_else(|| self.others.get(&key)).copied()
    }
}
