//! Puts all ranks' times on rank 0's clock.
//!
//! Ranks on one host share a clock. Between hosts, the job's own ops tell the offset, so the recorder has to send
//! nothing: the ranks of an op complete it at nearly the same time, and none that needs another's data does so before
//! that one is ready. An offset is taken afresh from each run of ops, which follows the clocks' drift.

use std::collections::{BTreeMap, VecDeque};

use commtrace_plan::{Job, Meeting, Plan, Seat};
use commtrace_schemas::{OpKind, Rank};

use super::Spans;

/// How many ops an offset is taken from.
const RUN: usize = 64;

/// Offsets, each with the time from which it holds. The first holds before its time too.
type Track = Vec<(u64, i64)>;

pub(super) struct Clocks {
    /// By rank, an index into `tracks`.
    of_rank: Vec<usize>,
    tracks: Vec<Track>,
}

/// What one op says of the offset from one host's clock to another's.
#[derive(Clone, Copy)]
struct Sample {
    at_ns: u64,
    likely: i64,
    least: i64,
    most: i64,
}

impl Clocks {
    pub fn new(job: &Job, plan: &Plan, spans: &[Spans]) -> Self {
        let mut hosts = BTreeMap::new();
        let mut index_of = |host| {
            let next = hosts.len();
            *hosts.entry(host).or_insert(next)
        };
        let of_rank: Vec<_> = job.ranks.iter().map(|history| index_of(&history.process.host)).collect();
        let mut this = Self { of_rank, tracks: vec![Track::new(); hosts.len()] };
        if hosts.len() > 1 {
            this.link(&samples(job, plan, spans, &this.of_rank));
        }
        for history in job.ranks.iter().filter(|history| !history.clocks.is_empty()) {
            this.of_rank[history.rank.index()] = this.tracks.len();
            this.tracks.push(history.clocks.iter().map(|(at, clock)| (at.unwrap_or(0), clock.offset_ns)).collect());
        }
        this
    }

    pub fn offset(&self, rank: Rank, at_ns: u64) -> i64 {
        offset_at(&self.tracks[self.of_rank[rank.index()]], at_ns)
    }

    pub fn last_offset(&self, rank: Rank) -> Option<i64> {
        self.tracks[self.of_rank[rank.index()]].last().map(|&(_, offset)| offset)
    }

    /// Reaches out from rank 0's host to those that share ops with a host which has been reached.
    fn link(&mut self, samples: &BTreeMap<(usize, usize), Vec<Sample>>) {
        let mut reached = VecDeque::from([0]);
        while let Some(base) = reached.pop_front() {
            for (&(_, host), samples) in samples.range((base, 1)..(base + 1, 0)) {
                if self.tracks[host].is_empty() {
                    let onwards = |(at, offset): (u64, i64)| {
                        (at, offset.wrapping_add(offset_at(&self.tracks[base], at.wrapping_add_signed(offset))))
                    };
                    self.tracks[host] = track(samples).map(onwards).collect();
                    reached.push_back(host);
                }
            }
        }
    }
}

fn offset_at(track: &Track, at_ns: u64) -> i64 {
    track.get(track.partition_point(|&(from, _)| from <= at_ns).saturating_sub(1)).map_or(0, |&(_, offset)| offset)
}

fn track(samples: &[Sample]) -> impl Iterator<Item = (u64, i64)> {
    let mut samples = samples.to_vec();
    samples.sort_unstable_by_key(|sample| sample.at_ns);
    let runs = samples.len().div_ceil(RUN);
    (0..runs).map(move |run| {
        let (from, to) = (run * samples.len() / runs, (run + 1) * samples.len() / runs);
        let run = &mut samples[from..to];
        let (least, most) = run.iter().fold((i64::MIN, i64::MAX), |(a, b), it| (a.max(it.least), b.min(it.most)));
        let at_ns = run[0].at_ns;
        (at_ns, run.select_nth_unstable_by_key(run.len() / 2, |sample| sample.likely).1.likely.max(least).min(most))
    })
}

/// By the host whose clock is the base, and the one whose clock is put on it.
fn samples(job: &Job, plan: &Plan, spans: &[Spans], host_of: &[usize]) -> BTreeMap<(usize, usize), Vec<Sample>> {
    let timed = |seat: &Seat| {
        let span = spans[seat.rank.index()].get(seat.call)?;
        let needs_all = match job.rank(seat.rank).form(seat.op).kind {
            OpKind::AllReduce | OpKind::AllGather | OpKind::ReduceScatter | OpKind::Barrier | OpKind::Recv => true,
            OpKind::Send => false,
            _ => return None,
        };
        Some((host_of[seat.rank.index()], span.ready_ns, span.done_ns?, needs_all))
    };
    let mut samples = BTreeMap::<_, Vec<_>>::new();
    for Meeting { seats, .. } in &plan.meetings {
        let mut seats: Vec<_> = seats.iter().flatten().filter_map(timed).collect();
        seats.sort_by_key(|&(host, ..)| host);
        seats.dedup_by_key(|&mut (host, ..)| host);
        let Some((first, others)) = seats.split_first() else { continue };
        for (base, other) in others.iter().flat_map(|other| [(first, other), (other, first)]) {
            let (&(base, base_ready, base_done, base_needs), &(host, ready, done, needs)) = (base, other);
            let minus = |a: u64, b: u64| a.wrapping_sub(b) as i64;
            samples.entry((base, host)).or_default().push(Sample {
                at_ns: ready,
                likely: minus(base_done, done),
                least: if needs { minus(base_ready, done) } else { i64::MIN },
                most: if base_needs { minus(base_done, ready) } else { i64::MAX },
            });
        }
    }
    samples
}
