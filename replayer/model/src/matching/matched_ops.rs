//! The ops that meet. They are stored rank by rank, so a rank that never comes costs nothing.

use commtrace_schemas::Rank;
use rayon::prelude::*;

use crate::{CallId, CommId, Difference, Job, MatchedOpId, OpId, Transfer};

/// The matched ops that follow each other in one order: a communicator's collectives, or its messages in one direction.
#[derive(Clone, Debug)]
pub struct Sequence {
    pub comm: CommId,
    /// The sender and the receiver, if it is of messages.
    pub message: Option<[Rank; 2]>,
    /// How many ranks each of its matched ops needs.
    pub size: usize,
    /// Those that issue any of its ops, in the order of their positions.
    pub(super) members: Vec<Member>,
    /// How many of its matched ops have all their ranks.
    pub(super) full: usize,
    /// Never empty.
    pub(super) ids: Vec<MatchedOpId>,
}

#[derive(Clone, Debug)]
pub(super) struct Member {
    pub rank: Rank,
    pub position: u32,
    pub ops: Vec<(CallId, OpId)>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct MatchedOpRow {
    pub sequence: u32,
    pub ordinal: u32,
    pub repeats: u32,
    pub is_first: bool,
    pub connects: bool,
    pub is_chosen: bool,
    pub verdict: Verdict,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Verdict {
    Agreed,
    Differs(Difference),
    Skipped,
}

#[derive(Clone, Debug, Default)]
pub struct MatchedOps {
    pub sequences: Vec<Sequence>,
    /// In the order of their lowest ranks, and of those ranks' calls.
    pub(super) rows: Vec<MatchedOpRow>,
}

/// One collective, or one message, across the ranks that take part.
#[derive(Clone, Copy, Debug)]
pub struct MatchedOp<'a> {
    pub id: MatchedOpId,
    /// The place of `sequence` in [`MatchedOps::sequences`].
    pub sequence_index: usize,
    pub sequence: &'a Sequence,
    pub comm: CommId,
    /// The sender and the receiver, if it is a message.
    pub message: Option<[Rank; 2]>,
    /// How many of its sequence come before it in the plan.
    pub ordinal: usize,
    /// How many of the job's it stands for. See [`crate::Selection`].
    pub repeats: usize,
    /// Whether none came before it in the job, also before the trace begins. Custom ops do not count.
    pub is_first: bool,
    /// Whether NCCL connects its ranks in it, which stops their hosts.
    pub connects: bool,
    /// Ranks that disagree on an op never complete it.
    pub difference: Option<Difference>,
    /// Whether it is left out of the programs: one of its ops cannot be replayed, or is not in the chosen steps.
    pub skipped: bool,
    /// Whether it lies in the chosen steps on all its ranks.
    pub is_chosen: bool,
}

/// One rank's part in a matched op.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Participant {
    pub rank: Rank,
    pub call: CallId,
    pub op: OpId,
}

impl MatchedOps {
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    #[inline]
    pub fn get(&self, id: MatchedOpId) -> MatchedOp<'_> {
        let MatchedOpRow { sequence, ordinal, repeats, is_first, connects, is_chosen, verdict } = self.rows[id.index()];
        let sequence_index = sequence as usize;
        let sequence @ &Sequence { comm, message, .. } = &self.sequences[sequence_index];
        let (ordinal, repeats, skipped) = (ordinal as usize, repeats as usize, matches!(verdict, Verdict::Skipped));
        let difference = if let Verdict::Differs(difference) = verdict { Some(difference) } else { None };
        MatchedOp {
            id,
            sequence_index,
            sequence,
            comm,
            message,
            ordinal,
            repeats,
            is_first,
            connects,
            difference,
            skipped,
            is_chosen,
        }
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = MatchedOp<'_>> + Clone {
        (0..self.len()).map(|index| self.get(MatchedOpId::new(index)))
    }

    pub fn par_iter(&self) -> impl IndexedParallelIterator<Item = MatchedOp<'_>> {
        (0..self.len()).into_par_iter().map(|index| self.get(MatchedOpId::new(index)))
    }

    /// Those of one sequence, in order.
    pub fn of<'a>(&'a self, sequence: &'a Sequence) -> impl DoubleEndedIterator<Item = MatchedOp<'a>> + Clone {
        sequence.ids.iter().map(|&id| self.get(id))
    }
}

impl Sequence {
    /// Its matched ops, in order.
    pub fn ids(&self) -> &[MatchedOpId] {
        &self.ids
    }

    /// Those of the rank at a position, in order.
    #[inline]
    pub fn ops(&self, position: usize) -> &[(CallId, OpId)] {
        self.member(position).map_or(&[], |member| &member.ops)
    }

    /// How many of its matched ops have all their ranks.
    pub fn full(&self) -> usize {
        self.full
    }

    #[inline]
    pub fn participant(&self, ordinal: usize, position: usize) -> Option<Participant> {
        self.member(position)?.participant(ordinal)
    }

    /// For each rank that issues any of its ops, those ops in order.
    pub fn by_rank(&self) -> impl Iterator<Item = (Rank, &[(CallId, OpId)])> + Clone {
        self.members.iter().map(|member| (member.rank, &member.ops[..]))
    }

    #[inline]
    fn member(&self, position: usize) -> Option<&Member> {
        let search = || self.members.binary_search_by_key(&position, |member| member.position as usize).ok();
        self.members.get(if self.members.len() == self.size { position } else { search()? })
    }
}

impl Member {
    #[inline]
    fn participant(&self, ordinal: usize) -> Option<Participant> {
        self.ops.get(ordinal).map(|&(call, op)| Participant { rank: self.rank, call, op })
    }
}

impl<'a> MatchedOp<'a> {
    /// How many ranks it needs.
    #[inline]
    pub fn size(self) -> usize {
        self.sequence.size
    }

    /// Whether all of those issue their ops.
    #[inline]
    pub fn is_full(self) -> bool {
        self.ordinal < self.sequence.full
    }

    #[inline]
    pub fn participant(self, position: usize) -> Option<Participant> {
        self.sequence.participant(self.ordinal, position)
    }

    /// The ranks that issue their ops, in the order of their positions. There is at least one.
    #[inline]
    pub fn participants(self) -> impl Iterator<Item = Participant> + Clone + use<'a> {
        self.sequence.members.iter().filter_map(move |member| member.participant(self.ordinal))
    }

    /// The same, each after its position.
    pub fn positions(self) -> impl Iterator<Item = (usize, Participant)> + use<'a> {
        self.sequence
            .members
            .iter()
            .filter_map(move |member| Some((member.position as usize, member.participant(self.ordinal)?)))
    }
}

impl Participant {
    /// What the op moves, or else why it cannot be replayed.
    pub fn transfer(&self, job: &Job) -> Result<Transfer, String> {
        Transfer::of(job, self.rank, &job.rank(self.rank).op(self.op))
    }
}
