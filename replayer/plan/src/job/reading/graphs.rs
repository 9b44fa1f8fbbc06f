//! Keeps the graphs' bodies, and turns each launch into calls.

use std::ops::Range;

use commtrace_schemas::{GraphId, GraphLaunch, Note, Op, OpKey, PgId, StackId, StreamId};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Reader;
use crate::job::abridge::{Stretch, Survey};
use crate::job::outline::Outline;
use crate::{Action, GraphRun, History, Issue, Row, WaitCall};

/// So many launches of each graph are never abridged, so that all that can be wrong inside it is seen.
const FIRST_LAUNCHES: usize = 2;

#[derive(Default)]
pub(super) struct Graphs {
    by_id: FxHashMap<GraphId, Graph>,
    captured_keys: FxHashSet<OpKey>,
    /// The calls of each launch.
    launches: Vec<Range<usize>>,
    /// How many collectives each group has had.
    collectives: FxHashMap<PgId, u64>,
    /// How many calls all launches stand for.
    expanded: usize,
    survey: Survey,
}

#[derive(Default)]
struct Graph {
    stream: Option<StreamId>,
    body: Vec<(Action, Option<StackId>)>,
    /// Made at its first launch.
    outline: Option<Outline>,
    launches: usize,
}

impl Graphs {
    pub fn begin(&mut self, id: GraphId, stream: StreamId) {
        self.by_id.insert(id, Graph { stream: Some(stream), ..Graph::default() });
    }

    /// A graph's body, for adding to it.
    pub fn body_of(&mut self, id: GraphId) -> &mut Vec<(Action, Option<StackId>)> {
        let graph = self.by_id.entry(id).or_default();
        (graph.outline, graph.launches) = (None, 0);
        &mut graph.body
    }

    /// The op or batch that has this key in a graph, for a change to its ops.
    pub fn captured(&mut self, id: GraphId, key: OpKey) -> Option<&Issue> {
        self.body_of(id).iter().find_map(|(action, _)| match action {
            Action::Issue(issue) if issue.key == key => Some(issue),
            _ => None,
        })
    }

    /// Must be shown each op's key and form.
    pub fn note(&mut self, key: OpKey, op: &Op) {
        if op.graph.is_some() {
            self.captured_keys.insert(key);
        } else if !op.kind.is_p2p() {
            *self.collectives.entry(op.key.pg_id).or_default() += 1;
        }
    }

    /// The ops of this launch have times of their own, so that none of them can be spared.
    pub fn note_timed_ops(&mut self, run: usize) {
        self.survey.timed_runs.insert(run);
    }

    pub fn has_captured(&self, key: OpKey) -> bool {
        self.captured_keys.contains(&key)
    }

    pub fn calls_of(&self, run: usize) -> Range<usize> {
        self.launches[run].clone()
    }

    pub fn survey(self, history: &History) -> Survey {
        self.survey.finish(&history.graph_runs)
    }
}

impl Reader<'_> {
    pub(super) fn launch_graph(&mut self, t_ns: Option<u64>, launch: &GraphLaunch) {
        let run = GraphRun { graph: launch.graph, stack: launch.stack, stream: launch.stream, done: None };
        let (row, start) = (Row::push(&mut self.history.graph_runs, run), self.history.calls.len());
        if let Some(mut graph) = self.graphs.by_id.remove(&launch.graph) {
            self.expand(&mut graph, t_ns, launch, row);
            self.graphs.by_id.insert(launch.graph, graph);
        } else {
            let text = format!("it launches graph {}, whose capture is not in the trace", launch.graph);
            self.add_fact(t_ns, Note { text }.into());
        }
        self.graphs.launches.push(start..self.history.calls.len());
    }

    fn expand(&mut self, graph: &mut Graph, t_ns: Option<u64>, launch: &GraphLaunch, run: Row) {
        let outline = graph.outline.get_or_insert_with(|| Outline::of(&graph.body, &mut self.history));
        let Graphs { collectives, expanded, survey, .. } = &mut self.graphs;
        (graph.launches, *expanded) = (graph.launches + 1, *expanded + graph.body.len());
        if let Some(limit) = self.brevity.surveys_above {
            for part in &outline.parts {
                let (pg_id, digest, ordinal) = (part.pg_id, part.digest, collectives.entry(part.pg_id).or_default());
                if graph.launches > FIRST_LAUNCHES && part.inside.is_some() {
                    survey.stretches.push(Stretch { pg_id, ordinal: *ordinal, digest, run: run.index() });
                }
                *ordinal += part.collectives;
            }
            survey.is_over_limit |= *expanded > limit;
            if survey.is_over_limit {
                return;
            }
        }
        let spared = self.brevity.spared_in(run.index());
        for part in outline.parts.iter().filter(|part| spared.contains(&(run.index(), part.pg_id))) {
            self.history.left_out.add(self.history.calls.len(), part.inside);
        }
        let captured_on = graph.stream.or_else(|| graph.body.first()?.0.stream());
        for ((action, stack), inside_of) in graph.body.iter().zip(&outline.inside_of) {
            if inside_of.is_some_and(|pg_id| spared.contains(&(run.index(), pg_id))) {
                continue;
            }
            let mut action = action.clone();
            if let Some(stream) = stream_of(&mut action).filter(|stream| Some(**stream) == captured_on) {
                *stream = launch.stream;
            }
            self.push(action, launch.thread, t_ns, *stack, Some(run));
        }
    }
}

fn stream_of(action: &mut Action) -> Option<&mut StreamId> {
    match action {
        Action::Issue(Issue { stream, .. })
        | Action::Wait(WaitCall { stream, .. })
        | Action::EventRecord { stream, .. }
        | Action::StreamWait { stream, .. } => Some(stream),
        _ => None,
    }
}
