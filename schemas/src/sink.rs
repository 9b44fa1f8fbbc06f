//! What a store gives a rank's records to: as rows where it has them so, and else whole.

use std::hash::{Hash, Hasher};

use rustc_hash::FxHashMap;

use crate::rows::{self, RowReader};
use crate::stacks::{SharedStack, Stacks};
use crate::stream::are_equal;
use crate::{End, EndState, Entry, Record, Stack, StackId, credentials};

pub(crate) trait Sink {
    type Template: Copy;

    /// As [`RowReader::MOST_TEMPLATES`].
    const MOST_TEMPLATES: usize = crate::block::MOST_TEMPLATES;

    fn template(&mut self, record: &Record) -> Self::Template;

    fn row(&mut self, template: Self::Template, t_ns: Option<u64>, values: &[u64]);

    fn stack(&mut self, t_ns: Option<u64>, id: StackId, stack: &SharedStack);

    /// A record of any type.
    fn entry(&mut self, entry: Entry);

    /// No later row has one of the templates so far.
    fn forget_templates(&mut self);
}

/// Gives every record whole.
pub(crate) struct Records<'a> {
    visit: &'a mut dyn FnMut(Entry),
    templates: Vec<Record>,
}

impl<'a> Records<'a> {
    pub fn new(visit: &'a mut dyn FnMut(Entry)) -> Self {
        Self { visit, templates: Vec::new() }
    }
}

impl Sink for Records<'_> {
    type Template = usize;

    fn template(&mut self, record: &Record) -> usize {
        self.templates.push(record.clone());
        self.templates.len() - 1
    }

    #[inline]
    fn row(&mut self, template: usize, t_ns: Option<u64>, values: &[u64]) {
        (self.visit)(Entry { t_ns, record: rows::join(&self.templates[template], values) });
    }

    fn stack(&mut self, t_ns: Option<u64>, id: StackId, stack: &SharedStack) {
        (self.visit)(Entry { t_ns, record: Stack { id, frames: stack.frames(false).to_vec() }.into() });
    }

    #[inline]
    fn entry(&mut self, entry: Entry) {
        (self.visit)(entry);
    }

    fn forget_templates(&mut self) {
        self.templates.clear();
    }
}

/// Holds back a rank's `end` until all else has been given, and takes out the credentials of an aligned trace.
pub(crate) struct Finisher {
    is_cleaned: bool,
    end: Option<(Option<u64>, End)>,
}

impl Finisher {
    pub fn new(is_cleaned: bool) -> Self {
        Self { is_cleaned, end: None }
    }

    #[inline]
    pub fn pass(&mut self, mut entry: Entry, visit: impl FnOnce(Entry)) {
        if self.is_cleaned && credentials::may_be_in(&entry.record) {
            credentials::strip(&mut entry.record);
        }
        match entry.record {
            Record::End(end) => self.end = Some((entry.t_ns, end)),
            _ => visit(entry),
        }
    }

    pub fn end(self) -> Entry {
        let (t_ns, mut end) = self.end.unwrap_or_else(|| (None, End::unknown("the end of its records is missing")));
        if self.is_cleaned && end.is_end_of_range() {
            end.state = EndState::Finished;
        }
        Entry { t_ns, record: end.into() }
    }
}

/// Gives every call and outcome as a row.
pub(crate) struct Rows<'a, R: RowReader> {
    reader: &'a mut R,
    stacks: &'a Stacks,
    finisher: Finisher,
    /// The templates of the records that came whole.
    known: FxHashMap<Key, R::Template>,
    /// How many templates the reader has been given since it last forgot them.
    given: usize,
    values: Vec<u64>,
}

/// A template, compared without `memcmp`.
struct Key(Record);

impl PartialEq for Key {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        are_equal(&self.0, &other.0)
    }
}

impl Eq for Key {}

impl Hash for Key {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl<'a, R: RowReader> Rows<'a, R> {
    pub fn new(reader: &'a mut R, stacks: &'a Stacks, finisher: Finisher) -> Self {
        Self { reader, stacks, finisher, known: FxHashMap::default(), given: 0, values: Vec::new() }
    }

    pub fn finish(self) {
        self.reader.record(self.finisher.end());
    }
}

impl<R: RowReader> Sink for Rows<'_, R> {
    type Template = R::Template;

    const MOST_TEMPLATES: usize = R::MOST_TEMPLATES;

    #[inline]
    fn template(&mut self, record: &Record) -> R::Template {
        self.given += 1;
        self.reader.template(record)
    }

    #[inline(always)]
    fn row(&mut self, template: R::Template, t_ns: Option<u64>, values: &[u64]) {
        self.reader.row(template, t_ns, values);
    }

    #[inline]
    fn stack(&mut self, t_ns: Option<u64>, id: StackId, stack: &SharedStack) {
        self.reader.timed_stack(t_ns, id, stack.frames(self.finisher.is_cleaned));
    }

    fn entry(&mut self, Entry { t_ns, record }: Entry) {
        let mut key = Key(record);
        if rows::split(&mut key.0, &mut self.values) {
            let template = self.known.get(&key).copied().unwrap_or_else(|| {
                let template = self.template(&key.0);
                *self.known.entry(key).or_insert(template)
            });
            self.reader.row(template, t_ns, &self.values);
        } else if let Record::Stack(Stack { id, frames }) = key.0 {
            self.stack(t_ns, id, &self.stacks.intern(frames));
        } else {
            self.finisher.pass(Entry { t_ns, record: key.0 }, |entry| self.reader.record(entry));
        }
    }

    #[inline]
    fn forget_templates(&mut self) {
        if self.given > R::MOST_TEMPLATES {
            self.known.clear();
            self.given = 0;
            self.reader.forget_templates();
        }
    }
}
