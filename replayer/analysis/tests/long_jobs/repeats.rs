//! A plan without the rounds that repeat others has fewer calls than the whole one, and the same findings and counts.

use commtrace_analysis::findings::{CheckOptions, Kind, check_selected};
use commtrace_analysis::summary::summarize;
use commtrace_model::{Job, Selection, StepRange};
use commtrace_schemas::{Done, EndState, GraphCapture, GraphId, GraphLaunch, NewGroup, Op, OpKind, PgId, Step, Trace};

use crate::{Log, kinds, trace, wait};

const LAUNCHES: u64 = 400;

/// Returns the findings' kinds, and which share of the calls is selected.
fn compare(trace: &Trace) -> (Vec<Kind>, f64) {
    let (job, options) = (Job::of(trace), CheckOptions { rocm: true });
    let selection = Selection::distinct(&job, StepRange::default()).without_bystanders(&job);
    let calls = |selection: &Selection| {
        job.ranks.iter().flat_map(|it| selection.of(it)).map(|it| it.calls.len()).sum::<usize>() as f64
    };
    let told = |selection| serde_json::to_value(check_selected(&job, &options, selection)).unwrap();
    let share = calls(&selection) / calls(&Selection::default());
    assert_eq!(told(selection), told(Selection::default()));
    (kinds(&job), share)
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
    assert!(share < 0.1, "{share}");
    let job = Job::of(&server(|_, launch| Some(u32::from(launch % 4 == 0)), LAUNCHES));
    for (steps, launches) in
        [(StepRange::default(), LAUNCHES as usize), (StepRange { start: 107, end: Some(207) }, 100)]
    {
        let rows = summarize(&job, 1, steps, false).op_table;
        let counts =
            Vec::from_iter(rows.iter().filter(|row| row.pg_id == PgId(0)).map(|row| (row.min_bytes, row.count)));
        assert_eq!(counts, [(64, 12 * launches - launches / 4), (68, launches / 4)]);
    }
}

#[test]
fn one_launch_of_another_graph_is_found_among_them() {
    // Graph 1 is long past its first launches when rank 2 alone takes it.
    let trace = server(|rank, launch| Some(u32::from(launch < 10 || (rank, launch) == (2, 250))), LAUNCHES);
    let (kinds, share) = compare(&trace);
    assert_eq!(kinds[0], Kind::SizeMismatch);
    assert!(share < 0.5, "{share}");
}

#[test]
fn the_launch_at_which_a_job_stuck_is_kept() {
    assert_eq!(compare(&server(|_, _| Some(0), 200)).0[0], Kind::UnexplainedHang);
    assert_eq!(compare(&server(|rank, launch| (rank != 3 || launch <= 300).then_some(0), 300)).0[0], Kind::RankStalled);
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
