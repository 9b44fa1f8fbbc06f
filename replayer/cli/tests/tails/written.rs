//! Jobs with what random programs lack: batches, graphs, events, receives from any source, and ranks of unequal rates.

use std::collections::HashMap;

use commtrace_analysis::findings::Kind;
use commtrace_analysis::tails::{check_tails_first, check_whole, verdict};
use commtrace_schemas::*;
use commtrace_transform::tail::{LeftOut, aligned_trace};

use crate::traces::without_oldest;
use crate::{FIRST_TAIL, OPTIONS, assert_healthy};

const WORLD: PgId = PgId(0);
const OTHER: PgId = PgId(1);

/// One rank's records, with returns and times.
#[derive(Default)]
struct Log {
    entries: Vec<Entry>,
    seqs: HashMap<(PgId, bool), u64>,
}

impl Log {
    fn put(&mut self, record: impl Into<Record>) {
        self.entries.push(Entry::at(1000 * self.entries.len() as u64, record));
    }

    fn call(&mut self, record: impl Into<Record>) {
        self.put(record);
        self.put(Return::default());
    }

    /// An async op with the next key.
    fn op(&mut self, pg_id: PgId, kind: OpKind, peer: Option<u32>) -> Op {
        let seq = *self.seqs.entry((pg_id, kind.is_p2p())).and_modify(|seq| *seq += 1).or_insert(1);
        let (in_count, out_count) = (Some(u64::from(kind != OpKind::Recv)), Some(u64::from(kind != OpKind::Send)));
        let (key, peer) = (OpKey { seq, is_p2p: kind.is_p2p(), pg_id }, peer.map(Rank));
        Op { key, kind, dtype: Dtype::Float32, in_count, out_count, is_async: true, peer, ..Op::default() }
    }

    fn issue(&mut self, pg_id: PgId, kind: OpKind, peer: Option<u32>) -> OpKey {
        let op = self.op(pg_id, kind, peer);
        self.call(op.clone());
        op.key
    }

    fn wait(&mut self, key: OpKey, member: Option<u32>) {
        self.call(Wait { key: Some(key), member, ..Wait::default() });
        self.put(Done { key: Some(key), member, ..Done::default() });
    }

    fn run(&mut self, pg_id: PgId, kind: OpKind, peer: Option<u32>) -> OpKey {
        let key = self.issue(pg_id, kind, peer);
        self.wait(key, None);
        key
    }

    fn step(&mut self) {
        self.put(Step { source: StepSource::User, ..Step::default() });
    }
}

/// A job with two groups of all ranks. A rank that writes no `end` has finished.
fn job(world_size: u32, backend: &str, write: impl Fn(&mut Log, u32)) -> Trace {
    let (ranks, backend) = (Vec::from_iter((0..world_size).map(Rank)), Some(backend.to_owned()));
    let group = |pg_id| Group { pg_id, ranks: ranks.clone(), backend: backend.clone(), ..Group::default() };
    let records = |&rank: &Rank| {
        let mut log = Log::default();
        log.put(End::new(EndState::Finished));
        [WORLD, OTHER].into_iter().for_each(|pg_id| log.call(NewGroup { pg_id, ..NewGroup::default() }));
        write(&mut log, rank.0);
        (rank, log.entries)
    };
    let run = Run { world_size, ..Run::default() };
    Trace::from_records(run, [WORLD, OTHER].map(group).into(), ranks.iter().map(records).collect())
}

/// Cuts the ranks at many points, asserts that the job is healthy from there, and returns where it was aligned.
fn cut_everywhere(trace: &Trace) -> Vec<LeftOut> {
    let ops = assert_healthy(trace);
    let cut = |first: usize| {
        let (aligned, left_out) =
            aligned_trace(&without_oldest(trace, |rank, _| (first * (1 + 6 * rank.index())) % 61));
        let left = assert_healthy(&aligned);
        let left_out = left_out?;
        assert!(left + left_out.ops as usize == ops && 2 * left > ops, "{left} of {ops} ops are left");
        Some(left_out)
    };
    let cuts: Vec<_> = (0..61).filter_map(cut).collect();
    assert!(cuts.len() > 40);
    cuts
}

#[test]
fn batches_graphs_and_events_are_cut_at_a_step() {
    let trace = job(3, "nccl", |log, rank| {
        log.run(WORLD, OpKind::AllReduce, None);
        log.put(GraphCapture::default());
        for _ in 0..2 {
            let op = log.op(OTHER, OpKind::AllReduce, None);
            log.put(Op { graph: Some(GraphId(0)), is_async: false, ..op });
        }
        for launch in 1..30 {
            let send = log.op(WORLD, OpKind::Send, Some((rank + 1) % 3));
            let (kind, peer, key) = (OpKind::Recv, Some(Rank((rank + 2) % 3)), send.key);
            log.put(Op { member: Some(0), ..send.clone() });
            log.call(Op { member: Some(1), kind, peer, in_count: Some(0), out_count: Some(1), ..send });
            log.call(GraphLaunch::default());
            log.put(EventRecord { event: EventId(launch), ..EventRecord::default() });
            log.step();
            log.put(StreamWait { event: EventId(launch), stream: StreamId(1), ..StreamWait::default() });
            log.wait(key, None);
            log.put(Done { launch: Some(launch.into()), ..Done::default() });
        }
    });
    assert!(cut_everywhere(&trace).iter().all(|cut| cut.step.is_some() && cut.is_settled && cut.is_in_step(None)));
}

#[test]
fn a_pipeline_that_is_never_empty_loses_single_ops_of_its_batches_and_graphs() {
    for in_graph in [false, true] {
        let trace = job(2, "nccl", |log, rank| {
            let (peer, graph) = (Some(1 - rank), in_graph.then_some(GraphId(0)));
            // Each rank's batch has this round's send and the receive for the last round's.
            let exchange = |log: &mut Log| {
                let send = Op { graph, member: Some(0), is_async: !in_graph, ..log.op(WORLD, OpKind::Send, peer) };
                log.put(send.clone());
                log.put(Op { member: Some(1), kind: OpKind::Recv, in_count: Some(0), out_count: Some(1), ..send });
                send.key
            };
            let lone = |log: &mut Log, kind| {
                let op = Op { member: Some(0), ..log.op(WORLD, kind, peer) };
                log.call(op.clone());
                log.wait(op.key, None);
            };
            log.run(WORLD, OpKind::AllReduce, None);
            if in_graph {
                log.put(GraphCapture::default());
                exchange(log);
            }
            (rank == 0).then(|| lone(log, OpKind::Send));
            for _ in 0..60 {
                if in_graph {
                    log.call(GraphLaunch::default());
                } else {
                    let key = exchange(log);
                    log.put(Return::default());
                    (0..2).for_each(|member| log.wait(key, Some(member)));
                }
            }
            (rank == 1).then(|| lone(log, OpKind::Recv));
        });
        // No point lines up, so the ops must add up without one. Such a job needs a library that buffers its sends.
        let ops = check_whole(&trace, OPTIONS).diagnosis.ops;
        for first in 12..40 {
            let (aligned, left_out) = aligned_trace(&without_oldest(&trace, |rank, _| first + 7 * rank.index()));
            let (left_out, diagnosis) = (left_out.unwrap(), check_whole(&aligned, OPTIONS).diagnosis);
            assert!(
                !diagnosis.has_error() && diagnosis.notes.is_empty(),
                "{diagnosis:?}\n{}",
                crate::traces::lines(&aligned)
            );
            assert!(diagnosis.findings.iter().all(|finding| finding.kind != Kind::NeverWaited));
            assert!(left_out.is_settled && diagnosis.ops + left_out.ops as usize == ops && 2 * diagnosis.ops > ops);
        }
    }
}

#[test]
fn messages_whose_peers_come_later_are_paired_wherever_the_records_begin() {
    for (batch, tag) in [(1, 0), (1, 5), (3, 0)] {
        let trace = job(2, "gloo", |log, rank| {
            for round in 0..60 {
                let (is_send, peer) = (rank == 0, Rank(1 - rank));
                let op = log.op(WORLD, if is_send { OpKind::Send } else { OpKind::Recv }, None);
                let members = (0..batch).map(|member| (batch > 1).then_some(member));
                for member in members.clone() {
                    let count = u64::from(1 + (round * batch + member.unwrap_or(0)) % 7);
                    let [in_count, out_count] = [op.in_count, op.out_count].map(|it| it.map(|it| it * count));
                    log.put(Op { member, tag, in_count, out_count, ..op.clone() });
                }
                members.for_each(|member| log.put(Source { key: op.key, peer, member, is_send, tag, graph: None }));
                log.put(Return::default());
                log.wait(op.key, None);
            }
        });
        cut_everywhere(&trace);
    }
}

#[test]
fn a_server_that_receives_from_any_source_lines_up_with_its_slower_clients() {
    let trace = job(3, "gloo", |log, rank| {
        for client in (0..60).map(|round| 1 + u32::from(round % 3 == 0)) {
            if rank == 0 {
                let key = log.run(WORLD, OpKind::Recv, None);
                log.put(Source { key, peer: Rank(client), ..Source::default() });
                log.run(WORLD, OpKind::Send, Some(client));
            } else if rank == client {
                log.run(WORLD, OpKind::Send, Some(0));
                log.run(WORLD, OpKind::Recv, Some(0));
                log.step();
            }
        }
    });
    cut_everywhere(&trace);
}

#[test]
fn a_receive_that_waits_for_the_whole_job_costs_only_its_own_send() {
    let trace = job(2, "gloo", |log, rank| {
        log.run(OTHER, [OpKind::Recv, OpKind::Send][rank as usize], Some(1 - rank));
        let listening = (rank == 0).then(|| log.issue(OTHER, OpKind::Recv, Some(1)));
        for _ in 0..40 {
            log.run(WORLD, OpKind::AllReduce, None);
            log.step();
        }
        match listening {
            Some(key) => log.wait(key, None),
            None => drop(log.run(OTHER, OpKind::Send, Some(0))),
        }
    });
    assert!(cut_everywhere(&trace).iter().all(|cut| cut.step.is_some()));
}

/// Rank 2 stops after three ops. The others issue a fourth, and go on with each other.
fn outlived(end: EndState) -> Trace {
    job(3, "nccl", |log, rank| {
        (0..3).for_each(|_| _ = log.run(WORLD, OpKind::AllReduce, None));
        if rank == 2 {
            return log.put(End { signal: Some(11).filter(|_| end == EndState::Died), ..End::new(end) });
        }
        log.issue(WORLD, OpKind::AllReduce, None);
        (0..200).for_each(|_| _ = log.run(OTHER, [OpKind::Send, OpKind::Recv][rank as usize], Some(1 - rank)));
        log.put(End::new(EndState::Stalled));
    })
}

#[test]
fn a_rank_that_stopped_before_the_others_oldest_records_is_still_named() {
    let wrapped = without_oldest(&outlived(EndState::Died), |rank, len| if rank.0 == 2 { 0 } else { len / 2 });
    let diagnosis = check_whole(&wrapped, OPTIONS).diagnosis;
    assert_eq!((diagnosis.findings[0].kind, &diagnosis.findings[0].culprits[..]), (Kind::RankDied, &[Rank(2)][..]));
    assert!(diagnosis.notes[0].starts_with("rank 2: it lacks 1 collective(s) on group 0"), "{:?}", diagnosis.notes);
}

#[test]
fn a_tail_is_widened_to_the_op_that_a_rank_never_came_to() {
    let trace = outlived(EndState::Finished);
    let (first, whole) = (check_tails_first(&trace, OPTIONS, FIRST_TAIL), check_whole(&trace, OPTIONS));
    assert_eq!(
        (verdict(&first.diagnosis), whole.diagnosis.findings[0].kind),
        (verdict(&whole.diagnosis), Kind::MissingOp)
    );
}

#[test]
fn a_tail_is_widened_to_the_first_op_that_never_completed_under_hosts_that_ran_ahead() {
    let trace = job(2, "nccl", |log, _| {
        log.put(Device { tracks_completion: true, ..Device::default() });
        (0..1000).for_each(|_| _ = log.run(WORLD, OpKind::AllReduce, None));
        (0..50).for_each(|_| _ = log.issue(WORLD, OpKind::AllReduce, None));
        log.put(End::new(EndState::Stalled));
    });
    let first = check_tails_first(&trace, OPTIONS, FIRST_TAIL);
    let finding = &first.diagnosis.findings[0];
    assert_eq!((first.is_tail, finding.kind, finding.key.unwrap().seq), (true, Kind::UnexplainedHang, 1001));
}

#[test]
fn an_old_disagreement_that_the_job_got_past_is_found_or_noted() {
    let trace = job(3, "nccl", |log, rank| {
        let op = log.op(WORLD, OpKind::AllReduce, None);
        log.call(Op { reduce_op: (rank == 1).then_some(ReduceOp::Max), ..op.clone() });
        log.wait(op.key, None);
        (0..200).for_each(|_| _ = log.run(WORLD, OpKind::AllReduce, None));
        log.put(End {
            signal: (rank == 0).then_some(11),
            ..End::new([EndState::Died, EndState::Stalled][rank.min(1) as usize])
        });
    });
    assert_eq!(check_tails_first(&trace, OPTIONS, FIRST_TAIL).diagnosis.findings[0].kind, Kind::ReduceOpMismatch);
    let notes = check_whole(&without_oldest(&trace, |_, len| len / 2), OPTIONS).diagnosis.notes;
    assert!(notes[0].contains("disagree on a collective from before"), "{notes:?}");
}
