//! The JSON of an export's nodes, with their arguments and attributes as torch writes them.
//!
//! A node is rendered once for all that differ only in their numbers, with a control character in the place of each.
//! JSON has those nowhere else, since its strings escape them.

use std::fmt::{Display, Write};

use commtrace_schemas::text::harmless;
use commtrace_schemas::{Group, Op, OpKind};
use serde_json::Value;

use crate::members::Members;
use crate::torch::{RECORD, names};

const ID: char = '\0';
/// That of the library's own node within an op's.
const INNER_ID: char = '\x01';
const PARENT: char = '\x02';
const SEQ: char = '\x03';

/// What fills a template's holes.
#[derive(Clone, Copy)]
pub struct Numbers {
    pub id: u64,
    pub parent: u64,
    pub seq: u64,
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
        let holes = text.bytes().enumerate().filter(|&(_, byte)| byte <= SEQ as u8).map(|(at, _)| at).collect();
        Self { text, holes }
    }

    pub fn fill(&self, Numbers { id, parent, seq }: Numbers, out: &mut Vec<u8>) {
        let (text, mut done) = (self.text.as_bytes(), 0);
        let [a, b, c, d] = &mut [itoa::Buffer::new(); 4];
        let numbers = [a.format(id), b.format(id + 1), c.format(parent), d.format(seq)];
        for &hole in &self.holes {
            out.extend_from_slice(&text[done..hole]);
            out.extend_from_slice(numbers[usize::from(text[hole])].as_bytes());
            done = hole + 1;
        }
        out.extend_from_slice(&text[done..]);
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
    pub fn op(&self, op: &Op, backend: &str, device: &str) -> Template {
        use OpKind::*;
        let ([dtype, element], ranks) = (names::of_dtype(op.dtype), self.group.size);
        let or_null = |number: Option<u64>| number.map_or("null".to_owned(), |number| number.to_string());
        let (kind, bytes) = (format!("Tensor({element})"), or_null(op.dtype.size()));
        let tensor = |count: Option<u64>| {
            let count = or_null(count);
            let value = format!(r#"[{ID},{ID},0,{count},{bytes},"{device}"]"#);
            Argument { value, kind: kind.clone(), shape: format!("[{count}]"), strides: "[1]".to_owned() }
        };
        let (ours, theirs, either) = (op.in_count, op.out_count, op.in_count.max(op.out_count));
        let each = |shares: &[u64]| Vec::from_iter(shares.iter().copied().map(Some));
        let for_all = |share, total: Option<u64>| vec![share; if total > Some(0) { ranks } else { 0 }];
        // The counts of the input's tensors and of the output's, and whether those are lists.
        let (name, sides, are_lists) = match op.kind {
            AllGather if op.out_splits.is_empty() => ("_allgather_base", [vec![ours], vec![theirs]], false),
            AllGather => ("all_gather", [vec![ours], each(&op.out_splits)], true),
            ReduceScatter if op.in_splits.is_empty() => ("_reduce_scatter_base", [vec![ours], vec![theirs]], false),
            ReduceScatter => ("reduce_scatter", [each(&op.in_splits), vec![theirs]], true),
            AllToAll => ("all_to_allv", [vec![ours], vec![theirs]], false),
            Gather => ("gather", [vec![ours], for_all(ours, theirs)], true),
            Scatter => ("scatter", [for_all(theirs, ours), vec![theirs]], true),
            Barrier => ("barrier", [vec![], vec![]], false),
            AllReduce => ("allreduce", [vec![either], vec![either]], true),
            kind => (kind.name(), [vec![either], vec![either]], true),
        };
        let inner = Node { inputs: Vec::from_iter(sides[0].first().copied().map(tensor)), ..Node::default() };
        let [input, output] = sides.map(|counts| {
            let mut tensors = counts.into_iter().map(tensor);
            if are_lists { Some(sequence("GenericList", &Vec::from_iter(tensors))) } else { tensors.next() }
        });
        // torch gives a rooted op the same two counts on all its ranks.
        let whole = |share: Option<u64>| share.map(|share| share.saturating_mul(ranks as u64));
        let counts = match op.kind {
            Gather => [ours, whole(ours)],
            Scatter => [whole(theirs), theirs],
            Send | Recv => [either, either],
            _ => [ours, theirs],
        };
        let splits = if op.kind == AllToAll { [&op.in_splits[..], &op.out_splits] } else { [&[][..], &[]] };
        let mut node = self.node(name, dtype, counts, splits);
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
        let mut node = self.node("wait", "Byte", [None, None], [&[], &[]]);
        member.into_iter().for_each(|member| node.add_number("member", member.into()));
        if blocks {
            node.add("blocks", "bool", true);
        }
        Template::new(node.json(&quoted(RECORD), ID, PARENT))
    }

    fn node(&self, name: &str, dtype: &str, counts: [Option<u64>; 2], splits: [&[u64]; 2]) -> Node {
        let &GroupFields { name: ref group, ref description, size, first, stride, .. } = self.group;
        let [in_splits, out_splits] = splits.map(numbers);
        let mut node = Node::default();
        node.add("collective_name", "string", quoted(name));
        node.add("dtype", "string", quoted(dtype));
        node.add("in_msg_nelems", "uint64", counts[0].unwrap_or(0));
        node.add("out_msg_nelems", "uint64", counts[1].unwrap_or(0));
        node.add("in_split_size", "string", format_args!("\"{}\"", in_splits.value.replace(',', ", ")));
        node.add("out_split_size", "string", format_args!("\"{}\"", out_splits.value.replace(',', ", ")));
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
            in_splits,
            out_splits,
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

/// As a [`sequence`] of [`plain`] ones, which would be slow for the splits of a large group.
fn numbers(numbers: &[u64]) -> Argument {
    let each = |item: &str| format!("[{}]", item.repeat(numbers.len()).trim_end_matches(','));
    let value = serde_json::to_string(numbers).expect("numbers are JSON");
    Argument { value, kind: format!("GenericList{}", each("Int,")), shape: each("[],"), strides: each("[],") }
}

fn sequence(kind: &str, items: &[Argument]) -> Argument {
    let all = |part: fn(&Argument) -> &str| ["[", &Vec::from_iter(items.iter().map(part)).join(","), "]"].concat();
    let kind = kind.to_owned() + &all(|it| &it.kind);
    Argument { value: all(|it| &it.value), kind, shape: all(|it| &it.shape), strides: all(|it| &it.strides) }
}
