//! The JSON of an export's nodes, with their arguments and attributes as torch writes them.
//!
//! A node is rendered once for all that differ only in their numbers, with a control character in the place of each.
//! JSON has those nowhere else, since its strings escape them.

use std::fmt::{Display, Write};
use std::hash::Hash;

use commtrace_schemas::text::harmless;
use commtrace_schemas::{Group, Op, OpKind};
use serde_json::Value;

use crate::members::Members;
use crate::torch::{RECORD, names};

const ID: char = '\x10';
/// That of the library's own node within an op's.
const INNER_ID: char = '\x11';
const PARENT: char = '\x12';
const SEQ: char = '\x13';
/// Each of these is for the input, and then for the output.
const TENSOR_COUNTS: [char; 2] = ['\x14', '\x15'];
const STATED_COUNTS: [char; 2] = ['\x16', '\x17'];
const SPLITS: [char; 2] = ['\x18', '\x19'];
const SPACED_SPLITS: [char; 2] = ['\x1a', '\x1b'];

/// What fills a template's holes.
#[derive(Clone, Copy, Default)]
pub struct Numbers<'a> {
    pub id: u64,
    pub parent: u64,
    pub seq: u64,
    pub sizes: Sizes<'a>,
}

/// Those of an op's input and of its output.
#[derive(Clone, Copy, Default)]
pub struct Sizes<'a> {
    tensors: [Option<u64>; 2],
    stated: [Option<u64>; 2],
    splits: [&'a [u64]; 2],
}

/// A node without its times and its closing brace, after any node within it.
pub struct Template {
    text: String,
    holes: Vec<usize>,
}

/// Each part is JSON, but for `kind`, which needs no escapes.
struct Argument {
    value: String,
    kind: String,
    shape: String,
    strides: String,
}

/// What nodes say of a group.
pub struct GroupFields<'a> {
    pub group: Option<&'a Group>,
    /// These two are JSON.
    name: String,
    description: String,
    size: usize,
    /// Both are -1 if its ranks are not evenly spaced.
    first: i64,
    stride: i64,
}

/// What the records of ops and of waits have in common.
pub struct Record<'a> {
    pub group: &'a GroupFields<'a>,
    pub is_p2p: bool,
    /// That of the root or the peer, or else of the rank itself.
    pub position: Option<usize>,
}

#[derive(Default)]
struct Node {
    inputs: Vec<Argument>,
    outputs: Vec<Argument>,
    /// Each with a comma before it.
    attributes: String,
}

impl Template {
    /// A node that is no op and no wait. Its argument is a text.
    pub fn named(name: &str, argument: Option<&str>) -> Self {
        let inputs = Vec::from_iter(argument.map(|text| plain(quoted(text), "String")));
        Self::new(Node { inputs, ..Node::default() }.json(&quoted(name), ID, PARENT))
    }

    /// Its `seq` is the step's number.
    pub fn step() -> Self {
        Self::new(Node::default().json(&format!("\"ProfilerStep#{SEQ}\""), ID, PARENT))
    }

    fn new(text: String) -> Self {
        let holes =
            text.bytes().enumerate().filter(|&(_, byte)| (ID..' ').contains(&byte.into())).map(|(at, _)| at).collect();
        Self { text, holes }
    }

    pub fn fill(&self, &Numbers { id, parent, seq, ref sizes }: &Numbers<'_>, out: &mut Vec<u8>) {
        let (text, mut done) = (self.text.as_bytes(), 0);
        for &at in &self.holes {
            out.extend_from_slice(&text[done..at]);
            done = at + 1;
            let side = usize::from(text[at] % 2);
            match text[at].into() {
                ID => put_number(id, out),
                INNER_ID => put_number(id + 1, out),
                PARENT => put_number(parent, out),
                SEQ => put_number(seq, out),
                hole if hole == TENSOR_COUNTS[side] => match sizes.tensors[side] {
                    Some(count) => put_number(count, out),
                    None => out.extend_from_slice(b"null"),
                },
                hole if hole == STATED_COUNTS[side] => put_number(sizes.stated[side].unwrap_or(0), out),
                hole if hole == SPLITS[side] => put_list(sizes.splits[side], b",", out),
                _ => put_list(sizes.splits[side], b", ", out),
            }
        }
        out.extend_from_slice(&text[done..]);
    }
}

impl<'a> Sizes<'a> {
    pub fn new(op: &'a Op, group: &GroupFields<'_>) -> Self {
        use OpKind::*;
        let (ours, theirs, either) = (op.in_count, op.out_count, op.in_count.max(op.out_count));
        // torch gives a rooted op the same two counts on all its ranks.
        let whole = |share: Option<u64>| share.map(|share| share.saturating_mul(group.size as u64));
        let (tensors, stated) = match op.kind {
            AllGather | ReduceScatter | AllToAll => ([ours, theirs], [ours, theirs]),
            Gather => ([ours; 2], [ours, whole(ours)]),
            Scatter => ([theirs; 2], [whole(theirs), theirs]),
            Send | Recv => ([either; 2], [either; 2]),
            _ => ([either; 2], [ours, theirs]),
        };
        Self { tensors, stated, splits: if op.kind == AllToAll { [&op.in_splits, &op.out_splits] } else { [&[]; 2] } }
    }
}

impl<'a> GroupFields<'a> {
    pub fn new(group: Option<&'a Group>) -> Self {
        let ranks = Vec::from_iter(group.iter().flat_map(|group| &group.ranks).map(|rank| rank.0));
        let (first, stride) = match Members::of(&ranks) {
            Some(Members::Spaced { first, stride, .. }) => (first.into(), stride.into()),
            _ => (-1, -1),
        };
        let (name, description) = group.map_or((String::new(), ""), |it| (it.pg_id.to_string(), description(it)));
        Self { group, name: quoted(&name), description: quoted(description), size: ranks.len(), first, stride }
    }
}

impl Record<'_> {
    /// All that [`Self::op`] reads of an op.
    pub fn repeated(op: &Op) -> impl Hash {
        let splits =
            [&op.in_splits, &op.out_splits].map(|it| if op.kind == OpKind::AllToAll { Err(it.len()) } else { Ok(it) });
        let has_elements = [op.in_count, op.out_count].map(|count| count > Some(0));
        (op.kind, op.dtype, has_elements, splits, op.is_async, op.reduce_op, op.member, op.tag)
    }

    pub fn op(&self, op: &Op, backend: &str, device: &str) -> Template {
        use OpKind::*;
        let [dtype, element] = names::of_dtype(op.dtype);
        let bytes = op.dtype.size().map_or("null".to_owned(), |size| size.to_string());
        let tensor = |count: String| Argument {
            value: format!(r#"[{ID},{ID},0,{count},{bytes},"{device}"]"#),
            kind: format!("Tensor({element})"),
            shape: format!("[{count}]"),
            strides: "[1]".to_owned(),
        };
        let [input, output] = TENSOR_COUNTS.map(|hole| vec![hole.to_string()]);
        let each = |shares: &[u64]| Vec::from_iter(shares.iter().map(u64::to_string));
        let for_all = |one: &[String], total| vec![one[0].clone(); if total > Some(0) { self.group.size } else { 0 }];
        // The counts of the input's tensors and of the output's, and whether those are lists.
        let (name, sides, are_lists) = match op.kind {
            AllGather if op.out_splits.is_empty() => ("_allgather_base", [input, output], false),
            AllGather => ("all_gather", [input, each(&op.out_splits)], true),
            ReduceScatter if op.in_splits.is_empty() => ("_reduce_scatter_base", [input, output], false),
            ReduceScatter => ("reduce_scatter", [each(&op.in_splits), output], true),
            AllToAll => ("all_to_allv", [input, output], false),
            Gather => ("gather", [input, for_all(&output, op.out_count)], true),
            Scatter => ("scatter", [for_all(&input, op.in_count), output], true),
            Barrier => ("barrier", [vec![], vec![]], false),
            AllReduce => ("allreduce", [input, output], true),
            kind => (kind.name(), [input, output], true),
        };
        let inner = Node { inputs: Vec::from_iter(sides[0].first().cloned().map(tensor)), ..Node::default() };
        let [input, output] = sides.map(|counts| {
            let mut tensors = counts.into_iter().map(tensor);
            if are_lists { Some(sequence("GenericList", &Vec::from_iter(tensors))) } else { tensors.next() }
        });
        let mut node = self.node(name, dtype, Sizes::new(op, self.group).splits.map(<[_]>::len));
        node.inputs.splice(..0, input);
        node.outputs.extend(output);
        node.add("is_async", "bool", op.is_async);
        op.reduction().into_iter().for_each(|it| node.add("reduce_op", "string", quoted(it.name())));
        op.member.into_iter().for_each(|member| node.add_number("member", member.into()));
        if op.tag != 0 {
            node.add_number("tag", op.tag);
        }
        // A node is written when it ends, and so after those within it.
        let inner = inner.json(&quoted(&format!("{backend}:{}", op.kind)), INNER_ID, ID);
        Template::new([&inner, "},\n", &node.json(&quoted(RECORD), ID, PARENT)].concat())
    }

    pub fn wait(&self, member: Option<u32>, blocks: bool) -> Template {
        let mut node = self.node("wait", "Byte", [0, 0]);
        member.into_iter().for_each(|member| node.add_number("member", member.into()));
        if blocks {
            node.add("blocks", "bool", true);
        }
        Template::new(node.json(&quoted(RECORD), ID, PARENT))
    }

    fn node(&self, name: &str, dtype: &str, splits: [usize; 2]) -> Node {
        let &GroupFields { name: ref group, ref description, size, first, stride, .. } = self.group;
        let mut node = Node::default();
        node.add("collective_name", "string", quoted(name));
        node.add("dtype", "string", quoted(dtype));
        node.add("in_msg_nelems", "uint64", STATED_COUNTS[0]);
        node.add("out_msg_nelems", "uint64", STATED_COUNTS[1]);
        node.add("in_split_size", "string", format_args!("\"{}\"", SPACED_SPLITS[0]));
        node.add("out_split_size", "string", format_args!("\"{}\"", SPACED_SPLITS[1]));
        node.add_number("global_rank_start", first);
        node.add_number("global_rank_stride", stride);
        node.add("pg_name", "string", group);
        node.add("pg_desc", "string", description);
        node.add("pg_size", "uint64", size);
        node.inputs = vec![
            sequence("Tuple", &[plain(SEQ, "Int"), plain(self.is_p2p, "Bool")]),
            sequence("Tuple", &[plain(group, "String"), plain(description, "String")]),
            plain(self.position.map_or(-1, |position| position as i64), "Int"),
            plain(quoted(name), "String"),
            numbers(SPLITS[0], splits[0]),
            numbers(SPLITS[1], splits[1]),
            plain(first, "Int"),
            plain(stride, "Int"),
            plain(size, "Int"),
        ];
        node
    }
}

impl Node {
    fn add(&mut self, name: &str, kind: &str, value: impl Display) {
        _ = write!(self.attributes, r#",{{"name":"{name}","type":"{kind}","value":{value}}}"#);
    }

    fn add_number(&mut self, name: &str, number: i64) {
        self.add(name, if number < 0 { "int64" } else { "uint64" }, number);
    }

    /// `name` is JSON.
    fn json(&self, name: &str, id: char, parent: char) -> String {
        const USUAL: &str = concat!(
            r#"{"name":"fw_parent","type":"uint64","value":0},{"name":"seq_id","type":"int64","value":-1},"#,
            r#"{"name":"scope","type":"uint64","value":0},{"name":"tid","type":"uint64","value":1},"#,
            r#"{"name":"fw_tid","type":"uint64","value":0},{"name":"op_schema","type":"string","value":""}"#,
        );
        let [inputs, outputs] = [&self.inputs, &self.outputs].map(|arguments| {
            let Argument { value, shape, strides, .. } = sequence("", arguments);
            let types = Vec::from_iter(arguments.iter().map(|it| format!("\"{}\"", it.kind))).join(",");
            format!(r#"{{"values":{value},"shapes":{shape},"types":[{types}],"strides":{strides}}}"#)
        });
        let own = &self.attributes;
        let attrs = format_args!(r#"[{{"name":"rf_id","type":"uint64","value":{id}}},{USUAL}{own}]"#);
        format!(
            r#"{{"id":{id},"name":{name},"ctrl_deps":{parent},"inputs":{inputs},"outputs":{outputs},"attrs":{attrs}"#
        )
    }
}

pub fn description(group: &Group) -> &str {
    group.description.as_deref().unwrap_or("undefined")
}

fn quoted(text: &str) -> String {
    harmless(&Value::from(text).to_string()).into_owned()
}

fn plain(value: impl Display, kind: &str) -> Argument {
    Argument { value: value.to_string(), kind: kind.to_owned(), shape: "[]".to_owned(), strides: "[]".to_owned() }
}

/// A list of so many, as a hole.
fn numbers(hole: char, count: usize) -> Argument {
    let each = |item: &str| format!("[{}]", item.repeat(count).trim_end_matches(','));
    Argument {
        value: hole.into(),
        kind: format!("GenericList{}", each("Int,")),
        shape: each("[],"),
        strides: each("[],"),
    }
}

fn sequence(kind: &str, items: &[Argument]) -> Argument {
    let all = |part: fn(&Argument) -> &str| ["[", &Vec::from_iter(items.iter().map(part)).join(","), "]"].concat();
    let kind = kind.to_owned() + &all(|it| &it.kind);
    Argument { value: all(|it| &it.value), kind, shape: all(|it| &it.shape), strides: all(|it| &it.strides) }
}

fn put_number(number: u64, out: &mut Vec<u8>) {
    out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
}

fn put_list<const N: usize>(numbers: &[u64], separator: &[u8; N], out: &mut Vec<u8>) {
    out.push(b'[');
    for &number in numbers {
        put_number(number, out);
        out.extend_from_slice(separator);
    }
    out.truncate(out.len() - if numbers.is_empty() { 0 } else { N });
    out.push(b']');
}
