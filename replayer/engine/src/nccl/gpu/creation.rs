//! Creates a rank's communicators: from ids, or by splitting another.

use std::collections::BTreeMap;

use commtrace_model::{CommId, CommKind};
use commtrace_nccl_sys::Config;

use super::{Communicator, Gpu, Result};
use crate::data::Wire;
use crate::protocol::{Report, Root};
use crate::script::Split;
use crate::wiring::Ways;

impl<'a> Gpu<'a> {
    pub(super) fn create_or_split(&self, id: CommId) -> Result<()> {
        let split = self.script.splits.get(&id);
        if split.is_none() && self.comms[&id].get().is_some() {
            return Ok(()); // it came of a split
        }
        let comm = &self.script.comms[&split.map_or(id, |split| split.parent)];
        (self.tell)(Report::Connecting(id, comm.ranks.len()));
        let (verb, result) = split.map_or_else(|| ("creating", self.create(id)), |&it| ("splitting", self.split(it)));
        result.map_err(|error| format!("{verb} a communicator of group {}: {error}", comm.pg_id))?;
        (self.tell)(Report::Connected(id));
        Ok(())
    }

    fn create(&self, id: CommId) -> Result<()> {
        let (comm, position) = (&self.script.comms[&id], self.position(id)?);
        let roots = Root { comm: id, index: 0 }..=Root { comm: id, index: usize::MAX };
        let ids = self.answers.ids.get().into_iter().flat_map(|ids| ids.range(roots.clone()));
        let ids = Vec::from_iter(ids.map(|(_, id)| id.as_slice()));
        self.keep(id, Communicator::create(self.nccl, &ids, comm.ranks.len(), position, self.config(Some(id)))?)?;
        // gloo connects its ranks when it creates a group.
        if comm.kind == CommKind::Channel && comm.ranks.len() == 2 && self.script.wiring.is_none() {
            self.open(id, 1 - position, Ways { sends: position == 0, receives: position == 1 })?;
        }
        Ok(())
    }

    fn split(&self, Split { parent, child }: Split) -> Result<()> {
        let color_and_position = child.map(|id| self.position(id).map(|position| (id.0, position))).transpose()?;
        let made = self.communicator(parent)?.split(color_and_position, self.config(child))?;
        child.zip(made).map_or(Ok(()), |(id, made)| self.keep(id, made))
    }

    fn keep(&self, id: CommId, made: Communicator<'a>) -> Result<()> {
        let batches = self.script.program.launches.iter().zip(&self.script.launches).filter(|(it, _)| it.comm == id);
        let made = made.prepared_for(batches.flat_map(|(_, batch)| &batch.items).map(|it| Wire::of(&it.transfer)))?;
        self.register(id, self.comms[&id].get_or_init(|| made))
    }

    fn position(&self, id: CommId) -> Result<usize> {
        let position = self.script.comms[&id].ranks.iter().position(|&rank| rank == self.script.program.rank);
        position.ok_or_else(|| "the rank is no member".to_owned())
    }

    fn config(&self, id: Option<CommId>) -> Config {
        let group = id.and_then(|id| self.script.group(self.script.comms[&id].pg_id));
        Config::of(group.map_or(&BTreeMap::new(), |group| &group.options))
    }
}
