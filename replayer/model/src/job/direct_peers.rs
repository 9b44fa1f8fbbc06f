//! Finds a peer for each direct send or receive whose trace does not name one.
//!
//! NCCL tells the peer when it launches the op. It never does if the rank hangs while it connects to its peers, nor for
//! a copy to the rank itself that it skips because it is in place.

use commtrace_schemas::{OpKind, PgId, Rank};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Job;

pub(super) const GUESSED: &str = "NCCL had not yet told the peers of its last sends or receives, so those are guesses";

/// Gives each such op a peer that has the other half of a message left over. If none has, it gets the member that is
/// likeliest to have kept it waiting: one that is not connecting too, and has exchanged the least.
pub(super) fn resolve(job: &mut Job) {
    let is_direct = |pg_id: &PgId| job.groups.get(pg_id).is_some_and(|group| group.comm_id.is_some());
    if !job.groups.keys().any(is_direct) {
        return;
    }
    // By group, source and destination: sends less receives.
    let (mut balance, mut messages) = (FxHashMap::<_, i64>::default(), FxHashMap::<_, usize>::default());
    let (mut open, mut seen) = (Vec::new(), FxHashSet::default());
    for (index, history) in job.ranks.iter().enumerate() {
        for (call, repeats) in history.calls.distinct() {
            let Some(issue) = call.issue().filter(|issue| issue.is_p2p && is_direct(&issue.pg_id)) else { continue };
            for (id, op) in issue.ops.iter().map(|&id| (id, history.shape(id))) {
                let end = End { pg_id: issue.pg_id, rank: history.rank, sends: op.kind == OpKind::Send };
                *messages.entry((end.pg_id, end.rank)).or_default() += repeats;
                match op.peer {
                    Some(peer) => *balance.entry(end.channel(peer)).or_default() += end.sign() * repeats as i64,
                    None if seen.insert((index, id)) => open.push((index, id, end, call.is_done())),
                    None => {}
                }
            }
        }
    }
    let connecting = FxHashSet::from_iter(open.iter().filter(|it| !it.3).map(|it| (it.2.pg_id, it.2.rank)));
    for (index, id, end, has_completed) in open {
        let (group, history) = (&job.groups[&end.pg_id], job.ranks[index].data_mut());
        if group.guessed {
            continue;
        } else if has_completed {
            history.ops.infer(id, |op| op.peer = Some(end.rank));
            continue;
        }
        let others = || group.ranks.iter().copied().filter(|&other| other != end.rank);
        let has_other_half = |&peer: &Rank| balance.get(&end.channel(peer)).is_some_and(|it| it * end.sign() < 0);
        let activity = |&peer: &Rank| (connecting.contains(&(end.pg_id, peer)), messages.get(&(end.pg_id, peer)));
        let peer = others().find(has_other_half).or_else(|| others().min_by_key(activity)).unwrap_or(end.rank);
        *balance.entry(end.channel(peer)).or_default() += end.sign();
        history.ops.infer(id, |op| op.peer = Some(peer));
        if !history.notes.iter().any(|note| note == GUESSED) {
            history.notes.push(GUESSED.to_owned());
        }
    }
}

/// One end of a message.
#[derive(Clone, Copy)]
struct End {
    pg_id: PgId,
    rank: Rank,
    sends: bool,
}

impl End {
    fn channel(self, peer: Rank) -> (PgId, [Rank; 2]) {
        (self.pg_id, if self.sends { [self.rank, peer] } else { [peer, self.rank] })
    }

    fn sign(self) -> i64 {
        if self.sends { 1 } else { -1 }
    }
}
