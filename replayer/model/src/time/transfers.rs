//! How long ops take, apart from waiting for other ranks.
//!
//! A matched op's data moves for its *wire* time, from when its last rank is ready until its first taker has it. Each
//! launch then takes a *tail* of its own. An [eager](super::eager) message starts when its sender is ready.

use std::sync::Arc;

use commtrace_schemas::{OpKind, Rank};
use rayon::prelude::*;

use super::launch_times::{self, LaunchTime};
use super::needs::{Needs, least_need};
use crate::sim::{Links, Nodes};
use crate::{Clocks, Job, LaunchId, MatchedOp, MatchedOpId, Plan, Program};

/// A launch's part in a matched op.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Member {
    pub rank: Rank,
    pub launch: LaunchId,
    pub needs: Needs,
    pub(super) position: u32,
}

impl Member {
    pub(super) fn time(&self, times: &[Vec<LaunchTime>]) -> LaunchTime {
        times[self.rank.index()][self.launch.index()]
    }

    pub(super) fn needs_any(&self) -> bool {
        self.needs != Needs::Nothing
    }

    pub(super) fn is_in_batch(&self, plan: &Plan) -> bool {
        plan.program(self.rank).launch(self.launch).parts.len() > 1
    }
}

/// What the trace says of one matched op.
#[derive(Clone, Copy, Debug)]
pub struct Recorded {
    /// A message is a `send`.
    pub kind: OpKind,
    pub bytes: u64,
    /// When its last rank was ready, on rank 0's clock.
    pub(super) arrival_ns: i64,
    /// When its data began to move.
    pub(super) start_ns: i64,
    /// From then until its last taker had it. Absent if it has no times.
    pub total_ns: Option<u64>,
    /// Whether it is in a graph launch that is timed as a whole. The first such op has all that time.
    pub is_in_graph: bool,
    /// Whether its group runs on the host, as gloo's do.
    pub is_on_host: bool,
    /// Whether a rank was done before the last one came, so that the data may have been there by then.
    pub is_buffered: bool,
    /// Whether some of its time may have passed unseen before its last rank came.
    pub may_be_hidden: bool,
    /// Whether its times are those of another op, and which that is, if it is in the same plan.
    pub is_borrowed: bool,
    pub(super) lender: Option<MatchedOpId>,
    pub(crate) root: Option<u32>,
    /// The position of its sender, if its data moves as soon as that is ready.
    pub(crate) eager_sender: Option<u32>,
}

#[derive(Clone)]
pub(super) struct Structure {
    /// By matched op.
    pub ops: Vec<Recorded>,
    first_members: Vec<u32>,
    pub members: Vec<Member>,
    /// By rank and launch, with one for its being ready.
    pub need_counts: Vec<Vec<u32>>,
    /// By matched op, as recorded.
    pub wire_ns: Vec<u64>,
}

#[derive(Clone)]
pub struct Transfers {
    pub(super) structure: Arc<Structure>,
    /// By matched op.
    pub(crate) wire_ns: Vec<u64>,
    /// By rank and launch.
    pub(crate) tail_ns: Vec<Vec<u64>>,
}

impl Structure {
    pub fn range(&self, id: MatchedOpId) -> std::ops::Range<usize> {
        self.first_members[id.index()] as usize..self.first_members[id.index() + 1] as usize
    }

    fn of(job: &Job, plan: &Plan) -> Self {
        let mut first_members = vec![0u32; plan.matched_ops.len() + 1];
        let parts = || {
            let launches = plan.programs.iter().flat_map(|it| (0..).zip(&it.launches).map(|launch| (it.rank, launch)));
            launches.flat_map(|(rank, (id, launch))| launch.parts.iter().map(move |part| (rank, LaunchId(id), part)))
        };
        parts().for_each(|(_, _, part)| first_members[part.matched.index() + 1] += 1);
        (1..first_members.len()).for_each(|at| first_members[at] += first_members[at - 1]);
        let none = Member { rank: Rank(0), launch: LaunchId(0), needs: Needs::Data, position: 0 };
        let (mut members, mut next) =
            (vec![none; first_members[first_members.len() - 1] as usize], first_members.clone());
        for (rank, launch, part) in parts() {
            members[next[part.matched.index()] as usize] = Member { rank, launch, position: part.position, ..none };
            next[part.matched.index()] += 1;
        }
        let recorded = |matched: MatchedOp<'_>| {
            let first = matched.participants().next().expect("a matched op has a participant");
            let (history, pg_id) = (job.rank(first.rank), plan.comm(matched.comm).pg_id);
            let (op, all) = (history.shape(first.op), matched.participants().filter(|_| !matched.skipped));
            Recorded {
                kind: op.kind.matched(),
                bytes: all.map(|it| job.rank(it.rank).ops.size(it.op)).max().unwrap_or(0),
                arrival_ns: i64::MIN,
                start_ns: i64::MIN,
                total_ns: None,
                is_buffered: false,
                may_be_hidden: false,
                is_borrowed: false,
                lender: None,
                eager_sender: None,
                is_in_graph: history.call(first.call).segment.is_opaque(),
                is_on_host: job.runs_on_host(pg_id),
                root: op.root.and_then(|root| job.position(pg_id, root)).map(|position| position as u32),
            }
        };
        Self {
            ops: plan.matched_ops.par_iter().map(recorded).collect(),
            first_members,
            members,
            need_counts: Vec::new(),
            wire_ns: Vec::new(),
        }
    }

    fn arrivals(&self, times: &[Vec<LaunchTime>]) -> Vec<i64> {
        let ready = |member: &Member| member.time(times).ready_ns;
        let last = |id| self.members[self.range(MatchedOpId::new(id))].iter().filter_map(ready).max();
        (0..self.ops.len()).into_par_iter().map(|id| last(id).unwrap_or(i64::MIN)).collect()
    }
}

impl Transfers {
    /// By the ops' own times. Those that are marked in `borrows` get none.
    pub(super) fn measured(job: &Job, plan: &Plan, clocks: &Clocks, borrows: &[bool]) -> Self {
        let mut structure = Structure::of(job, plan);
        let mut times: Vec<_> = plan.programs.par_iter().map(|it| launch_times::seen(job, it, clocks)).collect();
        for id in (0..borrows.len()).filter(|&id| borrows[id]).map(MatchedOpId::new) {
            structure.ops[id.index()].is_in_graph = false;
            for member in &structure.members[structure.range(id)] {
                let time = &mut times[member.rank.index()][member.launch.index()];
                (time.ready_ns, time.done_ns) = (None, None);
            }
        }
        let issued_ns = structure.arrivals(&times);
        let settle = |(program, times): (&Program, &mut Vec<_>)| {
            launch_times::settle_on_host(job, plan, program, &issued_ns, times)
        };
        plan.programs.par_iter().zip(&mut times).for_each(settle);
        let arrivals_ns = structure.arrivals(&times);
        structure.ops.iter_mut().zip(arrivals_ns).for_each(|(op, t_ns)| (op.arrival_ns, op.start_ns) = (t_ns, t_ns));
        structure.settle_needs(plan, &times);

        // When each launch had all that it needs but the data, and then the data too.
        let mut met_ns =
            Vec::from_iter(times.iter().map(|it| Vec::from_iter(it.iter().map(|it| it.ready_ns.unwrap_or(i64::MIN)))));
        let mut need_counts = Vec::from_iter(times.iter().map(|it| vec![1; it.len()]));
        let (ids, time) = ((0..structure.ops.len()).map(MatchedOpId::new), |it: &Member| it.time(&times));
        for id in ids.clone() {
            let (op, members) = (structure.ops[id.index()], &structure.members[structure.range(id)]);
            let root_ns = op.root.and_then(|root| time(members.iter().find(|it| it.position == root)?).ready_ns);
            for member in members.iter().filter(|member| member.needs_any()) {
                let met = &mut met_ns[member.rank.index()][member.launch.index()];
                *met = root_ns.filter(|_| member.needs == Needs::Root).unwrap_or(op.arrival_ns).max(*met);
                need_counts[member.rank.index()][member.launch.index()] += 1;
            }
        }
        let since = |time: LaunchTime, from_ns: i64| Some(time.done_ns?.saturating_sub(from_ns).max(0) as u64);
        let mut wire_ns = Vec::with_capacity(structure.ops.len());
        for id in ids.clone() {
            let (range, op) = (structure.range(id), structure.ops[id.index()]);
            let own_ns = |it: &Member| since(time(it), met_ns[it.rank.index()][it.launch.index()]);
            let is_taker =
                |it: &&Member| it.needs == Needs::Data && least_need(&op, it.position) != Some(Needs::Nothing);
            let members = &mut structure.members[range];
            let wire = members.iter().filter(is_taker).filter_map(own_ns).min().unwrap_or(0);
            let of_all = || members.iter().filter_map(own_ns).max();
            structure.ops[id.index()].total_ns =
                members.iter().filter(is_taker).filter_map(own_ns).max().or_else(of_all);
            structure.ops[id.index()].may_be_hidden = op.is_buffered;
            let is_done_sooner = |it: &&mut Member| it.needs == Needs::Data && own_ns(it).is_some_and(|own| own < wire);
            members.iter_mut().filter(is_done_sooner).for_each(|member| member.needs = Needs::Arrival);
            wire_ns.push(wire);
        }
        structure.settle_eager(plan, &times, &mut wire_ns);
        let mut moved_ns = met_ns;
        for id in ids {
            let end_ns = structure.ops[id.index()].start_ns.saturating_add_unsigned(wire_ns[id.index()]);
            for member in structure.members[structure.range(id)].iter().filter(|it| it.needs == Needs::Data) {
                let moved = &mut moved_ns[member.rank.index()][member.launch.index()];
                *moved = end_ns.max(*moved);
            }
        }
        let tails = |(times, moved): (&Vec<LaunchTime>, Vec<i64>)| {
            Vec::from_iter(times.iter().zip(moved).map(|(&time, moved_ns)| since(time, moved_ns).unwrap_or(0)))
        };
        let tail_ns = times.iter().zip(moved_ns).map(tails).collect();
        Self { structure: Arc::new(Structure { need_counts, wire_ns: wire_ns.clone(), ..structure }), wire_ns, tail_ns }
    }

    #[inline]
    pub fn op(&self, id: MatchedOpId) -> &Recorded {
        &self.structure.ops[id.index()]
    }

    /// The matched ops that are in the plan's programs.
    pub fn ids(&self) -> impl Iterator<Item = MatchedOpId> + Clone {
        (0..self.wire_ns.len()).map(MatchedOpId::new).filter(|&id| !self.members(id).is_empty())
    }

    #[inline]
    pub(crate) fn members(&self, id: MatchedOpId) -> &[Member] {
        &self.structure.members[self.structure.range(id)]
    }

    pub(crate) fn need_counts(&self, rank: Rank) -> Vec<u32> {
        self.structure.need_counts[rank.index()].clone()
    }

    /// Multiplies each op's times. A batch goes by its slowest member, and a graph launch stays as it is.
    pub fn scaled(&self, plan: &Plan, factor: impl Fn(MatchedOpId) -> f64 + Sync) -> Self {
        let factor = |id| if self.op(id).is_in_graph { 1.0 } else { factor(id) };
        let wire_ns = (0..).zip(&self.wire_ns).map(|(id, &ns)| (ns as f64 * factor(MatchedOpId(id))) as u64).collect();
        let tails = |(program, tails): (&Program, &Vec<u64>)| {
            let factors =
                program.launches.iter().map(|it| it.parts.iter().map(|part| factor(part.matched)).fold(0.0, f64::max));
            Vec::from_iter(factors.zip(tails).map(|(factor, &ns)| (ns as f64 * factor) as u64))
        };
        let tail_ns = plan.programs.par_iter().zip(&self.tail_ns).map(tails).collect();
        Self { structure: Arc::clone(&self.structure), wire_ns, tail_ns }
    }

    /// Gives ops other times, each as its latency and the rest. A launch that was done early stays as early, in
    /// proportion.
    pub fn replaced(&self, plan: &Plan, time: impl Fn(MatchedOpId) -> Option<[u64; 2]>) -> Self {
        let (mut new, mut is_set) =
            (self.clone(), Vec::from_iter(plan.programs.iter().map(|it| vec![false; it.launches.len()])));
        for (id, [latency_ns, wire_ns]) in self.ids().filter_map(|id| Some((id, time(id)?))) {
            new.wire_ns[id.index()] = wire_ns;
            for &Member { rank, launch, needs, .. } in self.members(id) {
                let (rank, launch) = (rank.index(), launch.index());
                let is_alone = self.structure.need_counts[rank][launch] <= 1 + u32::from(needs != Needs::Nothing);
                let share = self.tail_ns[rank][launch] as f64 / self.op(id).total_ns.unwrap_or(0).max(1) as f64;
                let early_ns = (share.min(1.0) * latency_ns.saturating_add(wire_ns) as f64) as u64;
                let ns = if needs != Needs::Data && is_alone { early_ns } else { latency_ns };
                let tail = &mut new.tail_ns[rank][launch];
                *tail = if std::mem::replace(&mut is_set[rank][launch], true) { ns.max(*tail) } else { ns };
            }
        }
        new
    }

    /// The recorded times as they would have been if no op had shared a link with another.
    pub fn alone(&self, plan: &Plan, nodes: &Nodes) -> Self {
        let timed = self.ids().filter(|&id| self.wire_ns[id.index()] > 0 && !self.op(id).is_borrowed);
        let Some(first_ns) = timed.clone().map(|id| self.op(id).start_ns).min() else { return self.clone() };
        let mut edges = Vec::from_iter(timed.flat_map(|id| {
            let start_ns = self.op(id).start_ns.abs_diff(first_ns);
            [(start_ns, true, id), (start_ns.saturating_add(self.wire_ns[id.index()]), false, id)]
        }));
        edges.par_sort_unstable();
        let (mut links, mut new) = (Links::new(plan, nodes), self.clone());
        for (t_ns, starts, id) in edges {
            if starts { links.start(id, t_ns) } else { new.wire_ns[id.index()] = links.end(id, t_ns) }
        }
        for (id, lender) in self.ids().filter_map(|id| Some((id, self.op(id).lender?))) {
            new.wire_ns[id.index()] = new.wire_ns[lender.index()];
        }
        new
    }

    /// [`Recorded::total_ns`], less what its wire time has lost since it was recorded.
    pub fn total_ns(&self, id: MatchedOpId) -> Option<u64> {
        let lost_ns = self.structure.wire_ns[id.index()].saturating_sub(self.wire_ns[id.index()]);
        Some(self.op(id).total_ns?.saturating_sub(lost_ns))
    }
}
