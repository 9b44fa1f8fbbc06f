//! A trace from which calls can be dropped, together with the records that speak of them.

use commtrace_plan::{CallId, Job};
use commtrace_schemas::{
    Counts, Done, Entry, Group, OpKey, PgId, Rank, Record, Run, Source as Sender, StackId, ThreadId, Trace, Wait,
    Waited,
};
use rustc_hash::FxHashSet;

use super::pieces::Piece;

pub(super) struct Source {
    pub job: Job,
    /// By rank.
    pub entries: Vec<Vec<Entry>>,
    run: Run,
    groups: Vec<Group>,
    /// For each rank, the places of its `op` records and of its `graph_launch` records.
    places: Vec<[Vec<usize>; 2]>,
}

impl Source {
    pub fn read(trace: &Trace) -> Self {
        let entries: Vec<_> = trace.ranks().map(|rank| trace.read_rank(rank)).collect();
        let places_of =
            |entries: &[Entry], event| (0..entries.len()).filter(|&at| entries[at].record.event() == event).collect();
        let places =
            entries.iter().map(|entries| ["op", "graph_launch"].map(|event| places_of(entries, event))).collect();
        Self {
            job: Job::of(trace),
            entries,
            run: Run { thinned: true, ..trace.run.clone() },
            groups: trace.groups.clone(),
            places,
        }
    }

    /// The records that make a call which issues ops: those ops, and the launch of their graph if they are in one.
    pub fn records_of(&self, rank: Rank, call: CallId) -> impl Iterator<Item = usize> + use<'_> {
        let (history, [ops, launches]) = (self.job.rank(rank), &self.places[rank.index()]);
        let (call, entries) = (history.call(call), &self.entries[rank.index()]);
        let earlier = history.calls.segments_in(0..call.id.index() + 1).filter(|it| it.graph_run().is_some());
        let launch = call.is_in_graph().then(|| launches[earlier.count() - 1]);
        let has_key = move |&at: &usize| matches!(&entries[at].record, Record::Op(op) if Some(op.key) == call.key());
        ops.iter().copied().filter(has_key).chain(launch)
    }

    /// The trace without those of the pieces that are not kept.
    pub fn keeping(&self, pieces: &[Piece], kept: &[&Piece]) -> Trace {
        let mut wanted: Vec<_> = self.entries.iter().map(|entries| vec![true; entries.len()]).collect();
        pieces.iter().flatten().for_each(|&(rank, index)| wanted[rank.index()][index] = false);
        kept.iter().copied().flatten().for_each(|&(rank, index)| wanted[rank.index()][index] = true);

        let mut used = FxHashSet::default();
        let ranks = self.job.ranks.iter().zip(&self.entries).zip(wanted).map(|((history, entries), wanted)| {
            let mut sieve = Sieve::new(&history.before);
            let last_stall = entries.iter().rposition(|entry| matches!(entry.record, Record::Stall(_)));
            // An earlier stall ended with the next call, which may be gone now.
            let is_over = |at, record: &Record| {
                matches!(record, Record::Stall(_)) && (history.stall.is_none() || Some(at) != last_stall)
            };
            let entries = entries.iter().enumerate().filter(|&(at, entry)| !is_over(at, &entry.record));
            let mut kept: Vec<_> = entries.filter_map(|(at, entry)| sieve.pass(entry, wanted[at])).collect();
            drop_unused(&mut kept, &mut used);
            (history.rank, kept)
        });
        let ranks = ranks.collect();
        let groups = self.groups.iter().filter(|group| used.contains(&group.pg_id));
        let group = |group: &Group| Group { parent: group.parent.filter(|id| used.contains(id)), ..group.clone() };
        Trace::from_records(self.run.clone(), groups.map(group).collect(), ranks)
    }
}

/// Follows one rank's records, and lets through those whose calls are still there.
#[derive(Default)]
struct Sieve<'a> {
    dropped_keys: FxHashSet<OpKey>,
    /// The threads that are in a call which was kept.
    inside: FxHashSet<ThreadId>,
    /// For each graph launch, its new number.
    launches: Vec<Option<u64>>,
    /// The launches before the records begin, and those with the ones that were kept since.
    launches_before: u64,
    launches_kept: u64,
    /// The counts at which the records begin, until they have passed.
    before: Option<&'a Counts>,
}

impl<'a> Sieve<'a> {
    fn new(before: &'a Counts) -> Self {
        let (launches_before, launches_kept) = (before.launches, before.launches);
        let before = Some(before).filter(|&before| *before != Counts::default());
        Self { launches_before, launches_kept, before, ..Self::default() }
    }

    fn pass(&mut self, entry: &Entry, wanted: bool) -> Option<Entry> {
        let follows = match &entry.record {
            Record::Op(op) => {
                _ = if wanted { self.dropped_keys.remove(&op.key) } else { self.dropped_keys.insert(op.key) };
                true
            }
            Record::GraphLaunch(_) => {
                self.launches_kept = self.launches_kept.saturating_add(wanted.into());
                self.launches.push(wanted.then_some(self.launches_kept));
                true
            }
            Record::Wait(Wait { key, .. }) | Record::Waited(Waited { key, .. }) | Record::Done(Done { key, .. }) => {
                key.is_none_or(|key| !self.dropped_keys.contains(&key))
            }
            Record::Source(Sender { key, .. }) => !self.dropped_keys.contains(key),
            Record::Return(back) => self.inside.remove(&back.thread),
            Record::Counts(counts) => self.before.take_if(|before| *before == counts).is_some(),
            Record::Communicator(_) | Record::Reached(_) => false,
            _ => true,
        };
        let mut entry = (wanted && follows).then(|| entry.clone())?;
        if let Record::Done(Done { launch: Some(number), .. }) = &mut entry.record {
            *number = (*self
                .launches
                .get(usize::try_from(number.checked_sub(self.launches_before)?.checked_sub(1)?).ok()?)?)?;
        }
        self.inside.extend(caller(&entry.record).map(|(thread, _)| thread));
        Some(entry)
    }
}

/// The thread and the stack of a record that is a call.
fn caller(record: &Record) -> Option<(ThreadId, Option<StackId>)> {
    Some(match record {
        Record::Op(call) => (call.thread, call.stack),
        Record::Wait(call) => (call.thread, call.stack),
        Record::NewGroup(call) => (call.thread, call.stack),
        Record::DestroyGroup(call) => (call.thread, call.stack),
        Record::GraphCapture(call) => (call.thread, call.stack),
        Record::GraphLaunch(call) => (call.thread, call.stack),
        Record::HostSync(call) => (call.thread, call.stack),
        _ => return None,
    })
}

/// Drops the stacks that nothing needs any more, and adds the groups that are named to `groups`.
fn drop_unused(entries: &mut Vec<Entry>, groups: &mut FxHashSet<PgId>) {
    let stacks: FxHashSet<_> = entries.iter().filter_map(|entry| caller(&entry.record)?.1).collect();
    entries.retain(|entry| !matches!(&entry.record, Record::Stack(stack) if !stacks.contains(&stack.id)));
    entries.iter_mut().for_each(|entry| entry.record.for_each_pg_id(|pg_id| groups.extend([*pg_id])));
}
