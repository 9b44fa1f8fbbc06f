//! What a tally counts, and where it lets a reader start.

use commtrace_schemas::digest::Digest;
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
    let twice =
        |kind| [Digest::of(&op(1, kind), || None).unwrap(); 2].into_iter().fold(Digest::default(), Digest::then).hash;
    let sent_digest = twice(OpKind::Send);
    let channels = vec![ChannelCounts { peer: Rank(1), sent: 2, received: 0, tag: 7, sent_digest, received_digest: 0 }];
    let groups = vec![GroupCounts {
        pg_id: PgId(3),
        collectives: 2,
        channels,
        digest: twice(OpKind::AllReduce),
        balance: Some(0),
    }];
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
    let received_digest = digest::hash(&op(1, OpKind::Send));
    let channel = ChannelCounts { peer: Rank(2), sent: 0, received: 1, tag: 5, sent_digest: 0, received_digest };
    assert_eq!(tally.counts().groups[0].channels, [channel]);
    assert!(tally.is_clean_before(&mark(StepSource::User)));
}

#[test]
fn a_source_says_enough_of_its_op_for_a_reader_who_starts_between_them() {
    for (kind, tag, counts) in [(OpKind::Send, 0, (1, 0)), (OpKind::Recv, 5, (0, 1))] {
        let message = Op { tag, ..op(1, kind) };
        let mut source = Source { key: message.key, peer: Rank(2), ..Source::default() };
        let writer = tally([message.into()]);
        writer.complete(&mut source);
        let channel = tally([writer.counts().into(), source.into()]).counts().groups[0].channels[0].clone();
        assert_eq!((channel.peer, channel.tag, (channel.sent, channel.received)), (Rank(2), tag, counts));
    }
}

#[test]
fn a_captured_send_counts_for_earlier_launches_too_once_its_peer_is_known() {
    let (graph, launch) = (Some(GraphId(0)), || Record::from(GraphLaunch::default()));
    let send =
        |member, peer| Op { graph, peer, member: Some(member), in_count: Some(member.into()), ..op(1, OpKind::Send) };
    let source = |member| {
        Record::from(Source { key: send(0, None).key, peer: Rank(1), member: Some(member), graph, ..Source::default() })
    };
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

/// Whether the counts of three ranks say that they agreed on these ops, each made for a position in their group.
fn agree(ops: impl Fn(usize) -> Vec<Op>) -> bool {
    let group = Group { pg_id: PgId(3), ranks: [7, 2, 4].map(Rank).into(), ..Group::default() };
    let digests = [0, 1, 2].map(|position| {
        let mut tally = Tally::default();
        tally.join(&group, group.ranks[position]);
        ops(position).into_iter().for_each(|op| tally.observe(&op.into()));
        Digest::of_counts(&tally.counts().groups[0]).unwrap()
    });
    let balance = digests.iter().fold(0u32, |sum, digest| sum.wrapping_add(digest.balance));
    balance == 0 && digests.iter().all(|digest| digest.hash == digests[0].hash)
}

fn with_splits(kind: OpKind, in_splits: &[u64], out_splits: &[u64]) -> Op {
    let (in_count, out_count) = (Some(in_splits.iter().sum()), Some(out_splits.iter().sum()));
    let listed = |splits: &[u64]| if splits.iter().all(|&split| split == splits[0]) { vec![] } else { splits.into() };
    Op { in_count, out_count, in_splits: listed(in_splits), out_splits: listed(out_splits), ..op(1, kind) }
}

#[test]
fn balances_tell_whether_each_pair_of_an_all_to_all_agrees() {
    let exchange = |sent: [[u64; 3]; 3], expected: [[u64; 3]; 3], position: usize| {
        with_splits(OpKind::AllToAll, &sent[position], &expected.map(|row| row[position]))
    };
    let matrix = [[5, 5, 5], [5, 1 << 32, 0], [5, 9, 4096]];
    assert!(agree(|position| vec![exchange(matrix, matrix, position); 2]));
    for (from, to) in [(0, 1), (1, 2), (2, 0), (2, 1)] {
        let (mut more, mut mirrored) = (matrix, matrix);
        more[from][to] += 1 << 32;
        assert!(!agree(|position| vec![exchange(more, matrix, position)]));
        // Neither the reverse fault in a later op, nor one in the other direction, makes up for it.
        assert!(!agree(|position| vec![exchange(more, matrix, position), exchange(matrix, more, position)]));
        mirrored[to][from] += 1 << 32;
        assert!(!agree(|position| vec![exchange(more, mirrored, position)]));
    }
    assert!(!agree(|position| vec![with_splits(OpKind::AllToAll, &[1 + position as u64 / 2; 3], &[1; 3])]));
}

#[test]
fn digests_cover_shares_and_names() {
    let shares = [3, 1, 2];
    let rooted = |kind, own: [u64; 3], position: usize| {
        let (own, all) = (&[own[position]][..], if position == 1 { &shares[..] } else { &[] });
        let op = if kind == OpKind::Gather { with_splits(kind, own, all) } else { with_splits(kind, all, own) };
        vec![Op { root: Some(Rank(2)), ..op }]
    };
    for kind in [OpKind::Gather, OpKind::Scatter] {
        assert!(
            agree(|position| rooted(kind, shares, position)) && !agree(|position| rooted(kind, [2, 1, 3], position))
        );
    }
    let gather = |position: usize, all: [u64; 3]| vec![with_splits(OpKind::AllGather, &[all[position]], &all)];
    assert!(agree(|position| gather(position, shares)));
    assert!(!agree(|position| gather(position, if position == 0 { [3, 2, 1] } else { shares })));
    let custom = |name: &str, like| vec![Op { name: Some(name.into()), like, ..op(1, OpKind::Custom) }];
    assert!(agree(|_| custom("dispatch", None)) && !agree(|position| custom(["a", "a", "b"][position], None)));
    assert!(!agree(|position| custom("a", (position == 0).then_some(OpKind::Barrier))));
}

#[test]
fn counts_without_a_balance_vouch_for_nothing_after_them_either() {
    let old = GroupCounts { pg_id: PgId(3), collectives: 5, digest: 99, ..GroupCounts::default() };
    let counts =
        tally([Counts { groups: vec![old], ..Counts::default() }.into(), op(6, OpKind::Barrier).into()]).counts();
    assert_eq!((counts.groups[0].collectives, Digest::of_counts(&counts.groups[0])), (6, None));
    assert_eq!(Digest::of_counts(&tally([op(1, OpKind::AllToAll).into()]).counts().groups[0]), None);
}
