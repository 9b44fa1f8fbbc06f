//! Writes a rank as schema 1.1.1 has it on NCCL, which is what PARAM's comm_replay and Chakra read.
//!
//! Each op and each wait is a `record_param_comms` node with its key: `[seq, is_p2p]`, and the group's id as its name.
//! What torch's nodes have no place for is in further attributes, which other readers pass over.

use std::io::{self, Write};

use commtrace_model::{Action, CallId, History, Issue, Job, Moment, WaitCall};
use commtrace_schemas::{Group, OpKey, OpKind, PgId, Rank, StepSource};
use rustc_hash::FxHashMap;
use serde_json::json;

use super::GROUPS;
use super::nodes::{self, GroupFields, Numbers, Record, Sizes, Template};
use crate::memo::Memo;

const SCHEMA: &str = "1.1.1-chakra.0.0.4";
const PROCESS: u64 = 1;
const THREAD: u64 = 2;
/// Nodes are written so many bytes at a time.
const BUFFER: usize = 256 << 10;

/// The name under which comm_replay looks for a rank's file in a folder.
pub fn file_name(rank: Rank) -> String {
    format!("rank-{rank}.json")
}

pub fn is_file_name(name: &str) -> bool {
    name.strip_prefix("rank-")
        .and_then(|rest| rest.strip_suffix(".json"))
        .is_some_and(|rank| rank.parse::<u32>().is_ok())
}

/// A job, with what all its ranks' files say of its groups.
pub struct Export<'a> {
    job: &'a Job,
    /// Each with the JSON that lists it.
    groups: FxHashMap<PgId, (GroupFields<'a>, String)>,
    no_group: GroupFields<'a>,
}

impl<'a> Export<'a> {
    pub fn new(job: &'a Job) -> Self {
        let groups = job.groups.values().map(|it| (it.pg_id, (GroupFields::new(Some(it)), config(job, it))));
        Self { job, groups: groups.collect(), no_group: GroupFields::new(None) }
    }

    /// Returns how many ops it left out, because the format has no such op or their group is not known.
    pub fn write_rank(&self, history: &History, out: &mut dyn Write) -> io::Result<usize> {
        let milliseconds = |time: Option<u64>| time.unwrap_or(0) / 1_000_000;
        let mut times = history.calls.iter().filter_map(|call| call.t_ns());
        let (start, finish) = (times.next(), times.next_back());
        let (pid, info) =
            (history.process.pid.unwrap_or(0), json!({"rank": history.rank, "world_size": self.job.run.world_size}));
        let start_ts = milliseconds(start);
        write!(
            out,
            r#"{{"schema": "{SCHEMA}", "pid": {pid}, "time": "", "start_ts": {start_ts}, "distributedInfo": {info}, "nodes": ["#
        )?;
        let (buffer, ops, waits, keys, counters, left_out) = Default::default();
        let (export, last_id, parent) = (self, THREAD, THREAD);
        let mut writer = Writer { export, history, buffer, ops, waits, last_id, parent, keys, counters, left_out };
        writer.write(out)?;
        let process = Template::named("[pytorch|profiler|execution_trace|process]", None);
        put(&process, Numbers { id: PROCESS, parent: PROCESS, ..Numbers::default() }, None, None, &mut writer.buffer);
        // The last node has no comma.
        writer.buffer.pop();
        out.write_all(&writer.buffer)?;
        writeln!(out, "\n], \"finish_ts\": {}}}", milliseconds(finish.or(start)))?;
        Ok(writer.left_out)
    }

    fn group(&self, pg_id: Option<PgId>) -> &GroupFields<'a> {
        pg_id.and_then(|pg_id| self.groups.get(&pg_id)).map_or(&self.no_group, |(fields, _)| fields)
    }
}

struct Writer<'a> {
    export: &'a Export<'a>,
    history: &'a History,
    buffer: Vec<u8>,
    ops: Memo<Option<Template>>,
    waits: Memo<Template>,
    last_id: u64,
    /// The thread's node, or that of the step under way.
    parent: u64,
    /// The keys as written. They differ from the trace's where a graph runs an op again.
    keys: FxHashMap<CallId, OpKey>,
    counters: FxHashMap<OpKey, u64>,
    left_out: usize,
}

impl Writer<'_> {
    /// What is left to write stays in the buffer.
    fn write(&mut self, out: &mut dyn Write) -> io::Result<()> {
        let (Export { job, groups, .. }, history) = (self.export, self.history);
        let thread = Template::named("[pytorch|profiler|execution_trace|thread]", None);
        put(&thread, Numbers { id: THREAD, parent: PROCESS, ..Numbers::default() }, None, None, &mut self.buffer);
        let configs = Vec::from_iter(job.groups_of(history.rank).map(|pg_id| groups[&pg_id].1.as_str())).join(",");
        let numbers = Numbers { id: self.next_id(), parent: THREAD, ..Numbers::default() };
        put(&Template::named(GROUPS, Some(&format!("[{configs}]"))), numbers, None, None, &mut self.buffer);

        // Steps that were worked out from the ops are worked out again by a reader.
        let steps =
            if history.step_source == StepSource::Pattern { 0..0 } else { history.first_step()..history.steps.len() };
        let mut began_ns = history.moments().next().and_then(|moment| history.place_of(moment).1);
        self.parent = if steps.is_empty() { THREAD } else { self.next_id() };
        let step = Template::step();
        for moment in history.moments() {
            match moment {
                Moment::Call(first) => {
                    for call in first.with_hidden() {
                        match call.action() {
                            Action::Issue(issue) => self.put_issue(call.id, issue),
                            Action::Wait(wait) => self.put_wait(call.id, wait),
                            _ => {}
                        }
                    }
                }
                Moment::Step(index) if steps.contains(&index) => {
                    let (number, end_ns) = (history.steps_before() + index - steps.start, history.steps[index].t_ns);
                    let numbers = Numbers { id: self.parent, parent: THREAD, seq: number as u64, ..Numbers::default() };
                    put(&step, numbers, began_ns, end_ns, &mut self.buffer);
                    began_ns = end_ns;
                    self.parent = if index + 1 == steps.end { THREAD } else { self.next_id() };
                }
                Moment::Step(_) => {}
            }
            if self.buffer.len() >= BUFFER {
                out.write_all(&self.buffer)?;
                self.buffer.clear();
            }
        }
        Ok(())
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn put_issue(&mut self, call: CallId, issue: &Issue) {
        let (export, history) = (self.export, self.history);
        let own = history.call(call).key().unwrap_or_default();
        let counter = self.counters.entry(OpKey { seq: 0, ..own }).or_default();
        *counter = counter.saturating_add(1).max(own.seq);
        let key @ OpKey { seq, is_p2p, pg_id } = OpKey { seq: *counter, ..own };
        let fields = export.group(Some(pg_id));
        for op in issue.ops.iter().map(|&op| history.op(op)) {
            let other = if op.kind.is_p2p() || op.kind.has_root() { op.peer.or(op.root) } else { Some(history.rank) };
            let template = self.ops.get((pg_id, is_p2p, other, Record::repeated(&op)), || {
                let position = |rank| export.job.position(pg_id, rank);
                let group = fields.group.filter(|_| position(history.rank).is_some())?;
                let record = Record { group: fields, is_p2p, position: other.and_then(position) };
                let index = history.device.as_ref().and_then(|device| device.index).unwrap_or(0);
                let device = if group.runs_on_host() { "cpu".to_owned() } else { format!("cuda:{index}") };
                (!matches!(op.kind, OpKind::Custom | OpKind::Unknown)).then(|| record.op(&op, backend(group), &device))
            });
            let Some(template) = template else {
                self.left_out += 1;
                continue;
            };
            self.keys.insert(call, key);
            let numbers = Numbers { id: self.last_id + 1, parent: self.parent, seq, sizes: Sizes::new(&op, fields) };
            self.last_id += 2;
            put(template, numbers, history.call(call).t_ns(), None, &mut self.buffer);
        }
    }

    fn put_wait(&mut self, call: CallId, wait: &WaitCall) {
        let key = match self.history.call(call).target_id().map(|target| self.keys.get(&target)) {
            Some(Some(&key)) => Some(key),
            Some(None) => return,
            None => None,
        };
        let (pg_id, OpKey { seq, is_p2p, .. }) = (key.map(|key| key.pg_id), key.unwrap_or_default());
        let numbers = Numbers { id: self.next_id(), parent: self.parent, seq, ..Numbers::default() };
        let template = self.waits.get((pg_id, is_p2p, wait.member, wait.blocks), || {
            let position = pg_id.and_then(|pg_id| self.export.job.position(pg_id, self.history.rank));
            Record { group: self.export.group(pg_id), is_p2p, position }.wait(wait.member, wait.blocks)
        });
        put(template, numbers, self.history.call(call).t_ns(), None, &mut self.buffer);
    }
}

fn put(template: &Template, numbers: Numbers<'_>, t_ns: Option<u64>, end_ns: Option<u64>, out: &mut Vec<u8>) {
    out.push(b'\n');
    template.fill(&numbers, out);
    // Chakra's names for the times that it adds from a profile, in µs.
    let times = t_ns
        .map(|start| [(r#","ts":"#, start), (r#","inclusive_dur":"#, end_ns.unwrap_or(start).saturating_sub(start))]);
    for (name, ns) in times.into_iter().flatten() {
        out.extend_from_slice(name.as_bytes());
        serde_json::to_writer(&mut *out, &(ns as f64 / 1e3)).expect("memory takes every write");
    }
    out.extend_from_slice(b"},");
}

fn backend(group: &Group) -> &str {
    group.backend.as_deref().unwrap_or("nccl")
}

fn config(job: &Job, group: &Group) -> String {
    let is_world = group.ranks.iter().copied().eq((0..job.run.world_size).map(Rank));
    json!({
        "pg_name": group.pg_id.to_string(),
        "pg_desc": nodes::description(group),
        "backend_config": format!("{}:{}", if group.runs_on_host() { "cpu" } else { "cuda" }, backend(group)),
        "ranks": if is_world { &[][..] } else { &group.ranks },
        "group_size": group.ranks.len(),
        "group_count": job.groups.len(),
    })
    .to_string()
}
