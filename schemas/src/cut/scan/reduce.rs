//! Turns records into a scan's items. It counts as a [`crate::tally::Tally`] does.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{Item, Kind, Lane, Scan, Sequence};
use crate::digest::{Digest, Place};
use crate::tally::counted_tag;
use crate::{Counts, Done, Entry, GraphId, Op, OpKey, OpKind, Rank, Record, Source, StackId, StepSource, ThreadId};

#[derive(Default)]
pub(super) struct Reducer {
    entries: u64,
    lane_ids: FxHashMap<Lane, u32>,
    places: FxHashMap<StackId, u32>,
    bodies: FxHashMap<GraphId, Vec<Form>>,
    /// Ops without a peer, by key and member, each with its item's number.
    unresolved: FxHashMap<(OpKey, u32), (usize, Form)>,
    /// For such an op in a graph, the numbers of its items in the launches so far.
    launched: FxHashMap<(OpKey, u32), Vec<usize>>,
    /// The key of the last item, if that is an op.
    last_key: Option<OpKey>,
    /// The time of the last op or launch, and whether there was one before it.
    last_issue: Option<(u64, bool)>,
    begins_late: bool,
    has_issued: bool,
    has_marks: [bool; StepSource::RATINGS],
    followed: Option<Followed>,
}

/// What it takes to know which ops completed. Items go by their numbers, which count forgotten ones too.
#[derive(Default)]
struct Followed {
    by_key: FxHashMap<OpKey, usize>,
    launches: Vec<usize>,
    /// For each thread that has not returned: how many items lie up to the oldest op that its calls are about.
    inside: FxHashMap<ThreadId, usize>,
    tracks_completion: Option<bool>,
    has_completions: bool,
}

/// An op, as far as a cut cares.
#[derive(Clone, Copy)]
struct Form {
    key: OpKey,
    member: u32,
    kind: OpKind,
    peer: Option<Rank>,
    tag: i64,
    digest: Option<Digest>,
    place: u32,
}

impl Reducer {
    pub fn following_ops() -> Self {
        Self { followed: Some(Followed::default()), ..Self::default() }
    }

    pub fn awaits_source(&self) -> bool {
        !self.unresolved.is_empty()
    }

    pub fn add(&mut self, scan: &mut Scan<'_>, Entry { t_ns, record }: Entry) {
        if scan.facts.has_hole {
            return;
        }
        let (entry, next) = (self.entries, scan.origin.items + scan.items.len());
        self.entries += 1;
        if let Some(followed) = &mut self.followed {
            followed.add(scan, &record, next);
        }
        match record {
            Record::Op(ref op @ Op { graph: Some(graph), .. }) => {
                let form = self.form(scan, op);
                self.bodies.entry(graph).or_default().push(form);
            }
            Record::Op(op) => {
                let (form, member) = (self.form(scan, &op), op.member.unwrap_or(0));
                if op.kind.is_p2p() && op.peer.is_none() {
                    self.unresolved.insert((op.key, member), (next, form));
                }
                let is_joined = self.last_key.replace(op.key) == Some(op.key) || (member > 0 && next == 0);
                let kind = self.issue(scan, form);
                scan.items.push(Item { entry, kind, is_joined });
                self.time_issue(scan, t_ns);
            }
            Record::GraphLaunch(launch) => {
                scan.items.push(Item { entry, kind: Kind::Launch, is_joined: false });
                let body = self.bodies.remove(&launch.graph).unwrap_or_default();
                for &form in &body {
                    if form.kind.is_p2p() && form.peer.is_none() {
                        let number = scan.origin.items + scan.items.len();
                        self.launched.entry((form.key, form.member)).or_default().push(number);
                    }
                    let kind = self.issue(scan, form);
                    scan.items.push(Item { entry, kind, is_joined: true });
                }
                self.bodies.insert(launch.graph, body);
                self.last_key = None;
                self.time_issue(scan, t_ns);
            }
            Record::Step(step) if step.same_step != Some(true) => {
                let source = step.source.rating() as u8;
                let ends_step = std::mem::replace(&mut self.has_marks[usize::from(source)], true) || self.has_issued;
                scan.facts.step_source = Some(scan.facts.step_source.map_or(source, |best| best.min(source)));
                scan.items.push(Item { entry, kind: Kind::Mark { source, ends_step }, is_joined: false });
                self.last_key = None;
            }
            Record::Counts(counts) if next == 0 => self.begin(scan, &counts),
            Record::Source(source) => self.resolve(scan, &source),
            Record::GraphCapture(capture) => drop(self.bodies.remove(&capture.graph)),
            Record::Stack(stack) => {
                let own = stack.frames.iter().filter(|frame| !frame.internal).map(|frame| frame.site());
                self.places.insert(stack.id, FxBuildHasher.hash_one(own.collect::<Vec<_>>()) as u32);
            }
            Record::Return(_) => scan.facts.has_returns = true,
            Record::Lost(_) => scan.facts.has_hole = true,
            Record::End(end) => scan.facts.end = end,
            _ => {}
        }
    }

    pub fn finish(self, scan: &mut Scan<'_>) {
        if let Some(followed) = self.followed {
            scan.facts.tracks_completion = followed.tracks_completion.unwrap_or(followed.has_completions);
            scan.facts.waits_through = followed.inside.into_values().min().filter(|_| scan.facts.has_returns);
        }
    }

    fn form(&self, scan: &Scan<'_>, op: &Op) -> Form {
        let digest = Digest::of(op, || Place::of(scan.trace.group(op.key.pg_id)?, scan.rank));
        let place = op.stack.and_then(|id| self.places.get(&id)).copied().unwrap_or(0);
        let member = op.member.unwrap_or(0);
        Form { key: op.key, member, kind: op.kind, peer: op.peer, tag: counted_tag(op.tag), digest, place }
    }

    fn issue(&mut self, scan: &mut Scan<'_>, Form { key, kind, peer, tag, digest, place, .. }: Form) -> Kind {
        self.has_issued = true;
        let channel = peer.filter(|_| kind.is_p2p()).map(|peer| (peer, tag, kind == OpKind::Recv));
        if kind.is_p2p() && channel.is_none() {
            return Kind::Loose;
        }
        let lane = self.lane(scan, Lane { pg_id: key.pg_id, channel });
        let issued = &mut scan.queues[scan.lanes[lane as usize].1].issued;
        Kind::Op { lane, digest, place, ordinal: std::mem::replace(issued, issued.saturating_add(1)) }
    }

    fn lane(&mut self, scan: &mut Scan<'_>, lane: Lane) -> u32 {
        *self.lane_ids.entry(lane).or_insert_with(|| {
            let by_tag = scan.trace.group(lane.pg_id).is_some_and(|group| group.runs_on_host());
            let channel = lane.channel.map(|(peer, tag, receives)| {
                (if receives { [peer, scan.rank] } else { [scan.rank, peer] }, if by_tag { tag } else { 0 })
            });
            let receives = lane.channel.is_some_and(|(.., receives)| receives);
            let queue = scan.queue(Sequence { pg_id: lane.pg_id, channel }, receives);
            scan.lanes.push((lane, queue));
            scan.origin.lanes.push((0, Some(Digest::default()), 0));
            scan.lanes.len() as u32 - 1
        })
    }

    fn begin(&mut self, scan: &mut Scan<'_>, counts: &Counts) {
        scan.origin.lanes.fill((0, Some(Digest::default()), 0));
        scan.queues.iter_mut().for_each(|queue| queue.issued = 0);
        for group in &counts.groups {
            let ends = group.channels.iter().flat_map(|it| {
                let end = |receives| Some((it.peer, counted_tag(it.tag), receives));
                let known = |hash| (hash != 0).then_some(Digest { hash, balance: 0 });
                [(end(false), it.sent, known(it.sent_digest)), (end(true), it.received, known(it.received_digest))]
            });
            for (channel, count, digest) in
                ends.chain([(None, group.collectives, Digest::of_counts(group))]).filter(|it| it.1 > 0)
            {
                self.count_earlier(scan, Lane { pg_id: group.pg_id, channel }, count, digest);
            }
        }
        (scan.origin.steps.0, scan.origin.launches) = (counts.steps, counts.launches);
        (scan.origin.entry, self.begins_late) = (self.entries, true);
        scan.facts.longest_gap_ns = counts.longest_gap_ns;
        self.has_issued = !counts.groups.is_empty() || counts.steps > 0;
    }

    /// Adds ops that lie before the origin.
    fn count_earlier(&mut self, scan: &mut Scan<'_>, lane: Lane, count: u64, digest: Option<Digest>) {
        let lane = self.lane(scan, lane) as usize;
        let (total, issued) = (&mut scan.origin.lanes[lane], &mut scan.queues[scan.lanes[lane].1].issued);
        (total.0, total.1) = (total.0.saturating_add(count), digest);
        *issued = issued.saturating_add(count);
    }

    fn resolve(&mut self, scan: &mut Scan<'_>, &Source { key, peer, member, graph }: &Source) {
        let name = (key, member.unwrap_or(0));
        if let Some(graph) = graph {
            let mut body = self.bodies.get_mut(&graph).into_iter().flatten();
            let Some(form) = body.find(|form| (form.key, form.member) == name) else { return };
            form.peer = Some(peer);
            let form = *form;
            self.launched.remove(&name).into_iter().flatten().for_each(|item| self.settle(scan, item, form));
        } else if let Some((item, form)) = self.unresolved.remove(&name) {
            self.settle(scan, item, Form { peer: Some(peer), ..form });
        } else if self.begins_late {
            self.count_earlier(scan, Lane { pg_id: key.pg_id, channel: Some((peer, 0, true)) }, 1, None);
        }
    }

    /// Counts an item whose peer has just become known.
    fn settle(&mut self, scan: &mut Scan<'_>, item: usize, form: Form) {
        if let Some(at) = item.checked_sub(scan.origin.items) {
            scan.items[at].kind = self.issue(scan, form);
        } else {
            let channel = form.peer.map(|peer| (peer, form.tag, form.kind == OpKind::Recv));
            self.count_earlier(scan, Lane { pg_id: form.key.pg_id, channel }, 1, None);
        }
    }

    fn time_issue(&mut self, scan: &mut Scan<'_>, t_ns: Option<u64>) {
        let Some(t_ns) = t_ns else { return };
        if let Some((last_ns, true)) = self.last_issue.replace((t_ns, self.last_issue.is_some())) {
            scan.facts.longest_gap_ns = scan.facts.longest_gap_ns.max(t_ns.saturating_sub(last_ns));
        }
    }
}

impl Followed {
    /// `next` is the number of the record's item, if it has one.
    fn add(&mut self, scan: &mut Scan<'_>, record: &Record, next: usize) {
        let mut enter = |thread, through: usize| {
            self.inside.entry(thread).and_modify(|oldest| *oldest = through.min(*oldest)).or_insert(through);
        };
        match record {
            Record::Op(op) if op.graph.is_none() => {
                enter(op.thread, next + 1);
                if op.member.is_none_or(|member| member == 0) {
                    self.by_key.insert(op.key, next);
                }
            }
            Record::GraphLaunch(launch) => {
                enter(launch.thread, next + 1);
                self.launches.push(next);
            }
            Record::Wait(wait) if wait.graph.is_none() => {
                enter(wait.thread, wait.key.map_or(next, |key| self.by_key.get(&key).map_or(0, |item| item + 1)));
            }
            Record::Return(back) => drop(self.inside.remove(&back.thread)),
            Record::Device(device) => self.tracks_completion = Some(device.tracks_completion),
            Record::Done(done) => drop(self.complete(scan, done)),
            _ => {}
        }
    }

    fn complete(&mut self, scan: &mut Scan<'_>, done: &Done) -> Option<()> {
        self.has_completions = true;
        let &first = match done.launch {
            Some(number) => self.launches.get(number.checked_sub(scan.origin.launches)?.checked_sub(1)? as usize)?,
            None => self.by_key.get(&done.key?)?,
        };
        let items = scan.items.iter().enumerate().skip(first);
        for (at, item) in items.take_while(|&(at, item)| at == first || item.is_joined) {
            if let Kind::Op { lane, .. } = item.kind {
                let through = &mut scan.queues[scan.lanes[lane as usize].1].done_through;
                *through = (at + 1).max(*through);
            }
        }
        Some(())
    }
}
