//! What each `c10d::` op means: turns the arguments of a call into `op` records.
//!
//! Arguments are found by the names in the op's schema, since their positions change between releases of torch.

use commtrace_schemas::{Dtype, Op, OpKind, Rank, ReduceOp};

use crate::data::{Held, Tensors};

/// An argument of an op. Each method gives `None` for a value of another type.
pub trait Value: Sized {
    fn tensor(&self) -> Option<Tensor>;
    /// A tensor's sizes, if it has several dimensions.
    fn dims(&self) -> Option<Vec<u64>>;
    fn location(&self) -> Option<Location>;
    fn items(&self) -> Option<impl Iterator<Item = Self>>;
    fn int(&self) -> Option<i64>;
    fn flag(&self) -> Option<bool>;
    /// A `c10d::ReduceOp`'s number.
    fn reduce_op(&self) -> Option<u8>;
    /// A tensor, for later.
    fn hold(&self) -> Option<Box<dyn Held>>;
}

#[derive(Clone, Copy)]
pub struct Tensor {
    pub dtype: Dtype,
    pub count: u64,
    /// Absent for a tensor that is empty or sparse.
    pub address: Option<u64>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Location {
    Host,
    /// NVIDIA's or AMD's, by its index.
    Cuda(u32),
    /// A device whose streams the recorder cannot see.
    Other(u32),
    /// The meta device.
    Nowhere,
}

/// How the tensors of a call divide into ops.
#[derive(Clone, Copy, PartialEq)]
enum Shape {
    /// One op, with no data.
    Empty,
    /// One op. Its input and its output are each a tensor, or a list with a tensor for each rank.
    One,
    /// Input and output are lists with an item for each op.
    Each,
    /// The same, but the output is a list for each rank of a tensor for each op.
    EachByRank,
}

/// Each known op's name, kind and shape, and the names of its input and output.
const KNOWN: &[(&str, OpKind, Shape, &str, &str)] = {
    use OpKind::*;
    use Shape::*;
    &[
        ("allreduce_", AllReduce, Each, "tensors", "tensors"),
        ("allreduce_coalesced_", AllReduce, Each, "tensors", "tensors"),
        ("broadcast_", Broadcast, Each, "tensors", "tensors"),
        ("reduce_", Reduce, Each, "tensors", "tensors"),
        ("allgather_", AllGather, Each, "input_tensors", "output_tensors"),
        ("_allgather_base_", AllGather, One, "input_tensor", "output_tensor"),
        ("allgather_coalesced_", AllGather, EachByRank, "input_list", "output_lists"),
        ("allgather_into_tensor_coalesced_", AllGather, Each, "inputs", "outputs"),
        ("reduce_scatter_", ReduceScatter, Each, "input_tensors", "output_tensors"),
        ("_reduce_scatter_base_", ReduceScatter, One, "input_tensor", "output_tensor"),
        ("reduce_scatter_tensor_coalesced_", ReduceScatter, Each, "inputs", "outputs"),
        ("alltoall_", AllToAll, One, "input_tensors", "output_tensors"),
        ("alltoall_base_", AllToAll, One, "input", "output"),
        ("gather_", Gather, Each, "input_tensors", "output_tensors"),
        ("gather_into_tensor_", Gather, One, "input_tensor", "output_tensor"),
        ("scatter_", Scatter, Each, "input_tensors", "output_tensors"),
        ("barrier", Barrier, Empty, "tensor", ""),
        ("monitored_barrier_", Barrier, Empty, "tensor", ""),
        ("send", Send, Each, "tensors", ""),
        ("recv_", Recv, Each, "", "tensors"),
        ("recv_any_source_", Recv, Each, "", "tensors"),
    ]
};

/// One op of torch's, with the position of each argument that matters.
pub struct Form {
    pub name: String,
    pub arity: usize,
    pub group: usize,
    kind: OpKind,
    shape: Shape,
    input: Option<usize>,
    output: Option<usize>,
    input_splits: Option<usize>,
    output_splits: Option<usize>,
    reduce_op: Option<usize>,
    root: Option<usize>,
    peer: Option<usize>,
    tag: Option<usize>,
    is_async: Option<usize>,
}

impl Form {
    /// `None` for an op without a group. One from a later torch is `custom`, with its first argument as its input.
    pub fn new(name: &str, arguments: &[String]) -> Option<Self> {
        let at = |wanted: &str| arguments.iter().position(|argument| argument == wanted);
        let known = KNOWN.iter().find(|known| known.0 == name);
        let known =
            known.filter(|(.., input, output)| [input, output].iter().all(|it| it.is_empty() || at(it).is_some()));
        let (kind, shape, input, output) = match known {
            Some(&(_, kind, shape, input, output)) => (kind, shape, at(input), at(output)),
            None => (OpKind::Custom, Shape::One, Some(0), None),
        };
        Some(Self {
            name: name.to_owned(),
            arity: arguments.len(),
            group: at("process_group")?,
            kind,
            shape,
            input,
            output,
            input_splits: at("input_split_sizes"),
            output_splits: at("output_split_sizes"),
            reduce_op: at("reduce_op"),
            root: at("root_rank"),
            peer: at("dst").or(at("src")),
            tag: at("tag"),
            is_async: at("async_op"),
        })
    }

    /// The number of the call's reduction, if it has one.
    #[inline]
    pub fn reduce_op(&self, arguments: &[impl Value]) -> Option<u8> {
        arguments.get(self.reduce_op?)?.reduce_op()
    }

    /// Where the call's tensors are.
    pub fn location(&self, arguments: &[impl Value]) -> Option<Location> {
        fn first(value: &impl Value) -> Option<Location> {
            value.location().or_else(|| value.items()?.find_map(|item| first(&item)))
        }
        [self.input, self.output].into_iter().find_map(|at| first(arguments.get(at?)?))
    }

    /// Appends the call's ops, with their roots and peers as ranks within the group.
    pub fn describe<V: Value>(&self, arguments: &[V], ops: &mut Vec<Op>) -> Option<()> {
        let argument = |at: Option<usize>| arguments.get(at?);
        let rank = |at| Some(Rank(argument(at)?.int()?.try_into().ok()?));
        let common = || Op {
            kind: self.kind,
            // Python leaves out trailing arguments that have their default, which for this one is true.
            is_async: self.kind.is_p2p()
                || self.is_async.is_some_and(|at| argument(Some(at)).and_then(V::flag) != Some(false)),
            reduce_op: self.reduce_op(arguments).and_then(reduction),
            root: rank(self.root),
            peer: rank(self.peer),
            tag: argument(self.tag).and_then(V::int).unwrap_or(0),
            name: (self.kind == OpKind::Custom).then(|| self.name.clone()),
            ..Op::default()
        };
        let (input, output) = (argument(self.input), argument(self.output));
        // Of the tensor whose elements must line up with the other ranks'.
        let dims = |input: Option<&V>, output: Option<&V>| match self.kind {
            OpKind::AllReduce | OpKind::Broadcast | OpKind::Reduce | OpKind::AllGather => input?.dims(),
            OpKind::ReduceScatter => output?.dims(),
            _ => None,
        };
        match self.shape {
            Shape::Empty => ops.push(Op { in_count: Some(0), out_count: Some(0), ..common() }),
            Shape::One => {
                let op = push(ops, common(), &Buffer::of(input)?, &Buffer::of(output)?);
                op.dims = dims(input, output).unwrap_or_default();
                if self.input_splits.is_some() {
                    op.in_splits = in_elements(argument(self.input_splits), op.in_count?)?;
                    op.out_splits = in_elements(argument(self.output_splits), op.out_count?)?;
                }
            }
            Shape::Each if self.input == self.output => {
                for tensor in input?.items()? {
                    let buffer = Buffer::of(Some(&tensor))?;
                    push(ops, common(), &buffer, &buffer).dims = dims(Some(&tensor), None).unwrap_or_default();
                }
            }
            Shape::Each => {
                // Off the root, gather has no outputs and scatter has no inputs.
                let mut sides = [input, output].map(|side| side.and_then(V::items).into_iter().flatten().fuse());
                while let [input, output] = sides.each_mut().map(Iterator::next)
                    && (input.is_some() || output.is_some())
                {
                    let op = push(ops, common(), &Buffer::of(input.as_ref())?, &Buffer::of(output.as_ref())?);
                    op.dims = dims(input.as_ref(), output.as_ref()).unwrap_or_default();
                }
            }
            Shape::EachByRank => {
                for (index, tensor) in input?.items()?.enumerate() {
                    let column = Buffer::list(output?.items()?.filter_map(|of_rank| of_rank.items()?.nth(index)))?;
                    push(ops, common(), &Buffer::of(Some(&tensor))?, &column);
                }
            }
        }
        Some(())
    }

    /// The input and the output of each of the ops that [`Self::describe`] gives.
    pub fn tensors<V: Value>(&self, arguments: &[V], ops: usize) -> Vec<[Tensors; 2]> {
        fn all(value: &impl Value) -> Option<Tensors> {
            value.items().map_or_else(|| Some(vec![value.hold()?]), |items| items.map(|item| item.hold()).collect())
        }
        let [input, output] = [self.input, self.output].map(|at| arguments.get(at?));
        let nth = |list: Option<&V>, index: usize| list?.items()?.nth(index);
        let sides = |index: usize| match self.shape {
            Shape::Empty => [None, None],
            Shape::One => [input, output].map(|side| all(side?)),
            Shape::Each => [input, output].map(|side| all(&nth(side, index)?)),
            Shape::EachByRank => {
                let column = || output?.items()?.map(|of_rank| nth(Some(&of_rank), index)?.hold()).collect();
                [nth(input, index).and_then(|tensor| all(&tensor)), column()]
            }
        };
        (0..ops).map(|index| sides(index).map(Option::unwrap_or_default)).collect()
    }
}

/// An op's input or output.
enum Buffer {
    Whole(Tensor),
    List(Vec<Tensor>),
}

impl Buffer {
    fn of(value: Option<&impl Value>) -> Option<Self> {
        let Some(value) = value else { return Some(Self::List(Vec::new())) };
        value.tensor().map(Self::Whole).or_else(|| Self::list(value.items()?))
    }

    fn list(items: impl Iterator<Item = impl Value>) -> Option<Self> {
        items.map(|item| item.tensor()).collect::<Option<_>>().map(Self::List)
    }

    fn tensors(&self) -> &[Tensor] {
        match self {
            Self::Whole(tensor) => std::slice::from_ref(tensor),
            Self::List(tensors) => tensors,
        }
    }

    /// The size of each rank's part, if that is worth saying: always in an all-to-all, else only if they differ.
    fn splits(&self, kind: OpKind) -> Vec<u64> {
        match self {
            Self::List(parts) if kind == OpKind::AllToAll || parts.iter().any(|part| part.count != parts[0].count) => {
                parts.iter().map(|part| part.count).collect()
            }
            _ => Vec::new(),
        }
    }
}

/// Appends `op` with these buffers. It is filled in where it lies, since moving one takes longer than that.
#[inline]
fn push<'a>(ops: &'a mut Vec<Op>, op: Op, input: &Buffer, output: &Buffer) -> &'a mut Op {
    let at = ops.len();
    ops.push(op);
    set_buffers(&mut ops[at], input, output);
    &mut ops[at]
}

fn set_buffers(op: &mut Op, input: &Buffer, output: &Buffer) {
    let (ins, outs) = (input.tensors(), output.tensors());
    let count = |tensors: &[Tensor]| Some(tensors.iter().map(|tensor| tensor.count).sum());
    let [in_addr, out_addr] = [ins, outs].map(|tensors| tensors.iter().find_map(|tensor| tensor.address));
    op.dtype = ins.first().or(outs.first()).map_or(Dtype::Unknown, |tensor| tensor.dtype);
    (op.in_count, op.out_count) = (count(ins), count(outs).filter(|_| op.kind != OpKind::Custom));
    (op.in_addr, op.out_addr) = (in_addr, out_addr.filter(|_| out_addr != in_addr));
    // Two lists are compared item by item: all pairs would cost the square of the group's size.
    op.in_place = match (ins, outs) {
        ([one], many) | (many, [one]) => many.iter().any(|other| overlap(one, other)),
        _ => ins.iter().zip(outs).any(|(one, other)| overlap(one, other)),
    };
    op.scattered = ins.len() > 1 || outs.len() > 1;
    if op.scattered || op.kind == OpKind::AllToAll {
        (op.in_splits, op.out_splits) = (input.splits(op.kind), output.splits(op.kind));
    }
}

fn overlap(one: &Tensor, other: &Tensor) -> bool {
    let bytes = |tensor: &Tensor| Some((tensor.address?, tensor.address? + tensor.count * tensor.dtype.size()?));
    bytes(one).zip(bytes(other)).is_some_and(|(one, other)| one.0 < other.1 && other.0 < one.1)
}

/// torch gives splits in rows of a tensor that has `count` elements.
fn in_elements(rows: Option<&impl Value>, count: u64) -> Option<Vec<u64>> {
    let rows: Vec<u64> = rows?.items()?.map(|rows| rows.int()?.try_into().ok()).collect::<Option<_>>()?;
    let row = count.checked_div(rows.iter().fold(0, |sum, &rows| rows.saturating_add(sum))).unwrap_or(0);
    Some(rows.into_iter().map(|rows| rows * row).collect())
}

/// The reduction that torch's number stands for, or `None` for a sum.
fn reduction(number: u8) -> Option<ReduceOp> {
    use ReduceOp::*;
    let others = [Avg, Product, Min, Max, Band, Bor, Bxor, PremulSum];
    Some(others.get(usize::from(number.checked_sub(1)?)).copied().unwrap_or(Unknown))
}
