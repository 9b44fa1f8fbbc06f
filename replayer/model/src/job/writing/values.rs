//! The records of what buffers and parameters held.

use commtrace_schemas::rows::RowReader;
use commtrace_schemas::{Data, Parameters};

use super::Writer;
use crate::{Call, OpValues, UpdateValues};

impl<R: RowReader> Writer<'_, R> {
    pub(super) fn op_values(&mut self, call: Call<'_>, launch: Option<u64>) {
        for OpValues { member, input, output, touched, .. } in self.history.values.of_call(call.id).iter().cloned() {
            if let Some((key, member)) = call.key().zip(self.kept.member(call.id, member)) {
                self.put(None, Data { key, member, input, output, launch, touched });
            }
        }
    }

    /// Writes those that have at most so many calls before them.
    #[inline]
    pub(super) fn updates_up_to(&mut self, calls: usize) {
        while let Some((UpdateValues { update, parameters, .. }, rest)) =
            self.updates.split_first().filter(|(first, _)| first.calls <= calls)
        {
            self.name_stack(update.stack);
            self.put(None, update.clone());
            if !parameters.is_empty() {
                self.put(
                    None,
                    Parameters { optimizer: update.optimizer, number: update.number, tensors: parameters.clone() },
                );
            }
            self.updates = rest;
        }
    }
}
