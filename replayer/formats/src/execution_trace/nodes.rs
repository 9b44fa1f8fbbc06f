//! The nodes that an export is made of, with their arguments and attributes as torch writes them.

use commtrace_plan::WaitCall;
use commtrace_schemas::{Group, Op, OpKey, OpKind};
use serde_json::{Value, json};

use crate::members::Members;
use crate::torch::{RECORD, names};

#[derive(Clone)]
pub struct Argument {
    value: Value,
    kind: String,
    shape: Value,
    strides: Value,
}

#[derive(Default)]
pub struct Node<'a> {
    pub name: &'a str,
    pub id: u64,
    pub parent: u64,
    pub inputs: Vec<Argument>,
    pub outputs: Vec<Argument>,
    pub attributes: Vec<(&'static str, Value)>,
    pub t_ns: Option<u64>,
    pub end_ns: Option<u64>,
}

/// What the records of ops and of waits have in common.
pub struct Record<'a> {
    pub key: OpKey,
    pub group: Option<&'a Group>,
    /// That of the root or the peer, or else of the rank itself.
    pub position: Option<usize>,
}

impl<'a> Node<'a> {
    pub fn new(name: &'a str, id: u64, parent: u64) -> Self {
        Self { name, id, parent, ..Self::default() }
    }

    pub fn json(&self) -> Value {
        let side = |arguments: &[Argument]| {
            let all = |part: fn(&Argument) -> Value| Value::from_iter(arguments.iter().map(part));
            let (values, types) = (all(|it| it.value.clone()), all(|it| it.kind.clone().into()));
            json!({"values": values, "shapes": all(|it| it.shape.clone()), "types": types, "strides": all(|it| it.strides.clone())})
        };
        let usual =
            json!({"rf_id": self.id, "fw_parent": 0, "seq_id": -1, "scope": 0, "tid": 1, "fw_tid": 0, "op_schema": ""});
        let usual = usual.as_object().into_iter().flatten().map(|(name, value)| (name.as_str(), value));
        let attribute = |(name, value): (&str, &Value)| {
            let kind = match value {
                Value::String(_) => "string",
                Value::Bool(_) => "bool",
                number if number.is_u64() => "uint64",
                _ => "int64",
            };
            json!({"name": name, "type": kind, "value": value})
        };
        let attributes =
            Value::from_iter(usual.chain(self.attributes.iter().map(|(name, value)| (*name, value))).map(attribute));
        let (inputs, outputs) = (side(&self.inputs), side(&self.outputs));
        let mut node = json!({"id": self.id, "name": self.name, "ctrl_deps": self.parent, "inputs": inputs, "outputs": outputs, "attrs": attributes});
        // Chakra's names for the times that it adds from a profile, in µs.
        if let Some(start) = self.t_ns {
            node["ts"] = (start as f64 / 1e3).into();
            node["inclusive_dur"] = (self.end_ns.unwrap_or(start).saturating_sub(start) as f64 / 1e3).into();
        }
        node
    }
}

impl Record<'_> {
    pub fn op(&self, op: &Op, device: String, id: u64, parent: u64) -> Node<'static> {
        use OpKind::*;
        let [dtype, element] = names::of_dtype(op.dtype);
        let tensor = |count: Option<u64>| Argument {
            value: json!([id, id, 0, count, op.dtype.size(), device]),
            kind: format!("Tensor({element})"),
            shape: json!([count]),
            strides: json!([1]),
        };
        let one = |count| list(vec![tensor(count)]);
        let each = |shares: &[u64]| list(shares.iter().map(|&share| tensor(Some(share))).collect());
        let (ours, theirs, either) = (op.in_count, op.out_count, op.in_count.max(op.out_count));
        let for_all = |share: Option<u64>, total: Option<u64>| {
            let count = self.group.filter(|_| total > Some(0)).map_or(0, |group| group.ranks.len());
            list(vec![tensor(share); count])
        };
        let (name, buffers) = match op.kind {
            AllGather if op.out_splits.is_empty() => ("_allgather_base", Some([tensor(ours), tensor(theirs)])),
            AllGather => ("all_gather", Some([one(ours), each(&op.out_splits)])),
            ReduceScatter if op.in_splits.is_empty() => ("_reduce_scatter_base", Some([tensor(ours), tensor(theirs)])),
            ReduceScatter => ("reduce_scatter", Some([each(&op.in_splits), one(theirs)])),
            AllToAll => ("all_to_allv", Some([tensor(ours), tensor(theirs)])),
            Gather => ("gather", Some([one(ours), for_all(ours, theirs)])),
            Scatter => ("scatter", Some([for_all(theirs, ours), one(theirs)])),
            Barrier => ("barrier", None),
            AllReduce => ("allreduce", Some([one(either), one(either)])),
            kind => (kind.name(), Some([one(either), one(either)])),
        };
        // torch gives a rooted op the same two counts on all its ranks.
        let whole =
            |share: Option<u64>| share.zip(self.group).map(|(share, it)| share.saturating_mul(it.ranks.len() as u64));
        let counts = match op.kind {
            Gather => [ours, whole(ours)],
            Scatter => [whole(theirs), theirs],
            Send | Recv => [either, either],
            _ => [ours, theirs],
        };
        let splits = if op.kind == AllToAll { [&op.in_splits[..], &op.out_splits] } else { [&[][..], &[]] };
        let mut node = self.node(name, dtype, counts, splits, Node::new(RECORD, id, parent));
        if let Some([input, output]) = buffers {
            node.inputs.insert(0, input);
            node.outputs.push(output);
        }
        node.attributes.push(("is_async", op.is_async.into()));
        node.attributes.extend(op.reduction().map(|it| ("reduce_op", it.name().into())));
        node.attributes.extend(op.member.map(|member| ("member", member.into())));
        node.attributes.extend((op.tag != 0).then(|| ("tag", op.tag.into())));
        node
    }

    pub fn wait(&self, wait: &WaitCall, id: u64, parent: u64) -> Node<'static> {
        let mut node = self.node("wait", "Byte", [None, None], [&[], &[]], Node::new(RECORD, id, parent));
        node.attributes.extend(wait.member.map(|member| ("member", member.into())));
        node.attributes.extend(wait.blocks.then(|| ("blocks", true.into())));
        node
    }

    fn node(
        &self,
        name: &str,
        dtype: &str,
        counts: [Option<u64>; 2],
        splits: [&[u64]; 2],
        node: Node<'static>,
    ) -> Node<'static> {
        let (group, description) = self.group.map_or((String::new(), ""), |it| (it.pg_id.to_string(), description(it)));
        let ranks = Vec::from_iter(self.group.iter().flat_map(|group| &group.ranks).map(|rank| rank.0));
        let (first, stride) = match Members::of(&ranks) {
            Some(Members::Spaced { first, stride, .. }) => (first.into(), stride.into()),
            _ => (-1, -1),
        };
        let numbers = |numbers: &[u64]| list(numbers.iter().map(|&number| plain(number, "Int")).collect());
        let inputs = vec![
            sequence("Tuple", vec![plain(self.key.seq, "Int"), plain(self.key.is_p2p, "Bool")]),
            sequence("Tuple", vec![text(&group), text(description)]),
            plain(self.position.map_or(-1, |position| position as i64), "Int"),
            text(name),
            numbers(splits[0]),
            numbers(splits[1]),
            plain::<i64>(first, "Int"),
            plain::<i64>(stride, "Int"),
            plain(ranks.len(), "Int"),
        ];
        let attributes = vec![
            ("collective_name", name.into()),
            ("dtype", dtype.into()),
            ("in_msg_nelems", counts[0].unwrap_or(0).into()),
            ("out_msg_nelems", counts[1].unwrap_or(0).into()),
            ("in_split_size", format!("{:?}", splits[0]).into()),
            ("out_split_size", format!("{:?}", splits[1]).into()),
            ("global_rank_start", first.into()),
            ("global_rank_stride", stride.into()),
            ("pg_name", group.into()),
            ("pg_desc", description.into()),
            ("pg_size", ranks.len().into()),
        ];
        Node { inputs, attributes, ..node }
    }
}

pub fn description(group: &Group) -> &str {
    group.description.as_deref().unwrap_or("undefined")
}

/// The arguments of a library's own node for an op: the first tensor of the op's input, if it has any.
pub fn first_tensor(record: &Node<'_>) -> Vec<Argument> {
    let input = record.inputs[0].clone();
    match input.kind.strip_prefix("GenericList[").and_then(|kinds| kinds.split([',', ']']).next()) {
        Some(kind) if kind.starts_with("Tensor") => {
            let [value, shape, strides] = [&input.value, &input.shape, &input.strides].map(|list| list[0].clone());
            vec![Argument { value, kind: kind.to_owned(), shape, strides }]
        }
        _ => Vec::from_iter(input.kind.starts_with("Tensor").then_some(input)),
    }
}

pub fn text(text: &str) -> Argument {
    plain(text, "String")
}

fn plain<T: Into<Value>>(value: T, kind: &str) -> Argument {
    Argument { value: value.into(), kind: kind.to_owned(), shape: json!([]), strides: json!([]) }
}

fn list(items: Vec<Argument>) -> Argument {
    sequence("GenericList", items)
}

fn sequence(kind: &str, items: Vec<Argument>) -> Argument {
    let all = |part: fn(&Argument) -> &Value| Value::from_iter(items.iter().map(part).cloned());
    let kind = format!("{kind}[{}]", Vec::from_iter(items.iter().map(|item| item.kind.as_str())).join(","));
    Argument { value: all(|it| &it.value), kind, shape: all(|it| &it.shape), strides: all(|it| &it.strides) }
}
