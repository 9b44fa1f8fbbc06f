//! A plan without the rounds that repeat others has fewer calls than the whole one, and the same findings and counts.

use commtrace_analysis::findings::{CheckOptions, Kind, check_selected};
use commtrace_analysis::summary::summarize;
use commtrace_model::{Job, Selection, StepRange};
use commtrace_schemas::{
    Done, Dtype, EndState, GraphCapture, GraphId, GraphLaunch, NewGroup, Op, OpKind, PgId, Rank, ReduceOp, Return,
    Step, Trace,
};

use crate::{Log, kinds, trace, wait};

const LAUNCHES: u64 = 400;

/// Returns the findings' kinds, and which share of the calls is selected.
fn compare(trace: &Trace) -> (Vec<Kind>, f64) {
    let (job, options) = (Job::of(trace), CheckOptions { rocm: true, hang_timeout: None, data: false });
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

/// In each of 300 steps, four ranks reduce two tensors and exchange tokens, all of sizes that no other step has. `edit`
/// is given the rank, the step and its ops.
fn varied(edit: impl Fn(u32, u64, &mut [Op; 3])) -> Trace {
    trace(4, &[vec![0, 1, 2, 3]], |rank, log| {
        for step in 0..300 {
            let sent = |from: u32, to: u32| step + u64::from(4 * from + to);
            let in_splits = Vec::from_iter((0..4).map(|to| sent(rank, to)));
            let out_splits = Vec::from_iter((0..4).map(|from| sent(from, rank)));
            let [first, second] = [1000, 2000].map(|count| log.op(0, OpKind::AllReduce, count + step));
            let [in_count, out_count] = [&in_splits, &out_splits].map(|splits| Some(splits.iter().sum()));
            let exchange = Op { in_count, out_count, in_splits, out_splits, ..log.op(0, OpKind::AllToAll, 0) };
            let mut ops = [first, second, exchange];
            edit(rank, step, &mut ops);
            ops.into_iter().for_each(|op| _ = log.call(op));
            log.put(Step::default());
        }
        log.end(EndState::Finished);
    })
}

#[test]
fn steps_that_differ_only_in_sizes_are_repeats() {
    let (kinds, share) = compare(&varied(|_, _, _| {}));
    assert_eq!(kinds, []);
    assert!(share < 0.1, "{share}");
}

#[test]
fn a_disagreement_is_found_among_sizes_that_never_repeat() {
    let edits: [fn(&mut [Op; 3]); 6] = [
        |[op, ..]| (op.in_count, op.out_count) = (Some(7), Some(7)),
        |[op, ..]| op.dtype = Dtype::Int32,
        |[op, ..]| op.reduce_op = Some(ReduceOp::Max),
        |[a, b, _]| {
            (a.in_count, a.out_count, b.in_count, b.out_count) = (b.in_count, b.out_count, a.in_count, a.out_count)
        },
        |[.., op]| op.in_splits.swap(0, 1),
        |[.., op]| op.out_splits.swap(1, 3),
    ];
    for (number, edit) in edits.into_iter().enumerate() {
        let (kinds, share) = compare(&varied(|rank, step, ops| {
            ops[0].reduce_op = Some(ReduceOp::Sum);
            if (rank, step) == (2, 150) {
                edit(ops);
            }
        }));
        assert!(!kinds.is_empty() && share < 0.2, "edit {number}: {kinds:?}, {share}");
    }
}

#[test]
fn a_buffer_that_two_groups_share_in_one_late_step_is_found() {
    let kinds_if_shared_in = |shared: Option<(u64, u32)>| {
        kinds(&Job::of(&trace(2, &[vec![0, 1], vec![0, 1]], |rank, log| {
            for step in 0..50 {
                let first = Op { is_async: true, in_addr: Some(4096), ..log.op(0, OpKind::AllReduce, 4) };
                let batch = Op { is_async: true, peer: Some(Rank(1 - rank)), ..log.op(1, OpKind::Recv, 4) };
                log.call(first.clone());
                for member in 0..2 {
                    let address = if shared == Some((step, member)) { 4096 } else { 8192 << member };
                    let kind = if member == rank { OpKind::Recv } else { OpKind::Send };
                    log.put(Op { kind, member: Some(member), in_addr: Some(address), ..batch.clone() });
                }
                log.put(Return::default()).call(wait(&first)).call(wait(&batch)).put(Step::default());
            }
            log.end(EndState::Finished);
        })))
    };
    assert_eq!(kinds_if_shared_in(None), []);
    for member in 0..2 {
        assert!(kinds_if_shared_in(Some((40, member))).contains(&Kind::UnorderedGroups), "member {member}");
    }
}
