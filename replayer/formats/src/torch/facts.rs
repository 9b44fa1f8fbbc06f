//! What one event says of an op, and the ops that follow from that.

use commtrace_schemas::{Dtype, OpKind, ReduceOp};

use super::names::{self, Role};
use crate::capture::{Form, Hint};

/// An argument of a call.
#[derive(Clone)]
pub enum Argument {
    /// A tensor, or all those of a list. `None` if the file gives no sizes.
    Tensors(Option<Vec<u64>>, Vec<Dtype>),
    Int(i64),
    Flag(bool),
    Ints(Vec<u64>),
    Text(String),
    Other,
}

/// From the outermost to the innermost.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Layer {
    /// A functional collective, which names its group.
    Functional,
    /// A `c10d::` op.
    Dispatch,
    /// `record_param_comms`.
    Record,
    /// The library's own name for the op, such as `nccl:all_reduce`.
    #[default]
    Annotation,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Facts {
    pub layer: Layer,
    pub role: Role,
    pub is_coalesced: bool,
    /// The elements of each tensor.
    pub inputs: Option<Vec<u64>>,
    pub outputs: Option<Vec<u64>>,
    pub dtypes: Vec<Dtype>,
    /// An all-to-all's splits of its input and of its output, in rows.
    pub rows: Option<[Vec<u64>; 2]>,
    /// The root or the peer, or for other ops in a record the rank itself, by its position in the group.
    pub position: Option<u32>,
    pub tag: i64,
    pub is_async: Option<bool>,
    /// Which of the group's two counters its number is from.
    pub is_p2p: Option<bool>,
    pub group: Hint,
    /// These three are only in files that commtrace wrote.
    pub reduce_op: ReduceOp,
    pub member: Option<u32>,
    pub blocks: bool,
}

impl Argument {
    pub fn counts(&self) -> Option<Vec<u64>> {
        match self {
            Self::Tensors(counts, _) => counts.clone(),
            // An empty list has no type.
            Self::Ints(none) if none.is_empty() => Some(Vec::new()),
            _ => None,
        }
    }

    pub fn dtypes(&self) -> &[Dtype] {
        if let Self::Tensors(_, dtypes) = self { dtypes } else { &[] }
    }

    pub fn int<T: TryFrom<i64>>(&self) -> Option<T> {
        if let Self::Int(number) = *self { number.try_into().ok() } else { None }
    }

    pub fn ints(&self) -> Option<Vec<u64>> {
        if let Self::Ints(numbers) = self { Some(numbers.clone()) } else { None }
    }

    pub fn flag(&self) -> Option<bool> {
        if let Self::Flag(flag) = *self { Some(flag) } else { None }
    }
}

impl Facts {
    pub fn named(layer: Layer, name: &str) -> Self {
        Self { layer, role: names::role(name), is_coalesced: name.contains("coalesced"), ..Self::default() }
    }

    /// For any event but a record that has to do with communication. `arguments` is called only for those.
    pub fn of_event(name: &str, arguments: impl FnOnce() -> Vec<Argument>) -> Option<Self> {
        let facts = if let Some(op) = name.strip_prefix("c10d::") {
            Self::named(Layer::Dispatch, op).with_arguments(op, &arguments())
        } else if let Some(op) = name.strip_prefix("_c10d_functional::") {
            let text = |argument| if let Argument::Text(text) = argument { Some(text) } else { None };
            let group = Hint { name: Some(arguments().into_iter().rev().find_map(text)?), ..Hint::default() };
            Self { group, ..Self::named(Layer::Functional, op) }
        } else {
            let (library, op) = names::annotation(name)?;
            let ((op, _, position), arguments) = (names::with_ends(op), arguments());
            let counts: Option<Vec<_>> = arguments.iter().map(Argument::counts).collect();
            Self {
                inputs: counts.map(|counts| counts.concat()).filter(|counts| !counts.is_empty()),
                dtypes: arguments.iter().flat_map(Argument::dtypes).copied().collect(),
                position,
                group: Hint { backend: Some(names::backend(library)), ..Hint::default() },
                ..Self::named(Layer::Annotation, op)
            }
        };
        (facts.role != Role::Other).then_some(facts)
    }

    /// Arguments have come and gone over torch's releases, but those of each type have kept their order.
    fn with_arguments(mut self, op: &str, arguments: &[Argument]) -> Self {
        use OpKind::*;
        let Role::Op(kind) = self.role else { return self };
        let (input, output) = match kind {
            AllGather | ReduceScatter | AllToAll | Gather | Scatter => (arguments.get(1), arguments.first()),
            _ => (arguments.first(), arguments.first()),
        };
        (self.inputs, self.outputs) = (input.and_then(Argument::counts), output.and_then(Argument::counts));
        self.dtypes = input.into_iter().chain(output).flat_map(Argument::dtypes).copied().collect();
        let mut numbers = arguments.iter().filter_map(Argument::int::<i64>);
        if kind.has_root() || (kind.is_p2p() && !op.contains("any_source")) {
            self.position = numbers.next().and_then(|position| position.try_into().ok());
        }
        self.tag = numbers.next().filter(|_| kind.is_p2p()).unwrap_or(0);
        self.is_async =
            if op.starts_with("monitored") { Some(false) } else { arguments.iter().find_map(Argument::flag) };
        if let (AllToAll, [_, _, _, Argument::Ints(output), Argument::Ints(input), ..]) = (kind, arguments) {
            self.rows = Some([input.clone(), output.clone()]);
        }
        self
    }

    /// Takes from an inner layer what this one lacks.
    pub fn or(self, inner: &Self) -> Self {
        let (own, other) = (self.group, inner.group.clone());
        Self {
            role: if self.role == Role::Unnamed { inner.role } else { self.role },
            is_coalesced: self.is_coalesced || inner.is_coalesced,
            inputs: self.inputs.or_else(|| inner.inputs.clone()),
            outputs: self.outputs.or_else(|| inner.outputs.clone()),
            dtypes: if self.dtypes.is_empty() { inner.dtypes.clone() } else { self.dtypes },
            rows: self.rows.or_else(|| inner.rows.clone()),
            position: self.position.or(inner.position),
            is_async: self.is_async.or(inner.is_async),
            is_p2p: self.is_p2p.or(inner.is_p2p),
            reduce_op: self.reduce_op.max(inner.reduce_op),
            group: Hint {
                name: own.name.or(other.name),
                description: own.description.or(other.description),
                handle: own.handle.or(other.handle),
                members: own.members.or(other.members),
                size: own.size.or(other.size),
                backend: own.backend.or(other.backend),
            },
            ..self
        }
    }

    /// One op, or one for each tensor of a coalesced call.
    pub fn forms(&self) -> Vec<Form> {
        use OpKind::*;
        let kind = if let Role::Op(kind) | Role::Share(kind) = self.role { kind } else { Unknown };
        let (inputs, outputs) = (self.inputs.as_deref().unwrap_or(&[]), self.outputs.as_deref().unwrap_or(&[]));
        let form = |index: usize, in_count, out_count| Form {
            kind,
            dtype: self.dtypes.get(index).or(self.dtypes.first()).copied().unwrap_or_default(),
            in_count,
            out_count,
            other: self.position.filter(|_| kind.has_root() || kind.is_p2p()),
            tag: self.tag,
            reduce_op: self.reduce_op,
            ..Form::default()
        };
        let (sent, received) = (total(inputs), total(outputs));
        let in_pairs = |ops: usize| {
            let side = |counts: &[u64], at: usize| counts.get(at).copied().filter(|_| counts.len() == ops);
            (0..ops).map(|at| form(at, side(inputs, at), side(outputs, at))).collect()
        };
        let with_splits = |splits| vec![Form { splits, ..form(0, sent, received) }];
        match kind {
            Barrier => vec![Form { dtype: Dtype::Unknown, ..form(0, Some(0), Some(0)) }],
            AllGather if inputs.len() > 1 => in_pairs(inputs.len()),
            ReduceScatter if outputs.len() > 1 => in_pairs(outputs.len()),
            ReduceScatter if self.is_coalesced && inputs.len() > 1 => in_pairs(inputs.len()),
            AllGather => with_splits(uneven(outputs).map(|shares| Box::new([Vec::new(), shares]))),
            ReduceScatter => with_splits(uneven(inputs).map(|shares| Box::new([shares, Vec::new()]))),
            AllToAll if inputs.len() > 1 && outputs.len() > 1 => {
                with_splits(Some(Box::new([inputs, outputs].map(Vec::from))))
            }
            AllToAll => {
                with_splits(self.rows.as_ref().zip(sent.zip(received)).map(|([ins, outs], (sent, received))| {
                    Box::new([in_elements(ins, sent), in_elements(outs, received)])
                }))
            }
            // Some releases record a scatter's two sides the wrong way round, and gloo a root's buffers as one.
            Gather | Scatter => {
                let share =
                    inputs.iter().chain(outputs).copied().filter(|&count| count > 0).min().or(sent.max(received));
                vec![Form { seems_root: sent.max(received) > share, ..form(0, share, share) }]
            }
            _ => {
                let tensors = if inputs.is_empty() { outputs } else { inputs };
                let sides =
                    |count| (if kind == Recv { Some(0) } else { count }, if kind == Send { Some(0) } else { count });
                let counts = (0..tensors.len().max(1)).map(|at| (at, sides(tensors.get(at).copied())));
                counts.map(|(at, (in_count, out_count))| form(at, in_count, out_count)).collect()
            }
        }
    }
}

fn total(counts: &[u64]) -> Option<u64> {
    counts.iter().copied().reduce(u64::saturating_add)
}

fn uneven(shares: &[u64]) -> Option<Vec<u64>> {
    shares.iter().any(|&share| share != shares[0]).then(|| shares.to_vec())
}

fn in_elements(rows: &[u64], count: u64) -> Vec<u64> {
    let row = count.checked_div(total(rows).unwrap_or(0)).unwrap_or(0);
    rows.iter().map(|rows| rows * row).collect()
}

/// The elements of a tensor of this shape.
pub fn elements(shape: impl IntoIterator<Item = u64>) -> u64 {
    shape.into_iter().fold(1, u64::saturating_mul)
}
