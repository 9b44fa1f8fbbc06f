//! One fault of each kind, planted in a healthy program.

use commtrace_analysis::findings::Kind;
use commtrace_schemas::{Dtype, End, EndState, Op, OpKind, Rank, ReduceOp};
use proptest::sample::Index;

use crate::program::{Program, TWIN, WORLD, op};

/// The line of the ops that a fault is planted in.
pub const LINE: u32 = 77;

pub const KINDS: &[Kind] = &[
    Kind::MissingOp,
    Kind::ExtraOp,
    Kind::OpMismatch,
    Kind::SizeMismatch,
    Kind::DtypeMismatch,
    Kind::ReduceOpMismatch,
    Kind::RootMismatch,
    Kind::GroupOrder,
    Kind::P2pCycle,
    Kind::RankDied,
    Kind::RankStalled,
    Kind::NeverWaited,
];

/// Plants a fault on `culprit` before the event with this number, and returns the ranks that are to blame.
pub fn plant(program: &mut Program, kind: Kind, culprit: Rank, event: usize) -> Vec<Rank> {
    let [world, twin] = [WORLD, TWIN].map(|pg_id| program.groups[pg_id.index()].clone());
    let peer = Rank((culprit.0 + 1) % world.ranks.len() as u32);
    let sum = op(OpKind::AllReduce, &world, 2);
    let broadcast = |root| Op { root: Some(root), ..op(OpKind::Broadcast, &world, 2) };
    let (usual, odd) = match kind {
        Kind::MissingOp => (vec![sum], vec![]),
        Kind::ExtraOp => (vec![], vec![sum]),
        Kind::OpMismatch => (vec![sum], vec![op(OpKind::AllGather, &world, 2)]),
        Kind::SizeMismatch => (vec![sum], vec![op(OpKind::AllReduce, &world, 3)]),
        Kind::DtypeMismatch => (vec![sum.clone()], vec![Op { dtype: Dtype::Int32, ..sum }]),
        Kind::ReduceOpMismatch => (vec![sum.clone()], vec![Op { reduce_op: Some(ReduceOp::Max), ..sum }]),
        Kind::RootMismatch => (vec![broadcast(culprit)], vec![broadcast(peer)]),
        Kind::GroupOrder => {
            let other = op(OpKind::AllReduce, &twin, 2);
            (vec![sum.clone(), other.clone()], vec![other, sum])
        }
        Kind::NeverWaited => (vec![sum.clone()], vec![Op { is_async: true, ..sum }]),
        Kind::P2pCycle => {
            let exchange =
                |peer| [OpKind::Recv, OpKind::Send].map(|kind| Op { peer: Some(peer), ..op(kind, &world, 2) });
            let partner = |rank| [(culprit, peer), (peer, culprit)].into_iter().find(|pair| pair.0 == rank);
            program
                .insert(event, LINE, |rank, _| partner(rank).into_iter().flat_map(|pair| exchange(pair.1)).collect());
            return vec![culprit.min(peer), culprit.max(peer)];
        }
        Kind::RankDied | Kind::RankStalled => {
            program.ranks.iter_mut().for_each(|rank| rank.end = End::new(EndState::Stalled));
            let rank = &mut program.ranks[culprit.index()];
            rank.calls.retain(|call| call.event < event);
            if kind == Kind::RankDied {
                rank.end = End { signal: Some(11), ..End::new(EndState::Died) };
            }
            return vec![culprit];
        }
        _ => unreachable!("{kind} is not among the kinds that are planted"),
    };
    program.insert(event, LINE, |rank, _| if rank == culprit { odd.clone() } else { usual.clone() });
    if kind == Kind::NeverWaited {
        let planted = program.ranks[culprit.index()].calls.iter_mut().filter(|call| call.line == LINE);
        planted.for_each(|call| call.wait_after = None);
    }
    vec![culprit]
}

/// Drops, repeats, moves or batches one call of one rank, or ends the rank there. That may or may not be a fault.
pub fn scramble(program: &mut Program, [how, rank, from, to]: [Index; 4]) {
    let calls = &mut rank.get_mut(&mut program.ranks).calls;
    if calls.is_empty() {
        return;
    }
    let (from, to) = (from.index(calls.len()), to.index(calls.len()));
    match how.index(6) {
        0 => drop(calls.remove(from)),
        1 => calls.insert(to, calls[from].clone()),
        2 => calls.truncate(from),
        3 => calls[from].op.member = Some(0),
        4 => calls.swap(from, from.saturating_sub(1)),
        _ => calls.swap(from, to),
    }
}
