//! Writes JSON Lines. A template's line is made once, and each row only puts its numbers into it.

use std::io::{self, Write};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::rows::{self, RowReader};
use crate::text::harmless;
use crate::{Entry, Frame, Rank, Record, Site, Stack, StackId, Trace};

/// So much text is collected before it is written.
const BUFFER_BYTES: usize = 256 << 10;
/// The text of stacks is kept for later ranks, up to so many bytes.
const MOST_STACK_BYTES: usize = 8 << 20;
/// The values of a row that come before any splits.
const NAMED_VALUES: usize = 5;

/// Writes every record of `trace`.
pub fn write(trace: &Trace, out: impl Write) -> io::Result<()> {
    let mut writer = Writer::new(out, None);
    trace.world_entries().into_iter().for_each(|entry| writer.record(entry));
    for rank in trace.ranks() {
        writer.rank = Some(rank);
        writer.sites.clear();
        writer.forget_templates();
        trace.read_rows(rank, &mut writer);
        std::mem::replace(&mut writer.outcome, Ok(()))?;
    }
    writer.finish()
}

/// Writes some records of one rank, or of the world.
pub fn write_entries(rank: Option<Rank>, entries: impl IntoIterator<Item = Entry>, out: impl Write) -> io::Result<()> {
    let mut writer = Writer::new(out, rank);
    for Entry { t_ns, record } in entries {
        match record {
            Record::Stack(Stack { id, frames }) => writer.timed_stack(t_ns, id, &frames.into()),
            record => writer.record(Entry { t_ns, record }),
        }
    }
    writer.finish()
}

fn json(value: &impl Serialize) -> String {
    let text = serde_json::to_string(value).expect("a record has no map whose keys are not text");
    if let std::borrow::Cow::Owned(escaped) = harmless(&text) { escaped } else { text }
}

/// A record's fields, each after a comma.
fn fields(record: &Record) -> Vec<u8> {
    let mut text = json(record).into_bytes();
    text.pop();
    text[0] = b',';
    if text.len() == 1 { Vec::new() } else { text }
}

struct Template {
    record: Record,
    stack: Option<StackId>,
    is_used: bool,
    /// Made for its second row, since a job's sizes may never repeat.
    form: Option<Form>,
}

/// A template's fields, with one digit in the place of each value.
struct Form {
    text: Vec<u8>,
    /// Where each such digit is, and the place among a row's values for which it stands.
    slots: Vec<(usize, usize)>,
}

impl Form {
    /// The digits are where the text differs between two sets of values, of which the first tells them apart.
    fn of(template: &Record, values: usize) -> Self {
        let digits = Vec::from_iter((0..values).map(|place| place.min(NAMED_VALUES) as u64));
        let [text, other] = [digits, vec![9; values]].map(|values| fields(&rows::join(template, &values)));
        let mut splits = NAMED_VALUES..;
        let slot = |at: usize| match usize::from(text[at] - b'0') {
            NAMED_VALUES => (at, splits.next().unwrap_or_default()),
            place => (at, place),
        };
        let slots = (0..text.len()).filter(|&at| text[at] != other[at]).map(slot).collect();
        Self { text, slots }
    }
}

/// A stack's frames, and the `site` field of the calls from it.
struct StackText {
    frames: String,
    site: Option<Arc<str>>,
    /// Held so that no other stack gets its address.
    _stack: Arc<[Frame]>,
}

struct Writer<W> {
    out: W,
    outcome: io::Result<()>,
    text: Vec<u8>,
    rank: Option<Rank>,
    templates: Vec<Template>,
    sites: FxHashMap<StackId, Arc<str>>,
    /// By address.
    stacks: FxHashMap<usize, StackText>,
    stack_bytes: usize,
}

fn push_number(text: &mut Vec<u8>, name: &str, number: u64) {
    text.extend(name.as_bytes());
    text.extend(itoa::Buffer::new().format(number).as_bytes());
}

impl<W: Write> Writer<W> {
    fn new(out: W, rank: Option<Rank>) -> Self {
        let (text, templates, sites, stacks, stack_bytes) = Default::default();
        Self { out, outcome: Ok(()), text, rank, templates, sites, stacks, stack_bytes }
    }

    fn finish(mut self) -> io::Result<()> {
        self.outcome?;
        self.out.write_all(&self.text)?;
        self.out.flush()
    }

    fn begin_line(&mut self, event: &str, t_ns: Option<u64>) {
        self.text.extend(b"{\"event\":\"");
        self.text.extend(event.as_bytes());
        self.text.push(b'"');
        self.rank.into_iter().for_each(|rank| push_number(&mut self.text, ",\"rank\":", rank.0.into()));
        t_ns.into_iter().for_each(|t_ns| push_number(&mut self.text, ",\"t_ns\":", t_ns));
    }

    /// The site follows from `stack`, and is there for people.
    fn end_line(&mut self, stack: Option<StackId>) {
        if let Some(site) = stack.and_then(|id| self.sites.get(&id)) {
            self.text.extend(site.as_bytes());
        }
        self.text.extend(b"}\n");
        if self.text.len() >= BUFFER_BYTES {
            if self.outcome.is_ok() {
                self.outcome = self.out.write_all(&self.text);
            }
            self.text.clear();
        }
    }
}

impl<W: Write> RowReader for Writer<W> {
    type Template = usize;

    fn template(&mut self, record: &Record) -> usize {
        let mut record = record.clone();
        let stack = record.stack_mut().and_then(|stack| *stack);
        self.templates.push(Template { record, stack, is_used: false, form: None });
        self.templates.len() - 1
    }

    fn row(&mut self, number: usize, t_ns: Option<u64>, values: &[u64]) {
        self.begin_line(self.templates[number].record.event(), t_ns);
        let Template { record, stack, is_used, form } = &mut self.templates[number];
        if std::mem::replace(is_used, true) {
            let (Form { text, slots }, mut from) = (form.get_or_insert_with(|| Form::of(record, values.len())), 0);
            for &(at, place) in &*slots {
                self.text.extend(&text[from..at]);
                push_number(&mut self.text, "", values[place]);
                from = at + 1;
            }
            self.text.extend(&text[from..]);
        } else {
            self.text.extend(fields(&rows::join(record, values)));
        }
        let stack = *stack;
        self.end_line(stack);
    }

    fn stack(&mut self, id: StackId, frames: &Arc<[Frame]>) {
        self.timed_stack(None, id, frames);
    }

    fn timed_stack(&mut self, t_ns: Option<u64>, id: StackId, frames: &Arc<[Frame]>) {
        self.begin_line("stack", t_ns);
        push_number(&mut self.text, ",\"id\":", id.0.into());
        let address = Arc::as_ptr(frames).addr();
        let stack = self.stacks.remove(&address).unwrap_or_else(|| {
            let site =
                Site::own_frames(&frames[..]).first().map(|frame| format!(",\"site\":{}", json(&frame.site())).into());
            let text = json(&&frames[..]);
            self.stack_bytes += text.len();
            StackText { frames: text, site, _stack: Arc::clone(frames) }
        });
        self.text.extend(b",\"frames\":");
        self.text.extend(stack.frames.as_bytes());
        self.sites.extend(stack.site.clone().map(|site| (id, site)));
        if self.stack_bytes <= MOST_STACK_BYTES {
            self.stacks.insert(address, stack);
        } else {
            self.stack_bytes -= stack.frames.len();
        }
        self.end_line(None);
    }

    fn record(&mut self, Entry { t_ns, mut record }: Entry) {
        self.begin_line(record.event(), t_ns);
        self.text.extend(fields(&record));
        self.end_line(record.stack_mut().and_then(|stack| *stack));
    }

    fn forget_templates(&mut self) {
        self.templates.clear();
    }
}
