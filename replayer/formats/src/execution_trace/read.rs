//! Reads the nodes of schema 1.0.1 and later.

use std::fmt;
use std::num::NonZeroU64;
use std::sync::LazyLock;

use commtrace_schemas::ReduceOp;
use memchr::memmem::Finder;
use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::GROUPS;
use crate::capture::{Capture, Hint, Maybe};
use crate::members::{self, Members};
use crate::sources::values::{Datum, Raw, Text};
use crate::torch::facts::{Argument, Facts, Layer};
use crate::torch::layers::Span;
use crate::torch::names;
use crate::torch::profile::Profile;
use crate::torch::{self, GroupConfig, RECORD, is_worth_parsing, may_matter};

/// What tells whether a node matters whose other fields are not as expected.
#[derive(Deserialize)]
struct Head<'a> {
    id: u64,
    #[serde(borrow)]
    name: Text<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Node<'a> {
    id: Option<u64>,
    name: Option<Text<'a>>,
    #[serde(alias = "parent")]
    ctrl_deps: Datum<'a>,
    inputs: Side<'a>,
    outputs: Raw<'a>,
    attrs: Vec<Attribute<'a>>,
    /// Schema 1.0.1 has these three in the node itself.
    tid: Raw<'a>,
    input_types: Datum<'a>,
    output_types: Datum<'a>,
    /// Chakra adds these two, in µs, when it links a trace with the profiler's.
    ts: Option<f64>,
    inclusive_dur: Option<f64>,
}

/// A node's inputs or its outputs. Schema 1.0.1 has the list of values in its place.
#[derive(Default, Deserialize)]
#[serde(remote = "Self", default)]
struct Side<'a> {
    #[serde(borrow)]
    values: Datum<'a>,
    #[serde(borrow)]
    types: Option<Datum<'a>>,
}

#[derive(Deserialize)]
struct Attribute<'a> {
    #[serde(borrow)]
    name: Text<'a>,
    #[serde(default, borrow)]
    value: Raw<'a>,
}

/// A node's span, but for its end, and what it stands for.
pub struct Parsed<'a>(Span, Content<'a>);

enum Content<'a> {
    Groups(Vec<GroupConfig>),
    Step { name: Text<'a>, end_ns: Maybe },
    Layer(Box<Facts>),
    Other,
    Malformed,
}

/// `None` if the node has no id or no name.
pub fn parse(json: &str) -> Option<Parsed<'_>> {
    let span = |id| Span { start: id, ..Span::default() };
    let matters = |name: &str| name == GROUPS || may_matter(name);
    if !is_worth_parsing(json) {
        return Some(Parsed(span(find_id(json)?), Content::Other));
    }
    let Ok(mut node) = serde_json::from_str::<Node<'_>>(json) else {
        let Head { id, name } = serde_json::from_str(json).ok()?;
        return Some(Parsed(span(id), if matters(&name.0) { Content::Malformed } else { Content::Other }));
    };
    let (name, nanoseconds) = (node.name.take()?, |microseconds: f64| NonZeroU64::new((microseconds * 1e3) as u64));
    let mut span = Span {
        parent: node.ctrl_deps.number().unwrap_or(0),
        thread: node.attribute::<u64>("tid").or_else(|| node.tid.parse()).unwrap_or(0) as u32,
        t_ns: node.ts.and_then(nanoseconds),
        ..span(node.id?)
    };
    let content = match &*name.0 {
        // torch cuts a long list short.
        GROUPS => match node.inputs.values.item(0).and_then(Datum::text) {
            Some(list) => Content::Groups(serde_json::from_str(list).unwrap_or_default()),
            None => Content::Malformed,
        },
        RECORD => Content::Layer(Box::new(node.record(&mut span))),
        step if Profile::is_step(step) => {
            let end_ns = node.ts.zip(node.inclusive_dur).and_then(|(start, length)| nanoseconds(start + length));
            Content::Step { name, end_ns }
        }
        name => Facts::of_event(name, || node.inputs.arguments(&node.input_types))
            .map_or(Content::Other, |facts| Content::Layer(Box::new(facts))),
    };
    Some(Parsed(span, content))
}

/// Nothing within a node has a field of that name.
fn find_id(json: &str) -> Option<u64> {
    static KEY: LazyLock<Finder> = LazyLock::new(|| Finder::new(r#""id""#));
    KEY.find_iter(json.as_bytes()).find_map(|at| {
        let value = json[at + KEY.needle().len()..].trim_ascii_start().strip_prefix(':')?.trim_ascii_start();
        value[..value.bytes().take_while(u8::is_ascii_digit).count()].parse().ok()
    })
}

#[derive(Default)]
pub struct Reader {
    pub profile: Profile,
    /// A node is written when it ends, so this is the last id that it encloses.
    highest_id: u64,
}

impl Reader {
    /// `None` if the node is malformed.
    pub fn add(&mut self, Parsed(span, content): Parsed<'_>, capture: &mut Capture) -> Option<()> {
        self.highest_id = self.highest_id.max(span.start);
        let span = Span { end: self.highest_id.saturating_add(1), ..span };
        match content {
            Content::Groups(groups) => torch::add_groups(groups, capture),
            Content::Step { name, end_ns } => self.profile.add_step(&name.0, span, end_ns),
            Content::Layer(facts) => {
                let events = &mut self.profile.events;
                capture.counts_p2p_apart |= facts.is_p2p.is_some();
                events.intern(&facts).into_iter().for_each(|facts| events.add(span, facts));
            }
            Content::Other => {}
            Content::Malformed => return None,
        }
        Some(())
    }
}

impl<'a> Node<'a> {
    fn attribute<T: Deserialize<'a>>(&self, name: &str) -> Option<T> {
        self.attrs.iter().find(|attribute| attribute.name.0 == name)?.value.parse()?
    }

    /// The inputs are any tensors, then seq, group, rank, name and two lists of splits, and later the group's layout.
    fn record(&self, span: &mut Span) -> Facts {
        let (values, inputs) =
            (self.inputs.values.list().unwrap_or_default(), self.inputs.arguments(&self.input_types));
        let Some(at @ 3..) = values.iter().position(|value| value.text().is_some()) else {
            return Facts { layer: Layer::Record, ..Facts::default() };
        };
        let (seq, group) = (&values[at - 3], &values[at - 2]);
        span.seq = seq.item(0).unwrap_or(seq).number().and_then(|seq| seq.try_into().ok());
        let text = |at: usize| group.item(at)?.text().filter(|text| !text.is_empty()).map(str::to_owned);
        let layout: Vec<Option<u32>> =
            inputs.iter().skip(at + 3).filter(|it| it.flag().is_none()).map(Argument::int).collect();
        let (size, members) = match layout[..] {
            [Some(first), Some(stride), Some(size)] => (Some(size), Members::spaced(first, stride, size)),
            _ => (layout.last().copied().flatten(), None),
        };
        let input = inputs.first().filter(|_| at > 3);
        let outputs = self.outputs.parse::<Side<'_>>().unwrap_or_default().arguments(&self.output_types);
        let rows = |at| inputs.get(at).and_then(Argument::ints);
        Facts {
            inputs: input.and_then(Argument::counts),
            outputs: outputs.first().and_then(Argument::counts),
            dtypes: input.into_iter().chain(outputs.first()).flat_map(Argument::dtypes).copied().collect(),
            rows: rows(at + 1).zip(rows(at + 2)).map(Into::into),
            position: inputs[at - 1].int(),
            is_async: self.attribute("is_async").or(inputs.last().and_then(Argument::flag)),
            tag: self.attribute("tag").unwrap_or(0),
            is_p2p: if let Some(&Datum::Bool(is_p2p)) = seq.item(1) { Some(is_p2p) } else { None },
            group: Hint {
                name: text(0),
                description: text(1),
                handle: group.number().filter(|&handle| handle != 0),
                members,
                size: size.and_then(members::size),
                backend: None,
            },
            reduce_op: self.attribute("reduce_op").and_then(ReduceOp::from_name).unwrap_or_default(),
            member: self.attribute("member"),
            blocks: self.attribute("blocks").unwrap_or(false),
            ..Facts::named(Layer::Record, values[at].text().unwrap_or_default())
        }
    }
}

impl Side<'_> {
    fn arguments(&self, flat_types: &Datum<'_>) -> Vec<Argument> {
        let types = self.types.as_ref().unwrap_or(flat_types);
        let argument = |(at, value): (usize, &Datum<'_>)| {
            let kind = types.item(at).and_then(Datum::text).unwrap_or_default();
            let opened = kind.bytes().enumerate().filter(|&(at, byte)| byte == b'(' && kind[..at].ends_with("Tensor"));
            let dtypes = opened.map(|(at, _)| names::dtype(kind[at + 1..].split([')']).next().unwrap_or_default()));
            let dtypes = Vec::from_iter(dtypes);
            match *value {
                _ if !dtypes.is_empty() => Argument::Tensors(counts(value), dtypes),
                Datum::Bool(flag) => Argument::Flag(flag),
                Datum::Unsigned(number) => number.try_into().map_or(Argument::Other, Argument::Int),
                Datum::Negative(number) => Argument::Int(number),
                Datum::Text(ref text) if kind == "String" => Argument::Text(text.to_string()),
                Datum::List(ref items) => {
                    items.iter().map(Datum::number).collect::<Option<_>>().map_or(Argument::Other, Argument::Ints)
                }
                _ => Argument::Other,
            }
        };
        self.values.list().unwrap_or_default().iter().enumerate().map(argument).collect()
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Side<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de: 'a, 'a> Visitor<'de> for Side<'a> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a node's arguments")
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<Self, A::Error> {
        Self::deserialize(MapAccessDeserializer::new(fields))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, values: A) -> Result<Self, A::Error> {
        Ok(Self { values: Datum::Other.visit_seq(values)?, types: None })
    }
}

/// A tensor is `[id, storage, offset, elements, bytes of one, device]`.
fn counts(value: &Datum<'_>) -> Option<Vec<u64>> {
    match value.list()? {
        tensor @ [Datum::Unsigned(_) | Datum::Negative(_), ..] => Some(vec![tensor.get(3)?.number()?]),
        [only] => counts(only),
        list => list.iter().map(counts).collect::<Option<Vec<_>>>().map(|lists| lists.concat()),
    }
}
