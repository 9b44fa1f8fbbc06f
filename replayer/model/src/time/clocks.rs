//! Puts all ranks' times on rank 0's clock.
//!
//! Ranks on one host share a clock. Between hosts, the job's own ops tell the offset, so the recorder has to send
//! nothing: the ranks of a collective complete it at nearly the same time, and none that needs another's data does so
//! before that one is ready. An offset is taken afresh from each run of ops, which follows the clocks' drift.

use std::cell::LazyCell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Deref;

use commtrace_schemas::{OpKind, Rank};
use rayon::prelude::*;

use super::Spans;
use crate::sim::Nodes;
use crate::{CallId, Job, MatchedOps, OpId};

/// How many ops an offset is taken from.
const RUN: usize = 64;
/// The first offset is taken from so many, which hold a whole step of most pipelines.
const EARLY: usize = 1024;

/// Offsets, each with the time from which it holds. The first holds before its time too.
type Track = Vec<(u64, i64)>;

pub struct Clocks {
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
    is_message: bool,
}

impl Clocks {
    pub fn new(job: &Job, matched_ops: &MatchedOps) -> Self {
        Self::with_spans(job, matched_ops, LazyCell::new(|| Spans::new(job)))
    }

    /// For a caller who has the spans at hand. Only a job on several hosts needs them.
    pub fn with_spans<'a>(job: &Job, matched_ops: &MatchedOps, spans: impl Deref<Target = Spans<'a>>) -> Self {
        let of_rank = Vec::from_iter(Nodes::of_job(job).0.into_iter().map(|node| node as usize));
        let hosts = of_rank.iter().max().map_or(0, |last| last + 1);
        let mut this = Self { of_rank, tracks: vec![Track::new(); hosts] };
        if hosts > 1 {
            this.link(job, matched_ops, &spans);
        }
        for history in job.ranks.iter().filter(|history| !history.clocks.is_empty()) {
            this.of_rank[history.rank.index()] = this.tracks.len();
            this.tracks.push(history.clocks.iter().map(|(at, clock)| (at.unwrap_or(0), clock.offset_ns)).collect());
        }
        this
    }

    #[inline]
    fn offset(&self, rank: Rank, at_ns: u64) -> i64 {
        offset_at(&self.tracks[self.of_rank[rank.index()]], at_ns)
    }

    pub fn last_offset(&self, rank: Rank) -> Option<i64> {
        self.tracks[self.of_rank[rank.index()]].last().map(|&(_, offset)| offset)
    }

    /// A rank's time on rank 0's clock.
    #[inline]
    pub fn aligned(&self, rank: Rank, t_ns: u64) -> i64 {
        t_ns.cast_signed().wrapping_add(self.offset(rank, t_ns))
    }

    /// The reverse of [`Self::aligned`].
    pub(super) fn local(&self, rank: Rank, aligned_ns: i64) -> u64 {
        let less_offset_at = |at_ns| aligned_ns.wrapping_sub(self.offset(rank, at_ns)).cast_unsigned();
        less_offset_at(less_offset_at(0))
    }

    /// As [`Self::aligned`], and quicker where each time is near the last.
    #[inline]
    pub fn cursor(&self, rank: Rank) -> impl FnMut(u64) -> i64 {
        let (track, mut holds, mut offset) = (&self.tracks[self.of_rank[rank.index()]], 0..0, 0);
        move |t_ns| {
            if !holds.contains(&t_ns) {
                let next = track.partition_point(|&(from, _)| from <= t_ns);
                holds = next.checked_sub(1).map_or(0, |at| track[at].0)..track.get(next).map_or(u64::MAX, |it| it.0);
                offset = offset_at(track, t_ns);
            }
            t_ns.cast_signed().wrapping_add(offset)
        }
    }

    /// Whether two ranks' times can be compared.
    pub fn are_comparable(&self, a: Rank, b: Rank) -> bool {
        let [a, b] = [a, b].map(|rank| self.of_rank[rank.index()]);
        a == b || [a, b].iter().all(|&track| track == 0 || !self.tracks[track].is_empty())
    }

    /// Reaches out from rank 0's host to those that share ops with a host which has been reached.
    fn link(&mut self, job: &Job, matched_ops: &MatchedOps, spans: &Spans<'_>) {
        let (links, mut reached) = (links(matched_ops, &self.of_rank), VecDeque::from([0]));
        while let Some(base) = reached.pop_front() {
            let new = Vec::from_iter(
                links.range((base, 1)..(base + 1, 0)).filter(|((_, host), _)| self.tracks[*host].is_empty()),
            );
            let onwards = |(at, offset): (u64, i64)| {
                (at, offset.wrapping_add(offset_at(&self.tracks[base], at.wrapping_add_signed(offset))))
            };
            let track_of = |(&(_, host), links): (&(usize, usize), &Vec<Link<'_>>)| {
                (
                    host,
                    Track::from_iter(
                        track(links.iter().flat_map(|link| samples(job, spans, link)).collect()).map(onwards),
                    ),
                )
            };
            for (host, track) in new.into_par_iter().map(track_of).collect::<Vec<_>>() {
                reached.extend((!track.is_empty()).then_some(host));
                self.tracks[host] = track;
            }
        }
    }
}

fn offset_at(track: &Track, at_ns: u64) -> i64 {
    track.get(track.partition_point(|&(from, _)| from <= at_ns).saturating_sub(1)).map_or(0, |&(_, offset)| offset)
}

/// The least and the most that the offset can be.
fn bounds(samples: &[Sample]) -> (i64, i64) {
    samples.iter().fold((i64::MIN, i64::MAX), |(a, b), it| (a.max(it.least), b.min(it.most)))
}

fn median<'a>(samples: impl Iterator<Item = &'a Sample>) -> Option<i64> {
    let mut offsets = Vec::from_iter(samples.map(|sample| sample.likely));
    let middle = offsets.len().checked_sub(1)?.div_ceil(2);
    Some(*offsets.select_nth_unstable(middle).1)
}

/// A sender may be done long before its receiver, so messages only bound the offset while anything better is known.
fn track(mut samples: Vec<Sample>) -> impl Iterator<Item = (u64, i64)> {
    samples.sort_unstable_by_key(|sample| sample.at_ns);
    let of_collectives = |samples: &[Sample]| median(samples.iter().filter(|sample| !sample.is_message));
    // As in NTP, the quickest message in each direction is taken to have been as quick as the other.
    let early = &samples[..samples.len().min(EARLY)];
    let (least, most) = bounds(early);
    let between = (least > i64::MIN && most < i64::MAX).then(|| least.midpoint(most));
    let (mut known, runs) = (of_collectives(early).or(between), samples.len().div_ceil(RUN));
    (0..runs).filter_map(move |run| {
        let run = &samples[run * samples.len() / runs..(run + 1) * samples.len() / runs];
        let (least, most) = bounds(run);
        known = of_collectives(run).or(known).map(|offset| offset.max(least).min(most));
        Some((run[0].at_ns, known.or_else(|| median(run.iter()))?.max(least).min(most)))
    })
}

/// A sequence's ops on a rank of the base host, and on one of the other host.
type Link<'a> = [(Rank, &'a [(CallId, OpId)]); 2];

/// By the host whose clock is the base, and the one whose clock is put on it. A sequence links its first host to the
/// rest.
fn links<'a>(matched_ops: &'a MatchedOps, host_of: &[usize]) -> BTreeMap<(usize, usize), Vec<Link<'a>>> {
    let mut links = BTreeMap::<_, Vec<_>>::new();
    for sequence in &matched_ops.sequences {
        let mut members = Vec::from_iter(sequence.by_rank());
        members.sort_by_key(|(rank, _)| host_of[rank.index()]);
        members.dedup_by_key(|(rank, _)| host_of[rank.index()]);
        for link in members[1..].iter().flat_map(|&other| [[members[0], other], [other, members[0]]]) {
            links.entry((host_of[link[0].0.index()], host_of[link[1].0.index()])).or_default().push(link);
        }
    }
    links
}

fn samples<'a>(job: &'a Job, spans: &'a Spans<'a>, link: &Link<'a>) -> impl Iterator<Item = Sample> + use<'a> {
    let [base, other] = link.map(|(rank, ops)| {
        let (history, mut call) = (job.rank(rank), job.rank(rank).calls.cursor());
        ops.iter().map(move |&(id, op)| {
            let needs_all = match history.shape(op).kind {
                OpKind::AllReduce | OpKind::AllGather | OpKind::ReduceScatter | OpKind::Barrier | OpKind::Recv => true,
                OpKind::Send => false,
                _ => return None,
            };
            let span = spans.get(history, call(id))?;
            Some((span.ready_ns, span.done_ns?, needs_all))
        })
    });
    base.zip(other).filter_map(|(base, other)| {
        let ((base_ready, base_done, base_needs), (ready, done, needs)) = (base?, other?);
        let minus = |a: u64, b: u64| a.wrapping_sub(b) as i64;
        Some(Sample {
            at_ns: ready,
            is_message: needs != base_needs,
            likely: minus(base_done, done),
            least: if needs { minus(base_ready, done) } else { i64::MIN },
            most: if base_needs { minus(base_done, ready) } else { i64::MAX },
        })
    })
}
