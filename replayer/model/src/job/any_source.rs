//! Finds a sender for each receive from any source whose trace does not name one.

use std::collections::{BTreeMap, VecDeque};

use commtrace_schemas::{Op, OpKind, Rank};

use super::{History, Job};

/// Gives each such receive the earliest send that no other receive claims. If none is left, the receive gets a
/// stand-in that never sends, so that it waits for ever, as it did in the job.
pub(super) fn resolve(job: &mut Job) {
    let is_direct = |op: &Op| job.groups.get(&op.key.pg_id).is_some_and(|group| group.comm_id.is_some());
    let open = |op: &Op| op.kind == OpKind::Recv && op.peer.is_none() && !is_direct(op);
    let open_ops = |history: &History| {
        Vec::from_iter(history.op_counts().map(|(id, _)| id).filter(|&id| open(history.shape(id)))).into_iter()
    };
    if !job.ranks.iter().any(|history| history.ops.shapes().any(open) && open_ops(history).next().is_some()) {
        return;
    }
    let mut unclaimed = BTreeMap::<_, BTreeMap<Rank, VecDeque<Option<u64>>>>::new();
    for history in &job.ranks {
        for (call, issue) in history.issues() {
            for op in issue.ops.iter().map(|&op| history.shape(op)).filter(|op| op.kind == OpKind::Send) {
                let senders = unclaimed.entry((op.key.pg_id, op.peer, op.tag)).or_default();
                senders.entry(history.rank).or_default().push_back(call.t_ns());
            }
        }
    }
    for history in &mut job.ranks {
        let rank = history.rank;
        for op in history
            .issues()
            .flat_map(|(_, issue)| &issue.ops)
            .map(|&id| history.shape(id))
            .filter(|op| op.kind == OpKind::Recv)
        {
            let senders = unclaimed.get_mut(&(op.key.pg_id, Some(rank), op.tag));
            senders.and_then(|senders| senders.get_mut(&op.peer?)).and_then(VecDeque::pop_back);
        }
        for id in open_ops(history) {
            let Some(op) = Some(history.shape(id)).filter(|op| op.peer.is_none()) else { continue };
            let senders = unclaimed.entry((op.key.pg_id, Some(rank), op.tag)).or_default();
            let earliest = senders.iter_mut().filter(|(_, sends)| !sends.is_empty()).min_by_key(|(_, sends)| sends[0]);
            let sender = earliest.and_then(|(&sender, sends)| sends.pop_front().map(|_| sender));
            let stand_in = || job.groups.get(&op.key.pg_id)?.ranks.iter().copied().find(|&other| other != rank);
            let (peer, data) = (sender.or_else(stand_in), history.data_mut());
            data.ops.infer(id, |op| op.peer = peer);
            data.has_guessed_sources = true;
        }
    }
}
