//! An event's `args`. Sizes are there only under `record_shapes`, and a record's own fields only from torch 2.2 on.

use std::hash::Hash;

use commtrace_schemas::Dtype;
use serde::Deserialize;
use serde_json::Value;

use crate::capture::{Hint, Maybe};
use crate::members::{self, Members};
use crate::sources::values::{Raw, Whole};
use crate::torch::facts::{Argument, Facts, Layer, elements};
use crate::torch::names::{self, Role};

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
pub struct Arguments<'a> {
    pub correlation: Whole,
    pub device: Whole,
    #[serde(rename = "Input Dims", alias = "Input dims")]
    dims: Raw<'a>,
    #[serde(rename = "Input type")]
    types: Raw<'a>,
    #[serde(rename = "Concrete Inputs")]
    concrete: Raw<'a>,
    #[serde(rename = "Collective name")]
    name: Raw<'a>,
    dtype: Raw<'a>,
    #[serde(rename = "In msg nelems")]
    in_count: Whole,
    #[serde(rename = "Out msg nelems")]
    out_count: Whole,
    #[serde(rename = "In split size")]
    in_splits: Raw<'a>,
    #[serde(rename = "Out split size")]
    out_splits: Raw<'a>,
    #[serde(rename = "Rank")]
    position: Whole,
    #[serde(rename = "Seq")]
    seq: Whole,
    #[serde(rename = "Process Group Name")]
    group: Raw<'a>,
    #[serde(rename = "Process Group Description")]
    description: Raw<'a>,
    #[serde(rename = "Process Group Ranks")]
    ranks: Raw<'a>,
    #[serde(rename = "Group size")]
    size: Whole,
    #[serde(rename = "Global rank start")]
    first: Whole,
    #[serde(rename = "Global rank stride")]
    stride: Whole,
}

impl Arguments<'_> {
    pub fn seq(&self) -> Maybe {
        self.seq.get::<u64>()?.try_into().ok()
    }

    /// All that [`Self::list`] and [`Self::record`] read.
    pub fn repeated(&self) -> impl Hash {
        let Self {
            correlation: _,
            device: _,
            seq: _,
            dims,
            types,
            concrete,
            name,
            dtype,
            in_count,
            out_count,
            in_splits,
            out_splits,
            position,
            group,
            description,
            ranks,
            size,
            first,
            stride,
        } = *self;
        let texts = [dims, types, concrete, name, dtype, in_splits, out_splits, group, description, ranks];
        (texts, [in_count, out_count, position, size, first, stride])
    }

    /// `None` if they are malformed.
    pub fn list(&self) -> Option<Vec<Argument>> {
        let (dims, concrete): (Vec<Value>, Vec<String>) = (self.dims.parse()?, self.concrete.parse()?);
        let argument = |(at, kind): (usize, &String)| {
            let (dims, text) = (dims.get(at).unwrap_or(&Value::Null), concrete.get(at).map_or("", String::as_str));
            match (kind.as_str(), names::dtype(kind), text) {
                // A list has no dtype, and no sizes in old files or if it is long.
                ("TensorList", ..) => {
                    let shapes = dims.as_array().filter(|shapes| !shapes.is_empty());
                    Argument::Tensors(shapes.and_then(|shapes| shapes.iter().map(count).collect()), Vec::new())
                }
                (_, Dtype::Unknown, "True" | "False") => Argument::Flag(text == "True"),
                (_, Dtype::Unknown, _) => match text.parse() {
                    Ok(number) => Argument::Int(number),
                    Err(_) => serde_json::from_str(text).map_or(Argument::Other, Argument::Ints),
                },
                (_, dtype, _) => Argument::Tensors(count(dims).map(|count| vec![count]), vec![dtype]),
            }
        };
        Some(self.types.parse::<Vec<String>>()?.iter().enumerate().map(argument).collect())
    }

    pub fn record(&self, list: Vec<Argument>) -> Option<Facts> {
        let named = self.name.parse::<Option<String>>()?.map(|name| Facts::named(Layer::Record, &name));
        let facts = named.unwrap_or(Facts { layer: Layer::Record, ..Facts::default() });
        let input = list.into_iter().next().filter(|input| matches!(input, Argument::Tensors(..)));
        let whole = |count: Whole| count.get().map(|count| vec![count]).filter(|_| facts.role != Role::Wait);
        let stated = Some(names::dtype(&self.dtype.parse::<String>()?)).filter(|&dtype| dtype != Dtype::Unknown);
        let size = self.size.0.and_then(members::size);
        let spaced = || Members::spaced(self.first.get()?, self.stride.get()?, size?);
        Some(Facts {
            inputs: input.as_ref().and_then(Argument::counts).or(whole(self.in_count)),
            outputs: whole(self.out_count),
            dtypes: stated.map_or_else(|| input.iter().flat_map(Argument::dtypes).copied().collect(), |it| vec![it]),
            rows: numbers(self.in_splits).zip(numbers(self.out_splits)).map(Into::into),
            position: self.position.get(),
            group: Hint {
                name: text(self.group),
                description: text(self.description),
                members: numbers(self.ranks).and_then(|ranks| Members::of(&ranks)).or_else(spaced),
                size,
                ..Hint::default()
            },
            ..facts
        })
    }
}

fn count(shape: &Value) -> Option<u64> {
    shape.as_array()?.iter().map(Value::as_u64).collect::<Option<Vec<_>>>().map(elements)
}

/// A list, or its text. One that torch has shortened with `...` gives none.
fn numbers<T: serde::de::DeserializeOwned>(list: Raw<'_>) -> Option<Vec<T>> {
    let list: Value = list.parse()?;
    list.as_str().map_or_else(|| Vec::deserialize(&list), serde_json::from_str).ok()
}

fn text(value: Raw<'_>) -> Option<String> {
    let value: Value = value.parse()?;
    value.as_str().map(str::to_owned).or_else(|| value.as_u64().map(|it| it.to_string())).filter(|it| !it.is_empty())
}
