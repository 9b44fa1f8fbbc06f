//! The data that one op moves on one rank, checked and with nothing left implicit.

use commtrace_schemas::{Difference, Dtype, Op, OpKind, Rank, ReduceOp};
use serde::{Deserialize, Serialize};

use crate::{Job, custom};

/// An op may have at most this many bytes, so that sums over sizes cannot overflow.
const MAX_BYTES: u64 = 1 << 44;

/// An op as a backend runs it. Ranks are positions: in the group for a collective, and 0 for the sender and 1 for the
/// receiver of a message.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Transfer {
    /// For a custom op, the kind that it is like.
    pub kind: OpKind,
    /// The name of a custom op.
    pub name: Option<String>,
    pub dtype: Dtype,
    pub reduction: Option<ReduceOp>,
    /// How many ranks take part.
    pub size: usize,
    pub position: usize,
    /// 0 for a kind that has no root, and where the trace does not name it.
    pub root: usize,
    pub in_count: u64,
    pub out_count: u64,
    pub in_place: bool,
    /// Whether torch moves each rank's share with an NCCL call of its own, even if the shares are equal.
    pub by_share: bool,
    /// Empty for equal shares.
    in_splits: Vec<u64>,
    out_splits: Vec<u64>,
}

impl Transfer {
    /// What `op` moves on `rank`, or else why it cannot be replayed.
    pub fn of(job: &Job, rank: Rank, op: &Op) -> Result<Self, String> {
        use OpKind::*;
        let pg_id = op.key.pg_id;
        let group = job.groups.get(&pg_id).ok_or_else(|| format!("group {pg_id} is not defined"))?;
        let place = |role, rank| job.position(pg_id, rank).ok_or_else(|| format!("its {role} is not in group {pg_id}"));
        let (mut size, mut position) = (group.ranks.len(), place("rank", rank)?);
        if op.kind.is_p2p() {
            place("peer", op.peer.ok_or("it names no peer")?)?;
            (size, position) = (2, usize::from(op.kind == Recv));
        }
        let root = op.root.filter(|_| op.kind.has_root()).map_or(Ok(0), |root| place("root", root))?;
        let dtype = if op.kind == Barrier { Dtype::Float32 } else { op.dtype };
        let counts = (op.in_count, op.out_count);
        let known = |count: Option<u64>| count.ok_or("its size is not known");
        let (either, at_root) = (known(counts.0.max(counts.1)), u64::from(position == root));
        let whole = |share: u64| share.saturating_mul(size as u64);
        let (in_count, out_count) = match op.kind {
            Unknown => return Err("its kind is not known".to_owned()),
            Custom => return Err("it is a custom op that is like no other kind".to_owned()),
            Barrier => (0, 0),
            AllReduce | Broadcast | Reduce => (either?, either?),
            AllGather => (known(counts.0)?, counts.1.unwrap_or(whole(known(counts.0)?))),
            ReduceScatter => (counts.0.unwrap_or(whole(known(counts.1)?)), known(counts.1)?),
            AllToAll if op.like.is_some() && counts.0.is_some() => {
                (known(counts.0)?, counts.1.ok_or("what it receives does not follow from what its partners send")?)
            }
            AllToAll => (known(counts.0)?, known(counts.1)?),
            Gather => (known(counts.0)?, at_root * counts.1.unwrap_or(whole(known(counts.0)?))),
            Scatter => (at_root * counts.0.unwrap_or(whole(known(counts.1)?)), known(counts.1)?),
            Send => (either?, 0),
            Recv => (0, either?),
        };
        if in_count.max(out_count).saturating_mul(dtype.size().ok_or("its dtype is not known")?) > MAX_BYTES {
            return Err("it is larger than 16 TiB".to_owned());
        }
        let split_in = matches!(op.kind, ReduceScatter | AllToAll) || (op.kind == Scatter && position == root);
        let split_out = matches!(op.kind, AllGather | AllToAll) || (op.kind == Gather && position == root);
        let by_share = match op.kind {
            AllToAll => op.scattered || !op.in_splits.is_empty() || !op.out_splits.is_empty(),
            _ => op.scattered && group.nccl2,
        };
        let transfer = Self {
            kind: op.kind,
            name: op.like.map(|_| custom::name(op).to_owned()),
            dtype,
            reduction: op.reduction().map(|found| if found == ReduceOp::Unknown { ReduceOp::Sum } else { found }),
            size,
            position,
            root,
            in_count,
            out_count,
            in_place: op.in_place,
            by_share,
            in_splits: if split_in { shares("input", &op.in_splits, in_count, size)? } else { Vec::new() },
            out_splits: if split_out { shares("output", &op.out_splits, out_count, size)? } else { Vec::new() },
        };
        if transfer.sent_to(position) != transfer.received_from(position) && !op.kind.is_p2p() {
            return Err("its input and output disagree on the rank's own share".to_owned());
        }
        Ok(transfer)
    }

    pub fn element_bytes(&self) -> u64 {
        self.dtype.size().unwrap_or(1)
    }

    /// Whether the ranks' shares differ in size.
    pub fn is_uneven(&self) -> bool {
        !self.in_splits.is_empty() || !self.out_splits.is_empty()
    }

    /// An all-to-all like this one, with so many elements for each position and from each.
    pub fn with_splits(&self, in_splits: Vec<u64>, out_splits: Vec<u64>) -> Self {
        let (in_count, out_count) = (in_splits.iter().sum(), out_splits.iter().sum());
        Self { in_count, out_count, in_splits, out_splits, name: self.name.clone(), ..*self }
    }

    /// How many elements of the input bear on the output at position `to`.
    #[inline]
    pub fn sent_to(&self, to: usize) -> u64 {
        match self.kind {
            OpKind::ReduceScatter | OpKind::AllToAll | OpKind::Scatter => {
                self.share(&self.in_splits, self.in_count, to)
            }
            OpKind::Broadcast if self.position != self.root => 0,
            OpKind::Reduce | OpKind::Gather if to != self.root => 0,
            OpKind::Send if to != 1 => 0,
            _ => self.in_count,
        }
    }

    /// How many elements of the output depend on the input at position `from`.
    #[inline]
    pub fn received_from(&self, from: usize) -> u64 {
        match self.kind {
            OpKind::AllGather | OpKind::AllToAll | OpKind::Gather => self.share(&self.out_splits, self.out_count, from),
            OpKind::Broadcast | OpKind::Scatter if from != self.root => 0,
            OpKind::Reduce if self.position != self.root => 0,
            OpKind::Recv if from != 0 => 0,
            _ => self.out_count,
        }
    }

    /// Where in the input the elements for position `to` begin.
    pub fn in_offset(&self, to: usize) -> u64 {
        let split = matches!(self.kind, OpKind::ReduceScatter | OpKind::AllToAll | OpKind::Scatter);
        if split { self.offset(&self.in_splits, self.in_count, to) } else { 0 }
    }

    /// Where in the output the elements from position `from` begin.
    pub fn out_offset(&self, from: usize) -> u64 {
        let split = matches!(self.kind, OpKind::AllGather | OpKind::AllToAll | OpKind::Gather);
        if split { self.offset(&self.out_splits, self.out_count, from) } else { 0 }
    }

    fn share(&self, splits: &[u64], total: u64, position: usize) -> u64 {
        splits.get(position).copied().unwrap_or_else(|| total / self.size as u64)
    }

    fn offset(&self, splits: &[u64], total: u64, position: usize) -> u64 {
        if splits.is_empty() { total / self.size as u64 * position as u64 } else { splits[..position].iter().sum() }
    }

    /// How two ranks' views of one op differ, if they do.
    pub fn difference(&self, other: &Self) -> Option<Difference> {
        let sizes_fit = || match self.kind {
            OpKind::AllReduce | OpKind::Broadcast | OpKind::Reduce => self.in_count == other.in_count,
            _ => {
                self.sent_to(other.position) == other.received_from(self.position)
                    && other.sent_to(self.position) == self.received_from(other.position)
                    && (self.kind != OpKind::AllGather || self.out_splits.iter().eq(&other.out_splits))
                    && (self.kind != OpKind::ReduceScatter || self.in_splits.iter().eq(&other.in_splits))
            }
        };
        // The two ends of a message may well have different names.
        if (self.kind, &self.name) != (other.kind, &other.name) && !(self.kind.is_p2p() && other.kind.is_p2p()) {
            Some(Difference::Kind)
        } else if self.dtype != other.dtype {
            Some(Difference::Dtype)
        } else if self.root != other.root {
            Some(Difference::Root)
        } else if !sizes_fit() {
            Some(Difference::Size)
        } else {
            (self.reduction != other.reduction).then_some(Difference::ReduceOp)
        }
    }

    /// How the views of all the ranks that take part in one op differ, if they do.
    pub fn difference_among(views: &[Self]) -> Option<Difference> {
        let first = views.first()?;
        // Agreement with one rank and with the root is enough, except on the shares of an all-to-all.
        let pivots = views.iter().filter(|view| view.position == first.position || view.position == first.root);
        let pairwise = first.kind == OpKind::AllToAll && views.iter().any(Self::is_uneven);
        let fit = |a: &Self| views.iter().all(|b| a.sent_to(b.position) == b.received_from(a.position));
        pivots
            .flat_map(|pivot| {
                views.iter().filter(|view| view.position != pivot.position).filter_map(|view| pivot.difference(view))
            })
            .chain((pairwise && !views.iter().all(fit)).then_some(Difference::Size))
            .min()
    }
}

/// Checks that `splits` divides `total` among `size` ranks. The result is empty if the shares are equal.
fn shares(side: &str, splits: &[u64], total: u64, size: usize) -> Result<Vec<u64>, String> {
    if splits.is_empty() {
        let even = total.is_multiple_of(size as u64);
        return even.then(Vec::new).ok_or_else(|| format!("its {side} does not divide among {size} ranks"));
    }
    if splits.len() != size || splits.iter().try_fold(0u64, |sum, &share| sum.checked_add(share)) != Some(total) {
        return Err(format!("its {side} splits are not {size} numbers that add up to its size"));
    }
    Ok(if splits.iter().all(|&share| share == splits[0]) { Vec::new() } else { splits.to_vec() })
}
