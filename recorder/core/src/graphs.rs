//! Graph captures and launches.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use commtrace_schemas::{GraphCapture, GraphId, GraphLaunch, PgId, ThreadId};
use rustc_hash::FxHashMap;

use crate::device::{Probe, Probes, Stamp, Stream, Turn, Twin};
use crate::progress::Subject;
use crate::recorder::State;
use crate::threads::Blocker;
use crate::{Caller, Recorder, Ticket, Timing, WorldId};

#[derive(Default)]
pub(crate) struct Graphs {
    /// Indexed by `GraphId`: the groups on which each graph has ops.
    groups: Vec<Vec<PgId>>,
    /// The captures that have not ended, with the driver's id for each.
    open: Vec<(Option<u64>, GraphId)>,
    /// For those of them whose end will be seen, if any device times are kept.
    probes: FxHashMap<GraphId, Probes>,
    twins: Vec<(GraphId, Weak<Twin>)>,
    unfollowed: Vec<GraphId>,
    launches: FxHashMap<WorldId, u64>,
}

/// A launch that has been entered.
pub struct Launch {
    stream: Option<Stream>,
    /// One for each world in which the graph has ops.
    subjects: Vec<(Subject, Option<Stamp>)>,
    twin: Option<(Arc<Twin>, usize)>,
}

impl Launch {
    /// The driver's handle of what the hook must launch in place of the job's graph.
    pub fn twin(&self) -> Option<usize> {
        self.twin.as_ref().map(|&(_, handle)| handle)
    }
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

    pub fn twins_on(&self, pg_id: PgId) -> Vec<Arc<Twin>> {
        let on_group = self.twins.iter().filter(|(graph, _)| self.groups[graph.index()].contains(&pg_id));
        on_group.filter_map(|(_, twin)| twin.upgrade()).collect()
    }

    /// Whether the hook has told of a graph's capture, and so will of its launches.
    pub fn is_followed(&self, graph: GraphId) -> bool {
        !self.unfollowed.contains(&graph)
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
            self.note("a graph was captured by other means than torch.cuda.CUDAGraph or cuda.bindings, so its launches are missing");
            let (graph, now) = (self.graphs.begin(capture), self.log.tick());
            self.graphs.unfollowed.push(graph);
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
        if self.settings.timing != Timing::Off {
            self.state().graphs.probes.insert(graph, Probes::default());
        }
        self.open_captures.fetch_add(1, Relaxed);
        let stream = self.place(stream).stream;
        self.state().log.write_call(&GraphCapture { graph, stream, stack, thread }.into());
        graph
    }

    /// Notes where a stream has come to in a graph, at a call about one of its ops.
    #[cold]
    pub(crate) fn probe(&self, ticket: &Ticket, probe: Probe, stream: Stream) {
        let nodes = self.driver_in_use().and_then(|driver| driver.frontier(stream.handle)).map(|(_, nodes)| nodes);
        let graphs = &mut self.state().graphs;
        if let Some(probes) = ticket.graph.and_then(|graph| graphs.probes.get_mut(&graph)) {
            probes.add(ticket.key, probe, nodes);
        }
    }

    /// For a capture that `stream` is about to end. The twin must be retired with the job's graph, or when that changes.
    pub fn make_twin(&self, graph: GraphId, stream: Stream) -> Option<Arc<Twin>> {
        let mut state = self.state();
        let probes = state.graphs.probes.remove(&graph)?;
        let mut worlds = state.graphs.groups[graph.index()].iter().map(|pg_id| state.groups[pg_id.index()].world);
        let world = worlds.next()?;
        worlds.all(|other| other == world).then_some(())?;
        drop(state);
        let twin = Arc::new(Twin::new(self.driver_in_use()?, stream, probes)?);
        let twins = &mut self.state().graphs.twins;
        twins.retain(|(_, twin)| twin.strong_count() > 0);
        twins.push((graph, Arc::downgrade(&twin)));
        Some(twin)
    }

    /// Returns whether the graph communicates, so that its launches matter.
    pub fn end_capture(&self, graph: GraphId) -> bool {
        let graphs = &mut self.state().graphs;
        graphs.probes.remove(&graph);
        self.open_captures.fetch_sub(graphs.open.extract_if(.., |(_, open)| *open == graph).count(), Relaxed);
        !graphs.groups[graph.index()].is_empty()
    }

    pub fn enter_launch(&self, graph: GraphId, twin: Option<&Arc<Twin>>, caller: Caller) -> Launch {
        let Caller { thread, stack, stream } = caller;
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
        self.switch_timing(state.schedule.see_issue(|| graph.0.into(), state.log.progress()));
        drop(guard);
        for subject in &subjects {
            if let (&Subject::Launch { world, number, .. }, Some(_)) = (subject, stream) {
                self.launched_with_data(graph, world, number);
            }
        }
        let may_time = self.has_times() && !subjects.is_empty();
        let turn = twin.zip(stream).map_or(Turn::Plain, |(twin, stream)| twin.take_turn(stream, may_time));
        let timed_on = stream.filter(|_| turn != Turn::Plain || self.times_device());
        let stamped = |subject| (subject, timed_on.and_then(|stream| self.stamp(stream)));
        let twin = if let Turn::Twin(handle) = turn { twin.map(|twin| (twin.clone(), handle)) } else { None };
        Launch { stream, subjects: subjects.into_iter().map(stamped).collect(), twin }
    }

    pub fn leave_launch(&self, thread: ThreadId, launch: &Launch, failed: bool) {
        for &(subject, start) in &launch.subjects {
            match (launch.stream, launch.twin.as_ref().zip(start)) {
                (Some(stream), _) if failed => self.discard(stream, start),
                (Some(stream), Some(((twin, _), start))) => {
                    twin.launched(stream);
                    self.watch_twin(subject, start, stream, twin.clone());
                }
                (Some(stream), None) => self.watch(subject, start, stream, true),
                (None, _) => {}
            }
        }
        self.leave(thread, failed);
    }
}
