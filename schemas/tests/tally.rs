//! What a tally counts, and where it lets a reader start.

use commtrace_schemas::tally::Tally;
use commtrace_schemas::*;

fn op(seq: u64, kind: OpKind) -> Op {
    Op { key: OpKey { seq, is_p2p: kind.is_p2p(), pg_id: PgId(3) }, kind, ..Op::default() }
}

fn tally(records: impl IntoIterator<Item = Record>) -> Tally {
    let mut tally = Tally::default();
    records.into_iter().for_each(|record| tally.observe(&record));
    tally
}

fn mark(source: StepSource) -> Record {
    Step { source, ..Step::default() }.into()
}

#[test]
fn a_graph_counts_at_each_launch_also_for_a_reader_that_starts_later() {
    let graph = Some(GraphId(0));
    let lasting: [Record; 3] = [
        GraphCapture::default().into(),
        Op { graph, ..op(1, OpKind::AllReduce) }.into(),
        Op { graph, peer: Some(Rank(1)), tag: 263, ..op(1, OpKind::Send) }.into(),
    ];
    assert_eq!(tally(lasting.clone()).counts(), Counts::default());
    let launch = || Record::from(GraphLaunch::default());
    let middle = tally(lasting.clone().into_iter().chain([launch()])).counts();
    let twice = |kind| [digest::shape(&op(1, kind)); 2].into_iter().fold(0, digest::fold);
    let sent_digest = twice(OpKind::Send);
    let channels = vec![ChannelCounts { peer: Rank(1), sent: 2, received: 0, tag: 7, sent_digest, received_digest: 0 }];
    let groups = vec![GroupCounts { pg_id: PgId(3), collectives: 2, channels, digest: twice(OpKind::AllReduce) }];
    assert_eq!(
        tally(lasting.into_iter().chain([middle.into(), launch()])).counts(),
        Counts { groups, steps: 0, launches: 2, longest_gap_ns: 0 }
    );
}

#[test]
fn no_point_inside_a_batch_is_clean() {
    let member = |seq, member| Record::from(Op { member: Some(member), ..op(seq, OpKind::AllReduce) });
    let inside = tally([member(1, 0), Return::default().into()]);
    assert!(!inside.is_clean_before(&member(1, 1)) && !inside.is_clean_before(&Stack::default().into()));
    assert!(inside.is_clean_before(&member(2, 0)) && inside.is_clean_before(&Wait::default().into()));
    assert_eq!(tally([member(1, 0), member(1, 1)]).counts().groups[0].collectives, 2);
}

#[test]
fn a_receive_from_any_source_counts_once_its_sender_is_known() {
    let receive = Op { tag: 5, ..op(1, OpKind::Recv) };
    let source = Record::from(Source { key: receive.key, peer: Rank(2), ..Source::default() });
    let mut tally = tally([receive.into()]);
    assert!(tally.counts().groups.is_empty() && !tally.is_clean_before(&source));
    tally.observe(&source);
    let received_digest = digest::shape(&op(1, OpKind::Send));
    let channel = ChannelCounts { peer: Rank(2), sent: 0, received: 1, tag: 5, sent_digest: 0, received_digest };
    assert_eq!(tally.counts().groups[0].channels, [channel]);
    assert!(tally.is_clean_before(&mark(StepSource::User)));
}

#[test]
fn a_captured_send_counts_for_earlier_launches_too_once_its_peer_is_known() {
    let (graph, launch) = (Some(GraphId(0)), || Record::from(GraphLaunch::default()));
    let send =
        |member, peer| Op { graph, peer, member: Some(member), in_count: Some(member.into()), ..op(1, OpKind::Send) };
    let source = |member| Record::from(Source { key: send(0, None).key, peer: Rank(1), member: Some(member), graph });
    let body = |peer| [GraphCapture::default().into(), send(0, peer).into(), send(1, peer).into()];
    let known = tally(body(Some(Rank(1))).into_iter().chain([launch(), launch()])).counts();
    assert_eq!(tally(body(None).into_iter().chain([source(1), source(0), launch(), launch()])).counts(), known);
    assert_eq!(tally(body(None).into_iter().chain([launch(), source(0), source(1), launch()])).counts(), known);
    assert!(source(0).is_lasting() && known.ops() == 4);
}

#[test]
fn steps_are_the_best_sources_marks_less_one_that_leads() {
    use StepSource::{Optimizer, User};
    let work = || Record::from(op(1, OpKind::Barrier));
    assert_eq!(tally([work(), mark(Optimizer), mark(Optimizer)]).steps(), 2);
    assert_eq!(tally([work(), mark(Optimizer), mark(Optimizer), mark(User)]).steps(), 1);
    assert_eq!(tally([mark(User), work(), mark(Optimizer), mark(User)]).steps(), 1);
    assert_eq!(tally([work(), mark(Optimizer), mark(Optimizer), mark(StepSource::Framework)]).steps(), 1);
    let again = || Record::from(Step { source: Optimizer, same_step: Some(true), ..Step::default() });
    assert_eq!(tally([work(), mark(Optimizer), again(), mark(Optimizer), again()]).steps(), 2);
    assert_eq!(tally([mark(Optimizer), work(), again(), mark(Optimizer)]).steps(), 2);
    let counts = Counts { steps: 40, ..Counts::default() };
    assert_eq!(tally([counts.into(), mark(Optimizer), mark(Optimizer), mark(User)]).steps(), 41);
}
