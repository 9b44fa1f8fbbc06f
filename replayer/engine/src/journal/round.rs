//! What a soak needs of a journal: a round's figures, and a fresh start for the next.

use commtrace_model::LaunchId;
use commtrace_schemas::Record;

use super::{Journal, State, Store};
use crate::Error;
use crate::script::Script;
use crate::soak::RoundInputs;

impl Journal<'_> {
    /// For [`crate::soak::RoundResult::ops`].
    pub fn measured(&self) -> Vec<[u64; 2]> {
        let state = self.state.lock();
        let ops = state.durations_ns.iter().enumerate().flat_map(|(id, &ns)| {
            let (launch, members) = (LaunchId::new(id), self.script.launches[id].items.len() as u64);
            state.inputs.items(self.script, launch).map(move |item| [item.bytes(), ns / members])
        });
        ops.collect()
    }

    /// Forgets the last round, and begins one that has these inputs.
    pub fn renew(&self, inputs: &RoundInputs) -> Result<(), Error> {
        let mut state = self.caught_up();
        if state.is_closed {
            return Ok(());
        }
        let ops_completed = state.ops_completed;
        match &mut state.store {
            Store::Shard(shard) => *self.status.write() = Some(shard.replace(self.script, ops_completed)?),
            Store::Memory(events) => events.forget_calls(),
        }
        state.has_ended = false;
        state.inputs = inputs.clone();
        state.restate(self.script);
        drop(state);
        self.moved();
        Ok(())
    }
}

impl State {
    /// Gives the records the splits that the round has.
    pub(super) fn restate(&mut self, script: &Script) {
        let launches = &script.program.launches;
        for (&(id, index), item) in &self.inputs.varied {
            let (call, transfer) = (launches[id.index()].call, &item.transfer);
            let earlier = launches[..id.index()].iter().rev().take_while(|launch| launch.call == call);
            let entry = earlier.map(|launch| launch.parts.len()).sum::<usize>() + index;
            if let Record::Op(op) = &mut self.calls.in_round(call, 0)[entry].record {
                (op.in_count, op.out_count) = (Some(transfer.in_count), Some(transfer.out_count));
                (op.in_splits, op.out_splits) =
                    (0..transfer.size).map(|other| (transfer.sent_to(other), transfer.received_from(other))).unzip();
            }
        }
    }
}
