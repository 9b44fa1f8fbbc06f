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
        let (members, places) = (&self.numbered.members, self.places);
        let is_left = members.is_empty() || seats::translate(record, |id| members.get(places.get(&id)?));
        record.for_each_pg_id(|id| *id = self.number(*id));
        is_left
    }

    /// A group whose definition was lost must not pass for another one.
    fn number(&self, id: PgId) -> PgId {
        let group = self.places.get(&id).and_then(|&place| self.numbered.groups[place as usize].as_ref());
        group.map_or(PgId(u32::MAX), |group| group.pg_id)
    }
}

impl<S: Sink> Sink for Renumbering<'_, S> {
    /// With whether its rows' value is a group.
    type Template = (S::Template, bool);

    const MOST_TEMPLATES: usize = S::MOST_TEMPLATES;

    fn template(&mut self, record: &Record) -> Self::Template {
        if matches!(record, Record::NewGroup(_) | Record::DestroyGroup(_)) {
            return (self.sink.template(record), true);
        }
        let mut record = record.clone();
        self.renumber(&mut record);
        (self.sink.template(&record), false)
    }

    #[inline(always)]
    fn row(&mut self, (template, is_of_group): Self::Template, t_ns: Option<u64>, values: &[u64]) {
        let group = is_of_group.then(|| [self.number(PgId(values[0] as u32)).0.into()]);
        self.sink.row(template, t_ns, group.as_ref().map_or(values, |group| group));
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
