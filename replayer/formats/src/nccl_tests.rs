//! The output of nccl-tests, with whatever a launcher puts before its lines. One text may hold many runs.
//!
//! Only newer releases print which test they are. For the others, the file's name says, or else the ratio of busbw to
//! algbw and the reduce op.

use std::collections::BTreeMap;
use std::io::{BufRead, Read};
use std::path::{Path, PathBuf};

use commtrace_model::network::{Network, OpShape, bus_factor};
use commtrace_schemas::OpKind;

use crate::sources::{self, Label, Syntax};

/// A log of every kind on a thousand ranks, with `NCCL_DEBUG=INFO`, has less.
const MAX_BYTES: u64 = 256 << 20;

/// By the programs' names without underscores. An earlier one holds a later one's name.
const KINDS: [(&str, OpKind); 9] = [
    ("allreduce", OpKind::AllReduce),
    ("allgather", OpKind::AllGather),
    ("reducescatter", OpKind::ReduceScatter),
    ("alltoall", OpKind::AllToAll),
    ("sendrecv", OpKind::Send),
    ("broadcast", OpKind::Broadcast),
    ("scatter", OpKind::Scatter),
    ("gather", OpKind::Gather),
    ("reduce", OpKind::Reduce),
];

#[derive(Default)]
struct Run<'a> {
    kind: Option<OpKind>,
    /// By rank, for the first communicator.
    hosts: BTreeMap<u32, &'a str>,
    has_root_column: bool,
    rows: Vec<Row>,
}

struct Row {
    bytes: u64,
    us: f64,
    algbw: f64,
    busbw: f64,
    reduces: bool,
    has_root: bool,
    /// Whether it was checked out of place, and not in place, as an all-to-all and a sendrecv are.
    lacks_in_place: bool,
}

/// What a file or a folder held.
#[derive(Default)]
pub struct Found {
    pub runs: usize,
    /// The files that hold no run.
    pub others: Vec<PathBuf>,
}

/// Adds the runs in a file, or in the files under a folder, to a network.
pub fn read(path: &Path, network: &mut Network) -> Result<Found, String> {
    let mut found = Found::default();
    for file in sources::files(path) {
        let file = file.map_err(|(path, error)| format!("cannot read {}: {error}", path.display()))?;
        let mut runs = Ok(0);
        let mut visit = |label: &Label, syntax, bytes: &mut dyn BufRead| {
            if let (&Ok(before), Syntax::Unknown) = (&runs, syntax) {
                let name =
                    label.name.strip_prefix(&*path.parent().unwrap_or(path).to_string_lossy()).unwrap_or(&label.name);
                runs =
                    add(network, name, bytes).map(|more| before + more).map_err(|why| format!("{}: {why}", label.name));
            }
        };
        sources::unpack(&file, &mut visit).map_err(|error| format!("cannot read {}: {error}", file.display()))?;
        match runs? {
            0 => found.others.push(file),
            runs => found.runs += runs,
        }
    }
    Ok(found)
}

/// Says how many runs the file has.
fn add(network: &mut Network, name: &str, file: impl Read) -> Result<usize, String> {
    let mut bytes = Vec::new();
    file.take(MAX_BYTES + 1).read_to_end(&mut bytes).map_err(|error| error.to_string())?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err("it has over 256 MiB, which is more than a log of nccl-tests may".to_owned());
    }
    let text = String::from_utf8_lossy(&bytes);
    let mut runs = vec![Run::default()];
    for line in text.split(['\n', '\r']) {
        let words = Vec::from_iter(line.split(|it: char| it.is_whitespace() || it == '#').filter(|it| !it.is_empty()));
        let after = |word: &str| words.iter().position(|it| *it == word).and_then(|at| words.get(at + 1).copied());
        let (named, rank) =
            (after("starting:"), after("Rank").and_then(|it| it.parse().ok()).zip(after("Pid").and(after("on"))));
        if (named.is_some() || rank.is_some()) && runs.last().is_some_and(|run| !run.rows.is_empty()) {
            runs.push(Run::default());
        }
        let last = runs.len() - 1;
        let run = &mut runs[last];
        run.kind = named.and_then(kind_in).or(run.kind);
        run.hosts.extend(rank.filter(|_| after("Group").is_none_or(|group| group == "0")));
        if words.contains(&"algbw") {
            run.has_root_column = words.contains(&"root");
        }
        run.rows.extend(row(&words, run.has_root_column));
    }
    runs.retain(|run| !run.rows.is_empty());
    runs.iter().try_for_each(|run| run.add_to(network, name))?;
    Ok(runs.len())
}

fn kind_in(name: &str) -> Option<OpKind> {
    let name = name.to_lowercase().replace(['_', '-', ' '], "");
    KINDS.iter().find(|(word, _)| name.contains(word)).map(|&(_, kind)| kind)
}

/// Size, count, type, the reduce op and the root if it has those, and then time, algbw, busbw and errors twice.
fn row(words: &[&str], has_root_column: bool) -> Option<Row> {
    let is_type = |word: &&str| {
        ["float", "half", "double", "int", "uint", "bfloat", "f8", "fp8"].iter().any(|it| word.starts_with(it))
    };
    let at = words.iter().position(is_type)?;
    let [bytes, count] = [2, 1].map(|back| words[at.checked_sub(back)?].rsplit(':').next()?.parse::<u64>().ok());
    let mut rest = words[at + 1..].iter().copied().peekable();
    let reduce_op = rest.next_if(|word| word.starts_with(char::is_alphabetic));
    let root = rest.next_if(|word| has_root_column || *word == "-1");
    let rest = Vec::from_iter(rest);
    let number = |at: usize| rest.get(at)?.parse::<f64>().ok().filter(|it| it.is_finite() && *it >= 0.0);
    Some(Row {
        bytes: bytes.filter(|_| count.is_some())?,
        us: number(0).filter(|&us| us > 0.0)?,
        algbw: number(1)?,
        // A row that is cut off may end within a number.
        busbw: number(2).filter(|_| rest.len() > 3)?,
        reduces: reduce_op.is_some_and(|op| op != "none"),
        has_root: root.is_some_and(|root| root != "-1"),
        lacks_in_place: rest[3] != "N/A" && rest.get(7) == Some(&"N/A"),
    })
}

impl Run<'_> {
    fn add_to(&self, network: &mut Network, name: &str) -> Result<(), String> {
        let mut per_host = BTreeMap::<_, usize>::new();
        self.hosts.values().for_each(|host| *per_host.entry(host).or_default() += 1);
        let (ranks, nodes) = (self.hosts.len(), per_host.len());
        if ranks == 0 {
            return Err(
                "it lacks the lines under `Using devices`, which say how many ranks and hosts the test had".to_owned()
            );
        }
        if ranks == 1 {
            return Ok(());
        }
        let kind = self.kind.map_or_else(|| self.guess_kind(name), Ok)?;
        // In a sendrecv each rank sends to the next, so one message leaves each node.
        let shape = if kind == OpKind::Send {
            OpShape { kind, ranks: 2, nodes: nodes.min(2) }
        } else {
            OpShape { kind, ranks, nodes }
        };
        self.rows.iter().for_each(|row| network.add(shape, row.bytes, row.us * 1e3));
        network.ranks_per_node = per_host.into_values().fold(network.ranks_per_node, usize::max);
        Ok(())
    }

    fn guess_kind(&self, name: &str) -> Result<OpKind, String> {
        let row = self.rows.iter().max_by(|a, b| a.algbw.total_cmp(&b.algbw)).expect("a run has rows");
        // Both rates are printed to two decimals.
        let fits_rates = |kind: &OpKind| {
            (row.algbw * bus_factor(*kind, self.hosts.len()) - row.busbw).abs() < 0.02 + row.busbw / 1e3
        };
        let fitting = Vec::from_iter(KINDS.iter().map(|&(_, kind)| kind).filter(fits_rates));
        let fits_columns = |kind: &OpKind| match kind {
            OpKind::Send | OpKind::AllToAll => {
                !row.has_root && (row.lacks_in_place || (*kind == OpKind::AllToAll && !row.reduces))
            }
            _ => kind.reduces() == row.reduces && kind.has_root() == row.has_root && !row.lacks_in_place,
        };
        match (
            kind_in(name).filter(|kind| fitting.contains(kind)),
            &Vec::from_iter(fitting.iter().copied().filter(fits_columns))[..],
        ) {
            (Some(kind), _) | (None, &[kind]) => Ok(kind),
            _ if fitting.is_empty() => Err(format!(
                "its busbw fits no test on the {} ranks that it lists; is part of that list missing?",
                self.hosts.len()
            )),
            _ => Err("it does not say which test it is from; put that in the file's name, as in all_gather_16.log"
                .to_owned()),
        }
    }
}
