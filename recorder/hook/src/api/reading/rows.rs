//! One rank's records as templates and rows, and its ops and waits joined with what came of them.

use std::sync::Arc;

use commtrace_schemas::rows::{RowReader, join};
use commtrace_schemas::{End, Entry, Frame, OpKey, PgId, Rank, Record, Stack, StackId, Trace};
use rustc_hash::{FxHashMap, FxHashSet};

#[derive(Default)]
pub struct Rows {
    /// A record that is no call and no outcome is a template of its own.
    pub templates: Vec<Template>,
    rows: Vec<Row>,
    values: Vec<u64>,
}

pub enum Template {
    Record(Box<Record>),
    Stack(StackId, Arc<[Frame]>),
}

struct Row {
    template: u32,
    t_ns: Option<u64>,
    /// Where its values end.
    end: usize,
}

/// A rank's ops and waits, in their order.
#[derive(Default)]
pub struct Calls {
    pub calls: Vec<Call>,
    pub outcomes: Vec<Outcome>,
    /// Of the direct messages, by their keys and their places in their batches.
    pub peers: FxHashMap<(OpKey, Option<u32>), Rank>,
    pub stacks: FxHashMap<StackId, Arc<[Frame]>>,
    pub end: Option<End>,
}

pub struct Call {
    pub row: usize,
    /// Among the outcomes. Only a wait can lack a key.
    pub key: Option<u32>,
    pub stalled_ns: Option<u64>,
}

/// What came of the ops with one key.
pub struct Outcome {
    pub key: OpKey,
    pub done_ns: Option<u64>,
    pub duration_ns: Option<u64>,
}

struct Reader<'a> {
    direct: &'a FxHashSet<PgId>,
    rows: Rows,
    calls: Calls,
    keys: FxHashMap<OpKey, u32>,
    /// With their keys: the places among the calls of the waits that are in no graph, and how long waits stalled.
    waits: Vec<(u32, usize)>,
    stalls: Vec<(u32, u64)>,
}

/// `direct` has the communicators on which the job calls NCCL itself.
pub fn read(trace: &Trace, rank: Rank, direct: &FxHashSet<PgId>) -> (Rows, Calls) {
    let (rows, calls, keys, waits, stalls) = Default::default();
    let mut reader = Reader { direct, rows, calls, keys, waits, stalls };
    trace.read_rows(rank, &mut reader);
    let Reader { mut rows, mut calls, mut waits, mut stalls, .. } = reader;
    // The n-th stall with a key is that of the n-th wait with it.
    waits.sort_unstable();
    stalls.sort_by_key(|&(key, _)| key);
    let mut stalls = stalls.into_iter().peekable();
    for (key, call) in waits {
        while stalls.next_if(|&(other, _)| other < key).is_some() {}
        calls.calls[call].stalled_ns = stalls.next_if(|&(other, _)| other == key).map(|(_, stalled_ns)| stalled_ns);
    }
    rows.rows.shrink_to_fit();
    rows.values.shrink_to_fit();
    (rows, calls)
}

impl Rows {
    /// A row's template, its time and its values.
    pub fn get(&self, row: usize) -> (usize, Option<u64>, &[u64]) {
        let (Row { template, t_ns, end }, start) =
            (&self.rows[row], row.checked_sub(1).map_or(0, |it| self.rows[it].end));
        (*template as usize, *t_ns, &self.values[start..*end])
    }

    /// All the records, or those of one type and the stacks, which give them their sites.
    pub fn entries(&self, event: Option<&str>) -> impl Iterator<Item = Entry> {
        (0..self.rows.len()).map(|row| self.get(row)).filter_map(move |(template, t_ns, values)| {
            let record = match &self.templates[template] {
                Template::Record(record) if event.is_some_and(|event| event != record.event()) => return None,
                Template::Record(record) => join(record, values),
                &Template::Stack(id, ref frames) => Stack { id, frames: frames.to_vec() }.into(),
            };
            Some(Entry { t_ns, record })
        })
    }

    fn add_template(&mut self, template: Template) -> u32 {
        self.templates.push(template);
        self.templates.len() as u32 - 1
    }

    fn add(&mut self, template: u32, t_ns: Option<u64>, values: &[u64]) {
        self.values.extend_from_slice(values);
        self.rows.push(Row { template, t_ns, end: self.values.len() });
    }
}

impl RowReader for Reader<'_> {
    type Template = u32;

    fn template(&mut self, record: &Record) -> u32 {
        self.rows.add_template(Template::Record(Box::new(record.clone())))
    }

    fn row(&mut self, template: u32, t_ns: Option<u64>, values: &[u64]) {
        let (row, Calls { calls, outcomes, .. }) = (self.rows.rows.len(), &mut self.calls);
        self.rows.add(template, t_ns, values);
        let Template::Record(record) = &self.rows.templates[template as usize] else { return };
        let mut intern = |key: OpKey| {
            *self.keys.entry(OpKey { seq: values[0], ..key }).or_insert_with_key(|&key| {
                outcomes.push(Outcome { key, done_ns: None, duration_ns: None });
                outcomes.len() as u32 - 1
            })
        };
        match &**record {
            Record::Op(op) => calls.push(Call { row, key: Some(intern(op.key)), stalled_ns: None }),
            Record::Wait(wait) => {
                let key = wait.key.map(intern);
                self.waits.extend(key.filter(|_| wait.graph.is_none()).map(|key| (key, calls.len())));
                calls.push(Call { row, key, stalled_ns: None });
            }
            Record::Waited(waited) => self.stalls.extend(waited.key.map(|key| (intern(key), values[1]))),
            Record::Done(done) if done.done_ns.is_some() && done.launch.is_none() => {
                let Some(key) = done.key.map(intern) else { return };
                let outcome = &mut outcomes[key as usize];
                (outcome.done_ns, outcome.duration_ns) = (Some(values[1]), done.duration_ns.and(Some(values[2])));
            }
            _ => {}
        }
    }

    fn stack(&mut self, id: StackId, frames: &Arc<[Frame]>) {
        self.timed_stack(None, id, frames);
    }

    fn timed_stack(&mut self, t_ns: Option<u64>, id: StackId, frames: &Arc<[Frame]>) {
        self.calls.stacks.insert(id, Arc::clone(frames));
        let template = self.rows.add_template(Template::Stack(id, Arc::clone(frames)));
        self.rows.add(template, t_ns, &[]);
    }

    fn record(&mut self, Entry { t_ns, record }: Entry) {
        match &record {
            Record::Source(source) if self.direct.contains(&source.key.pg_id) => {
                self.calls.peers.insert((source.key, source.member), source.peer);
            }
            Record::End(end) => self.calls.end = Some(end.clone()),
            _ => {}
        }
        let template = self.rows.add_template(Template::Record(Box::new(record)));
        self.rows.add(template, t_ns, &[]);
    }
}
