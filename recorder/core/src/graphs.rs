//! Graph captures and launches.

use std::sync::atomic::Ordering::Relaxed;

use commtrace_schemas::{GraphCapture, GraphId, GraphLaunch, PgId, ThreadId};
use rustc_hash::FxHashMap;

use crate::device::{Stamp, Stream};
use crate::progress::Subject;
use crate::recorder::State;
use crate::threads::Blocker;
use crate::{Caller, Recorder, WorldId};

#[derive(Default)]
pub(crate) struct Graphs {
    /// Indexed by `GraphId`: the groups on which each graph has ops.
    groups: Vec<Vec<PgId>>,
    /// The captures that have not ended, with the driver's id for each.
    open: Vec<(Option<u64>, GraphId)>,
    launches: FxHashMap<WorldId, u64>,
}

/// A launch that has been entered.
pub struct Launch {
    stream: Option<Stream>,
    /// One for each world in which the graph has ops.
    subjects: Vec<(Subject, Option<Stamp>)>,
}

impl Graphs {
    pub fn add_group(&mut self, graph: GraphId, pg_id: PgId) {
        let groups = &mut self.groups[graph.index()];
        if !groups.contains(&pg_id) {
            groups.push(pg_id);
        }
    }

    pub fn groups_of<'a>(&'a self, subject: &'a Subject) -> &'a [PgId] {
        match subject {
            Subject::Op(key) => std::slice::from_ref(&key.pg_id),
            Subject::Launch { graph, .. } => &self.groups[graph.index()],
        }
    }

    fn begin(&mut self, capture: Option<u64>) -> GraphId {
        let graph = GraphId(self.groups.len() as u32);
        self.groups.push(Vec::new());
        self.open.push((capture, graph));
        graph
    }
}

impl State {
    /// The graph that takes a stream's work, given what the driver, if there is one, says of the stream's capture.
    pub fn graph_of(&mut self, capture: Option<Option<u64>>) -> Option<GraphId> {
        let Some(capture) = capture else { return self.graphs.open.last().map(|&(_, graph)| graph) };
        let capture = Some(capture?);
        let known = self.graphs.open.iter().find(|(id, _)| *id == capture).map(|&(_, graph)| graph);
        known.or_else(|| {
            self.note("a graph was captured by other means than torch.cuda.CUDAGraph, so its launches are missing");
            let (graph, now) = (self.graphs.begin(capture), self.log.tick());
            self.log.write_everywhere(Some(now), &GraphCapture { graph, ..GraphCapture::default() }.into());
            Some(graph)
        })
    }
}

impl Recorder {
    /// Writes that the caller's stream has just begun a capture.
    pub fn begin_capture(&self, Caller { thread, stack, stream }: Caller) -> GraphId {
        let capture = self.settings.driver.as_ref().zip(stream).and_then(|(driver, on)| driver.capture(on.handle));
        let graph = self.state().graphs.begin(capture);
        self.open_captures.fetch_add(1, Relaxed);
        let stream = self.place(stream).stream;
        self.state().log.write_call(&GraphCapture { graph, stream, stack, thread }.into());
        graph
    }

    /// Returns whether the graph communicates, so that its launches matter.
    pub fn end_capture(&self, graph: GraphId) -> bool {
        let graphs = &mut self.state().graphs;
        self.open_captures.fetch_sub(graphs.open.extract_if(.., |(_, open)| *open == graph).count(), Relaxed);
        !graphs.groups[graph.index()].is_empty()
    }

    pub fn enter_launch(&self, graph: GraphId, Caller { thread, stack, stream }: Caller) -> Launch {
        let place = self.place(stream);
        let record = GraphLaunch { graph, stack, stream: place.stream, thread }.into();
        let stream = stream.filter(|_| place.graph.is_none());
        let mut guard = self.state();
        let state = &mut *guard;
        let mut subjects = Vec::new();
        state.rounds.see_pass();
        for world in state.log.worlds() {
            let groups = &state.graphs.groups[graph.index()];
            if let Some(&pg_id) = groups.iter().find(|pg_id| state.groups[pg_id.index()].world == world) {
                state.enter(thread, Blocker::Group(pg_id), &record);
                let number = state.graphs.launches.entry(world).or_default();
                *number += 1;
                subjects.push(Subject::Launch { graph, world, number: *number });
            }
        }
        drop(guard);
        let stamped = |subject| (subject, stream.and_then(|stream| self.stamp(stream)));
        Launch { stream, subjects: subjects.into_iter().map(stamped).collect() }
    }

    pub fn leave_launch(&self, thread: ThreadId, launch: &Launch, failed: bool) {
        for &(subject, start) in &launch.subjects {
            match launch.stream {
                Some(stream) if failed => self.discard(stream, start),
                Some(stream) => self.watch(subject, start, stream, true),
                None => {}
            }
        }
        self.leave(thread, failed);
    }
}
