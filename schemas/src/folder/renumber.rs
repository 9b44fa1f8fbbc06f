//! Puts the world's ids of groups, and its ranks, in the place of a shard's own.

use super::groups::{Numbered, Places};
use super::seats;
use crate::sink::Sink;
use crate::stacks::SharedStack;
use crate::{Entry, PgId, Record, StackId};

pub(super) struct Renumbering<'a, S> {
    pub numbered: &'a Numbered,
    pub places: &'a Places,
    pub sink: &'a mut S,
}

impl<S> Renumbering<'_, S> {
    /// `false` if nothing is left of the record.
    #[inline]
    fn renumber(&self, record: &mut Record) -> bool {
        let (Numbered { groups, members }, places) = (self.numbered, self.places);
        let is_left = members.is_empty() || seats::translate(record, |id| members.get(places.get(&id)?));
        // A group whose definition was lost must not pass for another one.
        let group = |id: &PgId| groups[*places.get(id)? as usize].as_ref();
        record.for_each_pg_id(|id| *id = group(id).map_or(PgId(u32::MAX), |group| group.pg_id));
        is_left
    }
}

/// No row that a shard gives has a group among its values.
impl<S: Sink> Sink for Renumbering<'_, S> {
    type Template = S::Template;

    fn template(&mut self, record: &Record) -> S::Template {
        let mut record = record.clone();
        self.renumber(&mut record);
        self.sink.template(&record)
    }

    #[inline]
    fn row(&mut self, template: S::Template, t_ns: Option<u64>, values: &[u64]) {
        self.sink.row(template, t_ns, values);
    }

    fn stack(&mut self, t_ns: Option<u64>, id: StackId, stack: &SharedStack) {
        self.sink.stack(t_ns, id, stack);
    }

    #[inline]
    fn entry(&mut self, mut entry: Entry) {
        if self.renumber(&mut entry.record) {
            self.sink.entry(entry);
        }
    }

    fn forget_templates(&mut self) {
        self.sink.forget_templates();
    }
}
