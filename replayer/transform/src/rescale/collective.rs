//! One collective as all its ranks together see it, and each rank's op made from that.

use commtrace_schemas::{Dtype, Op, OpKind, Rank};

use commtrace_model::custom::lacks_receipts;

/// A cell of an all-to-all of which no rank in the trace speaks.
const UNSEEN: u64 = u64::MAX;

#[derive(Clone)]
pub(super) struct Collective {
    pub kind: OpKind,
    pub dtype: Dtype,
    /// The root's position in the group.
    pub root: Option<usize>,
    pub shares: Shares,
}

/// In elements, and by position in the group.
#[derive(Clone, PartialEq)]
pub(super) enum Shares {
    Unknown,
    /// Every rank's share; in an all-to-all, what each sends to each.
    Even(u64),
    Each(Vec<u64>),
    /// An all-to-all, by sender and then by receiver.
    Pairs(Vec<Vec<u64>>),
}

/// Whether an op's buffers have a part for each rank of its group.
pub(super) fn is_divided(kind: OpKind) -> bool {
    use OpKind::*;
    matches!(kind, AllGather | ReduceScatter | AllToAll | Gather | Scatter)
}

impl Collective {
    pub fn new(op: &Op, root: Option<usize>) -> Self {
        Self { kind: op.kind, dtype: op.dtype, root, shares: Shares::Unknown }
    }

    /// Takes in the op of the rank at `position` among `size`.
    pub fn observe(&mut self, op: &Op, position: usize, size: usize) {
        let part = |total: Option<u64>| total.filter(|it| it.is_multiple_of(size as u64)).map(|it| it / size as u64);
        let (own, splits) = match op.kind {
            _ if op.kind != self.kind => return,
            OpKind::AllToAll => {
                let side = |splits: &[u64], total| match splits.len() {
                    0 => part(total).map(|share| vec![share; size]),
                    given => (given == size).then(|| splits.to_vec()),
                };
                let only_sends = lacks_receipts(op) && op.out_splits.is_empty();
                let even = op.in_splits.is_empty() && op.out_splits.is_empty() && op.in_count == op.out_count;
                match (&self.shares, part(op.in_count).filter(|_| even)) {
                    (Shares::Unknown | Shares::Even(_), Some(share)) => self.shares = Shares::Even(share),
                    _ => {
                        let received = side(&op.out_splits, op.out_count).or(only_sends.then(Vec::new));
                        if let Some(sides) = side(&op.in_splits, op.in_count).zip(received) {
                            self.observe_pairs(sides, position);
                        }
                    }
                }
                return;
            }
            OpKind::AllGather | OpKind::Gather => (op.in_count.or(part(op.out_count)), &op.out_splits),
            OpKind::ReduceScatter | OpKind::Scatter => (op.out_count.or(part(op.in_count)), &op.in_splits),
            _ => (op.in_count.max(op.out_count), &op.in_splits),
        };
        match (&mut self.shares, own) {
            _ if is_divided(op.kind) && splits.len() == size => self.shares = Shares::Each(splits.clone()),
            (Shares::Unknown, Some(own)) => self.shares = Shares::Even(own),
            (Shares::Each(shares), Some(own)) => shares[position] = own,
            (&mut Shares::Even(share), Some(own)) if own != share && is_divided(op.kind) => {
                self.shares = Shares::Each((0..size).map(|at| if at == position { own } else { share }).collect());
            }
            _ => {}
        }
    }

    /// `received` is empty for a custom op that says only what it sends.
    fn observe_pairs(&mut self, (sent, received): (Vec<u64>, Vec<u64>), position: usize) {
        let size = sent.len();
        let mut rows = match std::mem::replace(&mut self.shares, Shares::Unknown) {
            Shares::Pairs(rows) => rows,
            Shares::Even(share) => vec![vec![share; size]; size],
            _ => vec![vec![UNSEEN; size]; size],
        };
        rows.iter_mut().zip(received).for_each(|(row, count)| row[position] = count);
        rows[position] = sent;
        self.shares = Shares::Pairs(rows);
    }

    /// Gives two ranks that are both absent what a known rank sends to the one that is as far from it.
    pub fn settle(&mut self) {
        let Shares::Pairs(rows) = &mut self.shares else { return };
        let (size, known) = (rows.len(), rows.iter().position(|row| !row.contains(&UNSEEN)).unwrap_or(0));
        let model = rows[known].clone();
        for (from, row) in rows.iter_mut().enumerate() {
            for (to, cell) in row.iter_mut().enumerate().filter(|(_, cell)| **cell == UNSEEN) {
                *cell = model[(to + size + known - from) % size];
            }
        }
    }

    /// The sum of the shares among `size` ranks; in an all-to-all, what the first rank sends.
    pub fn total(&self, size: usize) -> u64 {
        match &self.shares {
            Shares::Unknown => 0,
            Shares::Even(share) => share.saturating_mul(size as u64),
            Shares::Each(shares) => sum(shares),
            Shares::Pairs(rows) => sum(&rows[0]),
        }
    }

    /// Makes `op` that of the member at `position`. `row_of` gives each member's row, where members share rows.
    pub fn write(&self, op: &mut Op, members: &[Rank], position: usize, row_of: impl Fn(usize) -> usize) {
        if op.kind != self.kind {
            return;
        }
        op.dims.clear();
        (op.dtype, op.root) = (self.dtype, self.root.map(|root| members[root]));
        let whole = |splits: Vec<u64>| (Some(sum(&splits)), splits);
        let (own, all) = match &self.shares {
            Shares::Unknown => return,
            Shares::Even(share) => ((Some(*share), Vec::new()), (Some(self.total(members.len())), Vec::new())),
            Shares::Each(shares) => ((Some(shares[position]), Vec::new()), whole(shares.clone())),
            Shares::Pairs(rows) => {
                (op.in_count, op.in_splits) = whole(rows[row_of(position)].clone());
                (op.out_count, op.out_splits) =
                    whole((0..members.len()).map(|from| rows[row_of(from)][position]).collect());
                return;
            }
        };
        let (is_root, none) = (position == self.root.unwrap_or(0), (Some(0), Vec::new()));
        ((op.in_count, op.in_splits), (op.out_count, op.out_splits)) = match op.kind {
            OpKind::AllToAll => (all.clone(), all),
            OpKind::AllGather => (own, all),
            OpKind::ReduceScatter => (all, own),
            OpKind::Gather => (own, if is_root { all } else { none }),
            OpKind::Scatter => (if is_root { all } else { none }, own),
            _ => (own.clone(), own),
        };
    }
}

pub(super) fn sum(shares: &[u64]) -> u64 {
    shares.iter().copied().fold(0, u64::saturating_add)
}
