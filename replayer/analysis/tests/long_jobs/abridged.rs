//! An abridged job has fewer calls than the whole one, and the same findings and statistics.

use commtrace_analysis::findings::Kind;
use commtrace_analysis::summary::summarize;
use commtrace_plan::{Job, StepRange};
use commtrace_schemas::{Done, EndState, GraphCapture, GraphId, GraphLaunch, NewGroup, Op, OpKind, PgId, Step, Trace};

use crate::{Log, diagnose, kinds, trace, wait};

const LAUNCHES: u64 = 40;

/// Returns the findings' kinds, and which share of the calls is left.
fn compare(trace: &Trace) -> (Vec<Kind>, f64) {
    let (whole, short) = (Job::of(trace), Job::abridged_above(trace, 0));
    let told = |job: &Job| {
        let summaries = [StepRange::default(), StepRange { start: 7, end: Some(19) }]
            .map(|steps| serde_json::to_value(summarize(job, 1, steps, true)).unwrap());
        (serde_json::to_value(diagnose(job)).unwrap(), summaries)
    };
    assert_eq!(told(&short), told(&whole));
    let calls = |job: &Job| job.ranks.iter().map(|history| history.calls.len()).sum::<usize>() as f64;
    (kinds(&short), calls(&short) / calls(&whole))
}

/// Four ranks launch a graph of ops on their pairs and on the world. Graph 1 is graph 0 with one op larger.
fn server(graph_of: impl Fn(u32, u64) -> Option<u32>, completed: u64) -> Trace {
    trace(4, &[vec![0, 1, 2, 3], vec![0, 1], vec![2, 3]], |rank, log| {
        for id in [0, 1] {
            let graph = Some(GraphId(id));
            log.put(GraphCapture { graph: GraphId(id), ..GraphCapture::default() });
            for layer in 0..12 {
                let on_pair = log.op(1 + rank / 2, OpKind::AllReduce, 8 + layer % 3);
                let count = 16 + u64::from(id == 1 && layer == 6);
                let on_world = Op { graph, is_async: true, ..log.op(0, OpKind::AllReduce, count) };
                log.put(Op { graph, ..on_pair }).put(on_world.clone()).put(wait(&on_world));
            }
        }
        for (launch, graph) in (1..=LAUNCHES).map_while(|launch| Some((launch, graph_of(rank, launch)?))) {
            log.call(GraphLaunch { graph: GraphId(graph), ..GraphLaunch::default() });
            if launch <= completed {
                let (done_ns, duration_ns) = (Some(log.now()), Some(500_000));
                log.put(Done { launch: Some(launch), done_ns, duration_ns, ..Done::default() });
            }
            log.put(Step::default());
        }
        log.end(if completed == LAUNCHES { EndState::Finished } else { EndState::Stalled });
    })
}

#[test]
fn repeated_launches_are_only_counted() {
    let (kinds, share) = compare(&server(|_, launch| Some(u32::from(launch % 4 == 0)), LAUNCHES));
    assert_eq!(kinds, [Kind::ChainedGraphGroups]);
    assert!(share < 0.3, "{share}");
}

#[test]
fn one_launch_of_another_graph_is_found_among_them() {
    // Graph 1 is long past its first launches when rank 2 alone takes it.
    let trace = server(|rank, launch| Some(u32::from(launch < 10 || (rank, launch) == (2, 25))), LAUNCHES);
    let (kinds, share) = compare(&trace);
    assert_eq!(kinds[0], Kind::SizeMismatch);
    assert!(share < 0.5, "{share}");
}

#[test]
fn the_launch_at_which_a_job_stuck_stays_whole() {
    assert_eq!(compare(&server(|_, _| Some(0), 20)).0[0], Kind::UnexplainedHang);
    assert_eq!(compare(&server(|rank, launch| (rank != 3 || launch <= 30).then_some(0), 30)).0[0], Kind::RankStalled);
}

/// Every rank creates 60 groups of ranks 0 and 1, among which group 30 is that of ranks 2 and 3.
fn mesh(skipped: Option<(u32, u32)>) -> Trace {
    let groups: Vec<_> = (0..60).map(|id| if id == 30 { vec![2, 3] } else { vec![0, 1] }).collect();
    trace(6, &groups, |rank, log: &mut Log| {
        for id in (0..60).filter(|&id| skipped != Some((rank, id))) {
            log.call(NewGroup { pg_id: PgId(id), ..NewGroup::default() });
        }
        let pg_id = [Some(45), Some(30), None][rank as usize / 2].filter(|&id| skipped != Some((rank, id)));
        if rank == 0 && skipped.is_some() {
            let op = log.op(45, OpKind::AllReduce, 4);
            return log.put(op).end(EndState::Stalled);
        }
        pg_id.into_iter().for_each(|pg_id| _ = log.all_reduce(pg_id));
        log.end(EndState::Finished);
    })
}

#[test]
fn bystanders_calls_go_unless_ranks_part_there() {
    let (kinds, share) = compare(&mesh(None));
    assert_eq!(kinds, []);
    assert!(share < 0.6, "{share}");
    // Ranks 2 to 5 are bystanders where rank 1 skips, and the finding shows their calls beside its own.
    let (kinds, share) = compare(&mesh(Some((1, 45))));
    assert_eq!(kinds, [Kind::GroupMismatch]);
    assert!(share < 0.7, "{share}");
}
