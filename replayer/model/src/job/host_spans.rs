//! What a rank's host did between its calls.

use std::sync::Arc;

use commtrace_schemas::{Frame, HostSpan, HostSpanKind, ThreadId};
use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

/// In the order of their records.
#[derive(Clone, Debug, Default)]
pub struct HostSpans {
    pub rows: Vec<HostSpanRow>,
    places: IndexSet<Arc<[Frame]>, FxBuildHasher>,
}

/// A [`HostSpan`] whose frames are interned.
#[derive(Clone, Copy, Debug)]
pub struct HostSpanRow {
    pub kind: HostSpanKind,
    pub thread: ThreadId,
    pub start_ns: u64,
    pub duration_ns: u64,
    /// For [`HostSpans::frames`].
    pub place: u32,
}

impl HostSpans {
    pub(super) fn push(&mut self, HostSpan { kind, start_ns, duration_ns, thread, frames }: HostSpan) {
        let place = self.places.get_index_of(&frames[..]).unwrap_or_else(|| self.places.insert_full(frames.into()).0);
        self.rows.push(HostSpanRow { kind, thread, start_ns, duration_ns, place: place as u32 });
    }

    pub fn frames(&self, place: u32) -> &[Frame] {
        &self.places[place as usize]
    }

    pub(super) fn records(&self) -> impl Iterator<Item = HostSpan> {
        self.rows.iter().map(|&HostSpanRow { kind, thread, start_ns, duration_ns, place }| HostSpan {
            kind,
            start_ns,
            duration_ns,
            thread,
            frames: self.frames(place).to_vec(),
        })
    }
}
