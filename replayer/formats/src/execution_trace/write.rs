//! Writes a rank as schema 1.1.1 has it on NCCL, which is what PARAM's comm_replay and Chakra read.
//!
//! Each op and each wait is a `record_param_comms` node with its key: `[seq, is_p2p]`, and the group's id as its name.
//! What torch's nodes have no place for is in further attributes, which other readers pass over.

use std::io::{self, Write};

use commtrace_plan::{Action, CallId, History, Issue, Job, Moment, WaitCall};
use commtrace_schemas::text::harmless;
use commtrace_schemas::{Group, OpKey, OpKind, Rank, StepSource};
use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use super::GROUPS;
use super::nodes::{self, Node, Record};

const SCHEMA: &str = "1.1.1-chakra.0.0.4";
const PROCESS: u64 = 1;
const THREAD: u64 = 2;

/// The name under which comm_replay looks for a rank's file in a folder.
pub fn file_name(rank: Rank) -> String {
    format!("rank-{rank}.json")
}

pub fn is_file_name(name: &str) -> bool {
    name.strip_prefix("rank-")
        .and_then(|rest| rest.strip_suffix(".json"))
        .is_some_and(|rank| rank.parse::<u32>().is_ok())
}

/// Returns how many ops it left out, because the format has no such op or their group is not known.
pub fn write_rank(job: &Job, history: &History, out: &mut dyn Write) -> io::Result<usize> {
    let milliseconds = |time: Option<u64>| time.unwrap_or(0) / 1_000_000;
    let mut times = history.calls.iter().filter_map(|call| call.t_ns());
    let (start, finish) = (times.next(), times.next_back());
    let (pid, info) =
        (history.process.pid.unwrap_or(0), json!({"rank": history.rank, "world_size": job.run.world_size}));
    let start_ts = milliseconds(start);
    write!(
        out,
        r#"{{"schema": "{SCHEMA}", "pid": {pid}, "time": "", "start_ts": {start_ts}, "distributedInfo": {info}, "nodes": ["#
    )?;
    let (keys, counters) = Default::default();
    let mut writer = Writer { job, history, out, last_id: THREAD, parent: THREAD, keys, counters, left_out: 0 };
    writer.write()?;
    let left_out = writer.left_out;
    write!(out, "\n{}\n], ", Node::new("[pytorch|profiler|execution_trace|process]", PROCESS, PROCESS).json())?;
    writeln!(out, r#""finish_ts": {}}}"#, milliseconds(finish.or(start)))?;
    Ok(left_out)
}

struct Writer<'a> {
    job: &'a Job,
    history: &'a History,
    out: &'a mut dyn Write,
    last_id: u64,
    /// The thread's node, or that of the step under way.
    parent: u64,
    /// The keys as written. They differ from the trace's where a graph runs an op again.
    keys: FxHashMap<CallId, OpKey>,
    counters: FxHashMap<OpKey, u64>,
    left_out: usize,
}

impl Writer<'_> {
    fn write(&mut self) -> io::Result<()> {
        let (job, history) = (self.job, self.history);
        self.put(&Node::new("[pytorch|profiler|execution_trace|thread]", THREAD, PROCESS))?;
        let groups = Vec::from_iter(job.groups_of(history.rank).map(|pg_id| config(job, &job.groups[&pg_id])));
        let id = self.next_id();
        self.put(&Node {
            inputs: vec![nodes::text(&Value::from(groups).to_string())],
            ..Node::new(GROUPS, id, THREAD)
        })?;

        // Steps that were worked out from the ops are worked out again by a reader.
        let steps =
            if history.step_source == StepSource::Pattern { 0..0 } else { history.first_step()..history.steps.len() };
        let mut began_ns = history.moments().next().and_then(|moment| history.place_of(moment).1);
        self.parent = if steps.is_empty() { THREAD } else { self.next_id() };
        for moment in history.moments() {
            match moment {
                Moment::Call(first) => {
                    for call in first.with_hidden() {
                        match call.action() {
                            Action::Issue(issue) => self.put_issue(call.id, issue)?,
                            Action::Wait(wait) => self.put_wait(call.id, wait)?,
                            _ => {}
                        }
                    }
                }
                Moment::Step(index) if steps.contains(&index) => {
                    let name = format!("ProfilerStep#{}", history.steps_before() + index - steps.start);
                    let (t_ns, end_ns) = (began_ns, history.steps[index].t_ns);
                    self.put(&Node { t_ns, end_ns, ..Node::new(&name, self.parent, THREAD) })?;
                    began_ns = end_ns;
                    self.parent = if index + 1 == steps.end { THREAD } else { self.next_id() };
                }
                Moment::Step(_) => {}
            }
        }
        Ok(())
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn put(&mut self, node: &Node<'_>) -> io::Result<()> {
        write!(self.out, "\n{},", harmless(&node.json().to_string()))
    }

    fn put_issue(&mut self, call: CallId, issue: &Issue) -> io::Result<()> {
        let (job, history) = (self.job, self.history);
        let own = history.call(call).key().unwrap_or_default();
        let counter = self.counters.entry(OpKey { seq: 0, ..own }).or_default();
        *counter = counter.saturating_add(1).max(own.seq);
        let key = OpKey { seq: *counter, ..own };
        let position = |rank| job.position(key.pg_id, rank);
        for op in issue.ops.iter().map(|&op| history.op(op)) {
            let group = job.groups.get(&key.pg_id).filter(|_| position(history.rank).is_some());
            let Some(group) = group.filter(|_| !matches!(op.kind, OpKind::Custom | OpKind::Unknown)) else {
                self.left_out += 1;
                continue;
            };
            self.keys.insert(call, key);
            let other = if op.kind.is_p2p() || op.kind.has_root() { op.peer.or(op.root) } else { Some(history.rank) };
            let record = Record { key, group: Some(group), position: other.and_then(position) };
            let (id, inner, t_ns) = (self.next_id(), self.next_id(), history.call(call).t_ns());
            let node = Node { t_ns, ..record.op(&op, self.device(group), id, self.parent) };
            // A node is written when it ends, and so after those within it.
            let name = format!("{}:{}", group.backend.as_deref().unwrap_or("nccl"), op.kind);
            self.put(&Node { inputs: nodes::first_tensor(&node), ..Node::new(&name, inner, id) })?;
            self.put(&node)?;
        }
        Ok(())
    }

    fn put_wait(&mut self, call: CallId, wait: &WaitCall) -> io::Result<()> {
        let key = match self.history.call(call).target_id().map(|target| self.keys.get(&target)) {
            Some(Some(&key)) => Some(key),
            Some(None) => return Ok(()),
            None => None,
        };
        let group = key.and_then(|key| self.job.groups.get(&key.pg_id));
        let position = key.and_then(|key| self.job.position(key.pg_id, self.history.rank));
        let (record, id) = (Record { key: key.unwrap_or_default(), group, position }, self.next_id());
        self.put(&Node { t_ns: self.history.call(call).t_ns(), ..record.wait(wait, id, self.parent) })
    }

    fn device(&self, group: &Group) -> String {
        let index = self.history.device.as_ref().and_then(|device| device.index).unwrap_or(0);
        if group.runs_on_host() { "cpu".to_owned() } else { format!("cuda:{index}") }
    }
}

fn config(job: &Job, group: &Group) -> Value {
    let is_world = group.ranks.iter().copied().eq((0..job.run.world_size).map(Rank));
    let backend = group.backend.as_deref().unwrap_or("nccl");
    json!({
        "pg_name": group.pg_id.to_string(),
        "pg_desc": nodes::description(group),
        "backend_config": format!("{}:{backend}", if group.runs_on_host() { "cpu" } else { "cuda" }),
        "ranks": if is_world { &[][..] } else { &group.ranks },
        "group_size": group.ranks.len(),
        "group_count": job.groups.len(),
    })
}
