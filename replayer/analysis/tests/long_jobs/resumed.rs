//! A trace that begins with counts goes on from them.

use commtrace_analysis::findings::Kind;
use commtrace_analysis::minimize::minimize;
use commtrace_analysis::steps::step_numbers;
use commtrace_model::{Job, Options, Plan, StepRange, simulate};
use commtrace_schemas::{
    ChannelCounts, Counts, Device, Done, End, EndState, GraphCapture, GraphId, GraphLaunch, GroupCounts, Op, OpKind,
    PgId, Rank, Step, Trace,
};

use crate::{diagnose, kinds, trace, wait};

fn counts(collectives: u64, channels: Vec<ChannelCounts>) -> Counts {
    Counts {
        groups: vec![GroupCounts { pg_id: PgId(0), collectives, channels, ..GroupCounts::default() }],
        ..Counts::default()
    }
}

#[test]
fn steps_keep_the_jobs_numbers() {
    for at_boundary in [false, true] {
        let job = Job::of(&trace(1, &[vec![0]], |_, log| {
            log.put(Counts { steps: 500, ..counts(9, Vec::new()) });
            at_boundary.then(|| log.put(Step::default()));
            // Counts in the middle say nothing new.
            (0..3)
                .for_each(|_| _ = log.all_reduce(0).put(Counts { steps: 7, ..Counts::default() }).put(Step::default()));
        }));
        let first = 500 + usize::from(at_boundary);
        assert_eq!(step_numbers(&job), first..first + 3);
        let calls = |start, end| job.ranks[0].window(StepRange { start, end }).0;
        assert_eq!([calls(0, None), calls(first + 1, Some(first + 2)), calls(0, Some(first + 1))], [0..3, 1..2, 0..1]);
    }
}

/// Two ranks make launches 1001 to 1005, and the last two never complete.
fn stuck_server() -> Trace {
    trace(2, &[vec![0, 1]], |_, log| {
        log.put(Counts { launches: 1000, ..counts(1000, Vec::new()) });
        let op = Op { graph: Some(GraphId(0)), ..log.op(0, OpKind::AllReduce, 4) };
        log.put(Device { tracks_completion: true, ..Device::default() }).put(GraphCapture::default()).put(op);
        (0..5).for_each(|_| _ = log.call(GraphLaunch::default()));
        (1000..=1003).for_each(|launch| _ = log.put(Done { launch: Some(launch), ..Done::default() }));
        log.end(EndState::Stalled);
    })
}

#[test]
fn launches_keep_the_jobs_numbers() {
    let job = Job::of(&stuck_server());
    let done: Vec<_> = job.ranks[0].issues().map(|(call, _)| call.is_done()).collect();
    assert_eq!(done, [true, true, true, false, false]);
    let small = minimize(&job, &Default::default()).unwrap();
    assert_eq!((small.finding.kind, small.job.op_count()), (Kind::UnexplainedHang, 2));
}

#[test]
fn communicators_that_were_in_use_exist() {
    // Ranks 0 and 1 exchange a batch without rank 2. As a group's first use, that would hang.
    let job = |before: Counts| {
        Job::of(&trace(3, &[vec![0, 1, 2]], |rank, log| {
            log.put(before.clone());
            if let Some(&kind) = [OpKind::Send, OpKind::Recv].get(rank as usize) {
                let op = Op { peer: Some(Rank(1 - rank)), member: Some(0), is_async: true, ..log.op(0, kind, 4) };
                log.call(op.clone()).call(wait(&op));
            }
            log.end(EndState::Finished);
        }))
    };
    assert_eq!(kinds(&job(Counts::default())), [Kind::LazyInit]);
    let resumed = job(counts(1, Vec::new()));
    assert_eq!(kinds(&resumed), []);
    assert!(simulate(&Plan::new(&resumed, &Options::default())).completed);
}

#[test]
fn a_message_that_is_not_the_first_stops_no_host() {
    // Both ranks first send on one group and then receive on the other, which only a first use cannot get past.
    let job = |sent: u64| {
        Job::of(&trace(2, &[vec![0, 1], vec![0, 1]], |rank, log| {
            let channels =
                vec![ChannelCounts { peer: Rank(1 - rank), sent, received: sent, ..ChannelCounts::default() }];
            let of_group = |id| GroupCounts { pg_id: PgId(id), channels: channels.clone(), ..GroupCounts::default() };
            log.put(Counts { groups: vec![of_group(0), of_group(1)], ..Counts::default() });
            let ops = [(rank, OpKind::Send), (1 - rank, OpKind::Recv)].map(|(pg_id, kind)| Op {
                peer: Some(Rank(1 - rank)),
                is_async: true,
                ..log.op(pg_id, kind, 4)
            });
            log.call(ops[0].clone()).call(ops[1].clone()).call(wait(&ops[0])).call(wait(&ops[1]));
            log.end(EndState::Finished);
        }))
    };
    assert_eq!((kinds(&job(0)), kinds(&job(5))), (vec![Kind::P2pCycle], vec![]));
}

#[test]
fn a_rank_whose_ops_all_came_before_has_issued_some() {
    let job = Job::of(&trace(2, &[vec![0, 1]], |rank, log| {
        log.put(counts(3, Vec::new()));
        (rank == 0).then(|| log.all_reduce(0));
        log.end(EndState::Stalled);
    }));
    let finding = diagnose(&job).findings.remove(0);
    assert_eq!((finding.kind, finding.culprits), (Kind::RankStalled, vec![Rank(1)]));
    assert!(finding.message.ends_with("Its last op came before the trace begins."), "{}", finding.message);
}

#[test]
fn what_follows_a_range_of_steps_is_not_missing() {
    let job = |reason: Option<&str>| {
        Job::of(&trace(2, &[vec![0, 1]], |rank, log| {
            let op = Op { is_async: true, ..log.op(0, OpKind::AllReduce, 4) };
            (rank == 0).then(|| log.call(op));
            log.put(End { reason: reason.map(str::to_owned), ..End::new(EndState::Finished) });
        }))
    };
    assert_eq!(kinds(&job(None)), [Kind::MissingOp, Kind::NeverWaited]);
    assert_eq!(kinds(&job(Some("recording was limited to steps 3..5"))), [Kind::Interrupted]);
}
