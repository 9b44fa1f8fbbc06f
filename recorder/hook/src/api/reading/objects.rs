//! A rank's ops and waits as Python objects. What calls have alike is made once, and shared.

use std::hash::BuildHasher;
use std::sync::Arc;

use commtrace_schemas::{Frame, Op, OpKey, Rank, Record, Stack, StackId, Wait};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyList, PyString, PyTuple};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::rows::{Call, Calls, Outcome, Rows, Template};
use super::slots::{Class, Object, Shared, Slot, untrack};

/// The cache of numbers has a place for each hash of so many bits.
const NUMBER_BITS: u32 = 14;

/// The named fields of a class, with their values.
macro_rules! shared {
    ($py:expr, $class:expr; $($name:ident: $value:expr),* $(,)?) => {
        vec![$(($class.slot(stringify!($name)), $value.into_bound_py_any($py)?)),*]
    };
}

pub struct Objects<'py> {
    py: Python<'py>,
    op: Class<'py>,
    wait: Class<'py>,
    /// The fields that differ between the ops of a template, and between its waits.
    op_slots: [Slot<'py>; 6],
    split_slots: [Slot<'py>; 4],
    wait_slots: [Slot<'py>; 3],
    key: Object<'py>,
    /// `tuple.__new__`, which a named tuple's own constructor only wraps.
    new_tuple: Object<'py>,
    /// The latest split or address with each hash, since those repeat.
    numbers: Vec<Option<(u64, Object<'py>)>>,
    frame: Object<'py>,
    frames: FxHashMap<Frame, Object<'py>>,
    /// By its address, which the ranks' rows keep taken.
    stacks: FxHashMap<*const Frame, Place<'py>>,
}

/// Where a call was made.
#[derive(Clone)]
struct Place<'py> {
    stack: Bound<'py, PyTuple>,
    site: Option<Bound<'py, PyString>>,
}

impl<'py> Objects<'py> {
    pub fn new(types: &Bound<'py, PyModule>) -> PyResult<Self> {
        let (py, op, wait) = (types.py(), Class::new(types.getattr("Op")?)?, Class::new(types.getattr("Wait")?)?);
        Ok(Self {
            py,
            op_slots: ["key", "t_ns", "in_addr", "out_addr", "ready_ns", "done_ns"].map(|name| op.slot(name)),
            split_slots: ["in_count", "out_count", "in_splits", "out_splits"].map(|name| op.slot(name)),
            wait_slots: ["key", "t_ns", "stalled_ns"].map(|name| wait.slot(name)),
            op,
            wait,
            key: types.getattr("Key")?,
            new_tuple: py.get_type::<PyTuple>().getattr("__new__")?,
            numbers: vec![None; 1 << NUMBER_BITS],
            frame: types.getattr("Frame")?,
            frames: FxHashMap::default(),
            stacks: FxHashMap::default(),
        })
    }

    /// Its ops and its waits.
    pub fn of_rank(
        &mut self,
        rank: Rank,
        rows: &Rows,
        calls: &Calls,
    ) -> PyResult<(Bound<'py, PyList>, Bound<'py, PyList>)> {
        let (py, mut ops, mut waits) = (self.py, Vec::new(), Vec::new());
        let keys = calls.outcomes.iter().map(|outcome| self.key(outcome.key)).collect::<PyResult<Vec<_>>>()?;
        let shared = rows.templates.iter().map(|it| self.shared(rank, it, calls)).collect::<PyResult<Vec<_>>>()?;
        for &Call { row, key, stalled_ns } in &calls.calls {
            let (template, t_ns, values) = rows.get(row);
            let outcome = key.map(|key| &calls.outcomes[key as usize]);
            let (key, t_ns) = (key.map(|key| &keys[key as usize]).into_bound_py_any(py)?, t_ns.into_bound_py_any(py)?);
            if let (Template::Record(record), Some(outcome)) = (&rows.templates[template], outcome)
                && let Record::Op(op) = &**record
            {
                let instance = self.op.instance(&shared[template])?;
                self.fill_op(&instance, op, values, outcome, [key, t_ns])?;
                if let Some(peer) = calls.peers.get(&(outcome.key, op.member)) {
                    self.op.slot("peer").set(&instance, &peer.0.into_bound_py_any(py)?)?;
                }
                ops.push(instance);
            } else {
                let instance = self.wait.instance(&shared[template])?;
                set(&instance, &self.wait_slots, [key, t_ns, stalled_ns.into_bound_py_any(py)?])?;
                waits.push(instance);
            }
        }
        Ok((PyList::new(py, ops)?, PyList::new(py, waits)?))
    }

    fn fill_op(
        &mut self,
        instance: &Object<'py>,
        op: &Op,
        values: &[u64],
        outcome: &Outcome,
        [key, t_ns]: [Object<'py>; 2],
    ) -> PyResult<()> {
        let py = self.py;
        let ready_ns = match outcome.done_ns.zip(outcome.duration_ns) {
            Some((done, duration)) if duration > done => (duration - done).into_bound_py_any(py)?.neg()?,
            times => times.map(|(done, duration)| done - duration).into_bound_py_any(py)?,
        };
        let done_ns = outcome.done_ns.into_bound_py_any(py)?;
        let [in_addr, out_addr] = [op.in_addr.and(Some(values[1])), op.out_addr.and(Some(values[2]))]
            .map(|address| address.map(|address| self.number(address)).into_bound_py_any(py));
        set(instance, &self.op_slots, [key, t_ns, in_addr?, out_addr?, ready_ns, done_ns])?;
        let [_, _, _, in_count, out_count, ref splits @ ..] = *values else { return Ok(()) };
        let [in_count, out_count] =
            [op.in_count.and(Some(in_count)), op.out_count.and(Some(out_count))].map(|it| it.into_bound_py_any(py));
        let [ins, outs] = <[_; 2]>::from(splits.split_at(op.in_splits.len())).map(|splits| {
            PyTuple::new(py, splits.iter().map(|&it| self.number(it))).map(Bound::into_any).inspect(untrack)
        });
        set(instance, &self.split_slots, [in_count?, out_count?, ins?, outs?])
    }

    fn number(&mut self, number: u64) -> Object<'py> {
        let place = &mut self.numbers[(FxBuildHasher.hash_one(number) % (1 << NUMBER_BITS)) as usize];
        place.take_if(|(cached, _)| *cached != number);
        place.get_or_insert_with(|| (number, PyInt::new(self.py, number).into_any())).1.clone()
    }

    fn key(&self, OpKey { seq, is_p2p, pg_id }: OpKey) -> PyResult<Object<'py>> {
        self.new_tuple.call1((&self.key, (seq, is_p2p, pg_id.0))).inspect(untrack)
    }

    /// None, unless it is an op's or a wait's.
    fn shared(&mut self, rank: Rank, template: &Template, calls: &Calls) -> PyResult<Shared<'py>> {
        let (py, Template::Record(record)) = (self.py, template) else { return Ok(Vec::new()) };
        let word = |word: &str| PyString::intern(py, word);
        Ok(match **record {
            Record::Op(ref op @ Op { graph, stream, thread, member, .. }) => {
                let Place { stack, site } = self.place(op.stack, calls)?;
                shared![py, self.op;
                    rank: rank.0, graph: graph.map(|it| it.0), stream: stream.0, thread: thread.0, site: site, stack: stack,
                    member: member, kind: word(op.kind.name()), dtype: word(op.dtype.name()), is_async: op.is_async,
                    in_count: op.in_count, out_count: op.out_count, in_splits: PyTuple::empty(py), out_splits: PyTuple::empty(py),
                    reduce_op: op.reduce_op.map(|it| word(it.name())), root: op.root.map(|it| it.0),
                    peer: op.peer.map(|it| it.0), tag: op.tag, same_call: op.same_call, in_place: op.in_place,
                    scattered: op.scattered, name: op.name.as_deref(), like: op.like.map(|it| word(it.name())),
                ]
            }
            Record::Wait(Wait { graph, stream, thread, member, stack, blocks, by_future, .. }) => {
                let Place { stack, site } = self.place(stack, calls)?;
                shared![py, self.wait;
                    rank: rank.0, graph: graph.map(|it| it.0), stream: stream.0, thread: thread.0, site: site, stack: stack,
                    member: member, blocks: blocks, by_future: by_future,
                ]
            }
            _ => Vec::new(),
        })
    }

    fn place(&mut self, id: Option<StackId>, calls: &Calls) -> PyResult<Place<'py>> {
        let Some((id, frames)) = id.and_then(|id| Some((id, calls.stacks.get(&id)?))) else {
            return Ok(Place { stack: PyTuple::empty(self.py), site: None });
        };
        let address = Arc::as_ptr(frames).cast();
        if !self.stacks.contains_key(&address) {
            let objects = frames.iter().map(|frame| self.frame(frame)).collect::<PyResult<Vec<_>>>()?;
            let site = Stack { id, frames: frames.to_vec() }.site().map(|frame| PyString::new(self.py, &frame.site()));
            self.stacks.insert(address, Place { stack: PyTuple::new(self.py, objects)?, site });
        }
        Ok(self.stacks[&address].clone())
    }

    fn frame(&mut self, frame: &Frame) -> PyResult<Object<'py>> {
        if !self.frames.contains_key(frame) {
            let object = self.frame.call1((&*frame.file, frame.line, &*frame.function, frame.internal))?;
            self.frames.insert(frame.clone(), object);
        }
        Ok(self.frames[frame].clone())
    }
}

fn set<const N: usize>(instance: &Object<'_>, slots: &[Slot<'_>; N], values: [Object<'_>; N]) -> PyResult<()> {
    slots.iter().zip(&values).try_for_each(|(slot, value)| slot.set(instance, value))
}
