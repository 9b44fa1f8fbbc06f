//! Reads the nodes of schema 1.0.1 and later.

use std::borrow::Cow;
use std::num::NonZeroU64;

use commtrace_schemas::ReduceOp;
use serde::Deserialize;
use serde_json::Value;

use super::GROUPS;
use crate::capture::{Capture, Hint};
use crate::members::{self, Members};
use crate::torch::facts::{Argument, Facts, Layer};
use crate::torch::layers::Span;
use crate::torch::names::{self, Role};
use crate::torch::profile::Profile;
use crate::torch::{self, RECORD, may_matter};

#[derive(Deserialize)]
struct Head<'a> {
    id: u64,
    #[serde(borrow)]
    name: Cow<'a, str>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Node {
    #[serde(alias = "parent")]
    ctrl_deps: Value,
    inputs: Value,
    outputs: Value,
    attrs: Vec<Attribute>,
    /// Schema 1.0.1 has these three in the node itself.
    tid: Value,
    input_types: Value,
    output_types: Value,
    /// Chakra adds these two, in µs, when it links a trace with the profiler's.
    ts: Option<f64>,
    inclusive_dur: Option<f64>,
}

#[derive(Deserialize)]
struct Attribute {
    name: String,
    #[serde(default)]
    value: Value,
}

#[derive(Default)]
pub struct Reader {
    pub profile: Profile,
    /// A node is written when it ends, so this is the last id that it encloses.
    highest_id: u64,
}

impl Reader {
    /// `None` if the node is malformed.
    pub fn add(&mut self, text: &[u8], capture: &mut Capture) -> Option<()> {
        let text = String::from_utf8_lossy(text);
        let Head { id, name } = serde_json::from_str(&text).ok()?;
        self.highest_id = self.highest_id.max(id);
        if name != GROUPS && !may_matter(&name) {
            return Some(());
        }
        let node: Node = serde_json::from_str(&text).ok()?;
        let nanoseconds = |microseconds: f64| NonZeroU64::new((microseconds * 1e3) as u64);
        let mut span = Span {
            start: id,
            end: self.highest_id.saturating_add(1),
            parent: node.ctrl_deps.as_u64().unwrap_or(0),
            thread: node.attribute("tid").unwrap_or(&node.tid).as_u64().unwrap_or(0) as u32,
            t_ns: node.ts.and_then(nanoseconds),
            seq: None,
        };
        if name == GROUPS {
            // torch cuts a long list short.
            let groups = serde_json::from_str(values(&node.inputs).first()?.as_str()?);
            torch::add_groups(groups.unwrap_or_default(), capture);
        } else if Profile::is_step(&name) {
            let end_ns = node.ts.zip(node.inclusive_dur).and_then(|(start, length)| nanoseconds(start + length));
            self.profile.add_step(&name, span, end_ns);
        } else if name == RECORD {
            let facts = node.record(&mut span);
            capture.counts_p2p_apart |= facts.is_p2p.is_some();
            if facts.role != Role::Other {
                self.profile.events.add(span, facts);
            }
        } else if let Some(facts) = Facts::of_event(&name, || arguments(&node.inputs, &node.input_types)) {
            self.profile.events.add(span, facts);
        }
        Some(())
    }
}

impl Node {
    fn attribute(&self, name: &str) -> Option<&Value> {
        self.attrs.iter().find(|attribute| attribute.name == name).map(|attribute| &attribute.value)
    }

    /// The inputs are any tensors, then seq, group, rank, name and two lists of splits, and later the group's layout.
    fn record(&self, span: &mut Span) -> Facts {
        let (values, inputs) = (values(&self.inputs), arguments(&self.inputs, &self.input_types));
        let Some(at @ 3..) = values.iter().position(Value::is_string) else {
            return Facts { layer: Layer::Record, ..Facts::default() };
        };
        let (seq, group) = (&values[at - 3], &values[at - 2]);
        span.seq = seq.as_u64().or(seq[0].as_u64()).and_then(|seq| seq.try_into().ok());
        let text = |value: &Value| value.as_str().filter(|text| !text.is_empty()).map(str::to_owned);
        let layout: Vec<Option<u32>> =
            inputs.iter().skip(at + 3).filter(|it| it.flag().is_none()).map(Argument::int).collect();
        let (size, members) = match layout[..] {
            [Some(first), Some(stride), Some(size)] => (Some(size), Members::spaced(first, stride, size)),
            _ => (layout.last().copied().flatten(), None),
        };
        let (input, outputs) = (inputs.first().filter(|_| at > 3), arguments(&self.outputs, &self.output_types));
        let rows = |at| inputs.get(at).and_then(Argument::ints);
        Facts {
            inputs: input.and_then(Argument::counts),
            outputs: outputs.first().and_then(Argument::counts),
            dtypes: input.into_iter().chain(outputs.first()).flat_map(Argument::dtypes).copied().collect(),
            rows: rows(at + 1).zip(rows(at + 2)).map(Into::into),
            position: inputs[at - 1].int(),
            is_async: self.attribute("is_async").and_then(Value::as_bool).or(inputs.last().and_then(Argument::flag)),
            tag: self.attribute("tag").and_then(Value::as_i64).unwrap_or(0),
            is_p2p: seq[1].as_bool(),
            group: Hint {
                name: text(&group[0]),
                description: text(&group[1]),
                handle: group.as_u64().filter(|&handle| handle != 0),
                members,
                size: size.and_then(members::size),
                backend: None,
            },
            reduce_op: self
                .attribute("reduce_op")
                .and_then(Value::as_str)
                .and_then(ReduceOp::from_name)
                .unwrap_or_default(),
            member: self.attribute("member").and_then(Value::as_u64).and_then(|member| member.try_into().ok()),
            blocks: self.attribute("blocks").and_then(Value::as_bool).unwrap_or(false),
            ..Facts::named(Layer::Record, values[at].as_str().unwrap_or_default())
        }
    }
}

fn values(side: &Value) -> &[Value] {
    side.as_array().or(side["values"].as_array()).map_or(&[], Vec::as_slice)
}

fn arguments(side: &Value, flat_types: &Value) -> Vec<Argument> {
    let types = side.get("types").unwrap_or(flat_types);
    let argument = |(at, value): (usize, &Value)| {
        let dtypes = types[at].as_str().unwrap_or_default().split("Tensor(").skip(1);
        let dtypes: Vec<_> = dtypes.map(|rest| names::dtype(rest.split(')').next().unwrap_or_default())).collect();
        match value {
            _ if !dtypes.is_empty() => Argument::Tensors(counts(value), dtypes),
            Value::Bool(flag) => Argument::Flag(*flag),
            Value::Number(number) => number.as_i64().map_or(Argument::Other, Argument::Int),
            Value::String(text) if types[at] == "String" => Argument::Text(text.clone()),
            Value::Array(items) => {
                items.iter().map(Value::as_u64).collect::<Option<_>>().map_or(Argument::Other, Argument::Ints)
            }
            _ => Argument::Other,
        }
    };
    values(side).iter().enumerate().map(argument).collect()
}

/// A tensor is `[id, storage, offset, elements, bytes of one, device]`.
fn counts(value: &Value) -> Option<Vec<u64>> {
    match value.as_array()? {
        tensor if tensor.first().is_some_and(Value::is_number) => Some(vec![tensor.get(3)?.as_u64()?]),
        list => list.iter().map(counts).collect::<Option<Vec<_>>>().map(|lists| lists.concat()),
    }
}
