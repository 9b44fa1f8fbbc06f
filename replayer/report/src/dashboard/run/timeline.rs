//! A window of the timeline as rows of numbers. What many bars share is written once, as a form.

use std::collections::BTreeSet;
use std::hash::Hash;

use commtrace_analysis::time::timeline::{Arrival, Bar, Timeline, Track, What};
use commtrace_model::{History, Job};
use commtrace_schemas::{Frame, OpKind, PgId, Rank};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use serde::Serialize;
use serde_json::value::RawValue;

use super::window::{Excerpt, Window};
use crate::ranks;

/// Further bars that overlap on one track share its last row.
const MAX_ROWS: u32 = 4;
const MAX_FRAMES: usize = 8;

/// Values, each with the place at which it first came.
struct Table<T>(FxHashMap<T, usize>);

impl<T: Eq + Hash> Table<T> {
    fn place(&mut self, value: T) -> usize {
        let next = self.0.len();
        *self.0.entry(value).or_insert(next)
    }

    fn list(self) -> Vec<T> {
        let mut values = Vec::from_iter(self.0);
        values.sort_unstable_by_key(|&(_, place)| place);
        values.into_iter().map(|(value, _)| value).collect()
    }
}

/// Its texts are places in the table of texts.
#[derive(PartialEq, Eq, Hash, Serialize)]
struct Form {
    /// What gives it its colour.
    class: &'static str,
    name: usize,
    key: Option<(bool, PgId)>,
    bytes: Option<u64>,
    dtype: Option<usize>,
    site: Option<usize>,
    stack: Option<usize>,
    wait_site: Option<usize>,
    partners: Option<usize>,
    /// Whether it is an op that the job waited for with a call of its own.
    has_wait: bool,
    is_open: bool,
}

#[derive(Serialize)]
pub(super) struct Lanes {
    is_timed: bool,
    is_whole: bool,
    held: [u64; 2],
    view: [u64; 2],
    ranks: Vec<Lane>,
    forms: Vec<Form>,
    texts: Vec<String>,
}

#[derive(Serialize)]
struct Lane {
    rank: Rank,
    /// The name of each row that begins a track.
    rows: Vec<Option<usize>>,
    host: Option<usize>,
    is_culprit: bool,
    /// The place of the bar at which it parts from the others.
    parting: Option<usize>,
    /// A bar is its form, its row, its start after that of the bar before, and its length in ns. An op's goes on with
    /// its `seq`, its waiting, its transfer, the last rank, how long its wait held the rank up, and its matched ops.
    bars: Box<RawValue>,
}

struct Writer<'a> {
    job: &'a Job,
    timeline: &'a Timeline<'a>,
    texts: Table<String>,
    forms: Table<Form>,
    members: FxHashMap<PgId, usize>,
}

pub(super) fn of(job: &Job, timeline: &Timeline<'_>, window: &Window) -> Lanes {
    let (texts, forms) = (Table(FxHashMap::default()), Table(FxHashMap::default()));
    let mut writer = Writer { job, timeline, texts, forms, members: FxHashMap::default() };
    let places = Vec::from_iter(window.ranks.iter().map(|excerpt| writer.places(excerpt)));
    let ranks =
        window.ranks.par_iter().zip(places).map(|(it, places)| lane(job.rank(it.rank), timeline, it, places)).collect();
    let Window { is_whole, held, view, .. } = *window;
    let (forms, texts) = (writer.forms.list(), writer.texts.list());
    Lanes { is_timed: timeline.is_timed(), is_whole, held, view, ranks, forms, texts }
}

fn class(history: &History, what: What) -> &'static str {
    match what {
        What::Step(_) => "step",
        What::StartUp(_) => "start_up",
        What::Graph(_) => "graph",
        What::Held(_) | What::Stall | What::Idle => "held",
        What::End => "end",
        What::Op(call) => match history.call(call).issue().map(|issue| history.shape(issue.ops[0]).kind) {
            Some(kind @ (OpKind::AllReduce | OpKind::AllGather | OpKind::ReduceScatter | OpKind::AllToAll)) => {
                kind.name()
            }
            Some(OpKind::Send | OpKind::Recv) => "message",
            _ => "other",
        },
    }
}

/// What a rank has in the tables that all share.
struct Places {
    /// By bar.
    forms: Vec<usize>,
    rows: Vec<(Track, u32)>,
    row_names: Vec<Option<usize>>,
    host: Option<usize>,
}

fn row_of(bar: &Bar) -> (Track, u32) {
    (bar.track, bar.row.min(MAX_ROWS - 1))
}

fn lane(history: &History, timeline: &Timeline<'_>, excerpt: &Excerpt, places: Places) -> Lane {
    let (&Excerpt { rank, is_culprit, ref bars, parting }, Places { forms, rows, row_names, host }) = (excerpt, places);
    let (mut before_ns, mut arrivals) = (0, Vec::new());
    let numbers = bars.iter().zip(forms).map(|(bar, form)| {
        let row = rows.partition_point(|&row| row < row_of(bar));
        let after_ns = bar.start_ns - std::mem::replace(&mut before_ns, bar.start_ns);
        let mut numbers = Vec::with_capacity(10);
        numbers.extend([form as u64, row as u64, after_ns, bar.end_ns - bar.start_ns].map(Some));
        match bar.what {
            What::Step(number) => numbers.push(Some(number as u64)),
            what => numbers.extend(what.key(history).map(|key| Some(key.seq))),
        }
        if let What::Op(_) = bar.what {
            arrivals.splice(.., timeline.arrivals_at(rank, bar.what));
            let timing = Arrival::longest(&arrivals);
            numbers.extend([
                timing.map(|timing| timing.waiting_ns),
                timing.and_then(|timing| timing.transfer_ns),
                timing.map(|timing| timing.last_rank.0.into()),
                bar.wait.and_then(|(_, stalled_ns)| stalled_ns),
            ]);
            numbers.extend(arrivals.iter().map(|it| Some(it.matched.0.into())));
        }
        numbers
    });
    let written = serde_json::value::to_raw_value(&Vec::from_iter(numbers)).expect("numbers are JSON");
    let parting = parting.and_then(|parting| bars.iter().position(|&bar| bar == parting));
    Lane { rank, rows: row_names, host, is_culprit, parting, bars: written }
}

impl Writer<'_> {
    fn places(&mut self, Excerpt { rank, bars, .. }: &Excerpt) -> Places {
        let (history, timeline, mut known) = (self.job.rank(*rank), self.timeline, FxHashMap::default());
        let forms = Vec::from_iter(bars.iter().map(|bar| {
            let what = if let What::Step(_) = bar.what { What::Step(0) } else { bar.what };
            let wait = bar.wait.map(|(wait, _)| history.call(wait).stack());
            *known.entry((timeline.look(history, what), wait, bar.is_open)).or_insert_with(|| self.form(history, bar))
        }));
        let mut rows = BTreeSet::new();
        rows.extend(bars.iter().map(row_of));
        let row_names = rows.iter().map(|&(track, row)| (row == 0).then(|| self.texts.place(track.name()))).collect();
        let host = history.process.host.clone().map(|host| self.texts.place(host));
        Places { forms, rows: rows.into_iter().collect(), row_names, host }
    }

    fn form(&mut self, history: &History, bar: &Bar) -> usize {
        let (what, texts) = (bar.what, &mut self.texts);
        let own = Frame::outside_runtime(history.frames(what.stack(history))).take(MAX_FRAMES);
        let own = Vec::from_iter(own.map(|frame| format!("{} {}", frame.site(), frame.function)));
        let issue = what.call().filter(|_| matches!(what, What::Op(_))).and_then(|call| history.call(call).issue());
        let partners = self.timeline.peers(history.rank, what).map(|peers| texts.place(peers)).or_else(|| {
            let group = self.job.groups.get(&issue?.pg_id)?;
            Some(*self.members.entry(group.pg_id).or_insert_with(|| texts.place(ranks(&group.ranks))))
        });
        let mut site = |stack| self.job.site(history.rank, stack).map(|site| texts.place(site.to_string()));
        let (site, wait_site) =
            (site(what.stack(history)), bar.wait.and_then(|(it, _)| site(history.call(it).stack())));
        self.forms.place(Form {
            class: class(history, what),
            name: texts.place(if let What::Step(_) = what { "step".to_owned() } else { what.name(history) }),
            key: what.key(history).map(|key| (key.is_p2p, key.pg_id)),
            bytes: what.bytes(history),
            dtype: issue.map(|issue| texts.place(history.shape(issue.ops[0]).dtype.to_string())),
            site,
            stack: (own.len() > 1).then(|| texts.place(own.join("\n"))),
            wait_site,
            partners,
            has_wait: bar.wait.is_some(),
            is_open: bar.is_open,
        })
    }
}
