//! What a rank's buffers and parameters held, if it was recorded with `--data`.

use commtrace_schemas::{Fingerprint, Parameter, Parameters, Update};
use rustc_hash::FxHashMap;

use super::{Addresses, Call, Calls, History, Job};
use crate::{CallId, OpId, Participant};

/// How many updates back the parameters that a GPU has reported late are looked for.
const LATEST_UPDATES: usize = 4096;

#[derive(Clone, Debug, Default)]
pub struct Values {
    /// In the order of their calls and members.
    pub ops: Vec<OpValues>,
    pub updates: Vec<UpdateValues>,
}

#[derive(Clone, Debug)]
pub struct OpValues {
    pub call: CallId,
    pub member: u32,
    pub input: Option<Fingerprint>,
    pub output: Option<Fingerprint>,
    pub touched: bool,
}

#[derive(Clone, Debug)]
pub struct UpdateValues {
    /// How many calls come before it.
    pub calls: usize,
    pub update: Update,
    /// Empty unless it was sampled.
    pub parameters: Vec<Parameter>,
}

impl UpdateValues {
    /// The last call before it, or the first if there is none.
    pub fn last_call(&self) -> CallId {
        CallId::new(self.calls.saturating_sub(1))
    }
}

impl Values {
    pub fn is_empty(&self) -> bool {
        self.ops.is_empty() && self.updates.is_empty()
    }

    /// Those of a call's members.
    pub fn of_call(&self, call: CallId) -> &[OpValues] {
        let rest = &self.ops[self.ops.partition_point(|it| it.call < call)..];
        &rest[..rest.partition_point(|it| it.call == call)]
    }

    pub(super) fn add_parameters(&mut self, Parameters { optimizer, number, tensors }: Parameters) {
        let is_its = |it: &&mut UpdateValues| {
            !it.update.by_scaler && (it.update.optimizer, it.update.number) == (optimizer, number)
        };
        if let Some(update) = self.updates.iter_mut().rev().take(LATEST_UPDATES).find(is_its) {
            update.parameters.extend(tensors);
        }
    }

    /// Joins the records of each op, and drops those of members that their calls do not have.
    pub(super) fn settle(&mut self, calls: &Calls) {
        self.ops
            .retain(|it| calls.get(it.call).and_then(Call::issue).is_some_and(|of| of.ops.len() > it.member as usize));
        self.ops.sort_by_key(|it| (it.call, it.member));
        self.ops.dedup_by(|later, first| {
            let is_same = (later.call, later.member) == (first.call, first.member);
            if is_same {
                first.input = first.input.take().or(later.input.take());
                first.output = first.output.take().or(later.output.take());
                first.touched |= later.touched;
            }
            is_same
        });
        // What members of one batch write to the same place is nobody's output. torch's pipelines connect in that way.
        for batch in self.ops.chunk_by_mut(|a, b| a.call == b.call).filter(|batch| batch.len() > 1) {
            let place = |it: &OpValues| {
                let Addresses { input, output } = calls.get(it.call)?.addresses(it.member as usize);
                it.output.as_ref().and(output.or(input))
            };
            let mut writers = FxHashMap::<_, usize>::default();
            batch.iter().filter_map(place).for_each(|address| *writers.entry(address).or_default() += 1);
            batch
                .iter_mut()
                .filter(|it| place(it).is_some_and(|address| writers[&address] > 1))
                .for_each(|it| it.output = None);
        }
        self.ops.shrink_to_fit();
        self.updates.iter_mut().for_each(|update| update.parameters.sort_by_key(|it| it.index));
    }

    pub(super) fn truncate(&mut self, calls: usize) {
        self.ops.retain(|it| it.call.index() < calls);
        self.updates.retain(|it| it.calls <= calls);
    }
}

impl History {
    /// The op that some of its values are of.
    pub fn op_of(&self, values: &OpValues) -> OpId {
        self.call(values.call).issue().expect("values are those of an op").ops[values.member as usize]
    }

    /// The number of the step that an update ends, or is in.
    pub fn step_of_update(&self, update: &UpdateValues) -> usize {
        self.step_of(update.last_call())
    }
}

impl Job {
    pub fn has_values(&self) -> bool {
        self.ranks.iter().any(|history| !history.values.is_empty())
    }

    /// The place of a participant's among its rank's.
    pub fn values_at(&self, Participant { rank, call, op }: Participant) -> Option<usize> {
        let history = self.rank(rank);
        let members = &history.call(call).issue()?.ops;
        let stated = history.shape(op).member.filter(|&at| members.get(at as usize) == Some(&op));
        let member = stated.or_else(|| members.iter().position(|&it| it == op).map(|at| at as u32))?;
        history.values.ops.binary_search_by_key(&(call, member), |it| (it.call, it.member)).ok()
    }

    pub fn values(&self, participant: Participant) -> Option<&OpValues> {
        Some(&self.rank(participant.rank).values.ops[self.values_at(participant)?])
    }
}
