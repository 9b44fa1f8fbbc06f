//! A job can get past a disagreement, and fail much later. Its tails must not hide the first fault.

use commtrace_analysis::findings::Kind;
use commtrace_analysis::tails::{check_tails_first, check_whole, verdict};
use commtrace_schemas::shard::ShardWriter;
use commtrace_schemas::*;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::program::{WORLD, op};
use crate::traces::{Long, lines, long};
use crate::{FIRST_TAIL, OPTIONS, faults, seeded};

/// What the ranks of an op can disagree on, beside its kind, dtype and total size.
#[derive(Clone, Copy, Debug)]
enum Detail {
    Splits,
    EvenSize,
    CustomSplits,
    Name,
    GatheredShare,
    ScatteredShare,
    Shares,
}

impl Detail {
    const ALL: &[Self] = {
        use Detail::*;
        &[Splits, EvenSize, CustomSplits, Name, GatheredShare, ScatteredShare, Shares]
    };

    /// A rank's op on a group of all ranks. It fits the others' unless it `is_odd`.
    fn op(self, group: &Group, rank: Rank, is_odd: bool) -> Op {
        let (own, size, odd) = (u64::from(rank.0), group.ranks.len() as u64, u64::from(is_odd));
        // An odd rank has two other ranks' shares the wrong way round, so that its total stays.
        let list = |share: &dyn Fn(u64) -> u64, is_odd: bool| {
            let mut splits = Vec::from_iter((0..size).map(share));
            splits.swap(((own + 1) % size) as usize, ((own + 1 + u64::from(is_odd)) % size) as usize);
            (Some(splits.iter().sum()), splits)
        };
        let ((in_count, in_splits), (out_count, out_splits)) =
            (list(&|to| 1 + to + 9 * own, is_odd), list(&|from| 1 + own + 9 * from, false));
        let uneven = Op { in_count, in_splits, out_count, out_splits, ..op(OpKind::AllToAll, group, 0) };
        let custom = |name: &str, op| Op { kind: OpKind::Custom, name: Some(name.to_owned()), ..op };
        let (root, whole) = (Some(Rank(0)), Some(if own == 0 { 2 * size } else { 0 }));
        let share = Some(2 + odd * u64::from(own != 0));
        match self {
            Self::Splits => uneven,
            Self::EvenSize => op(OpKind::AllToAll, group, 2 + odd),
            Self::CustomSplits => custom("dispatch", Op { like: Some(OpKind::AllToAll), ..uneven }),
            Self::Name => custom(if is_odd { "combine" } else { "dispatch" }, op(OpKind::Custom, group, 2)),
            Self::GatheredShare => Op { root, in_count: share, out_count: whole, ..op(OpKind::Gather, group, 0) },
            Self::ScatteredShare => Op { root, in_count: whole, out_count: share, ..op(OpKind::Scatter, group, 0) },
            Self::Shares => {
                let (out_count, out_splits) = list(&|from| 1 + from, is_odd);
                Op { in_count: Some(1 + own), out_count, out_splits, ..op(OpKind::AllGather, group, 0) }
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn tails_vouch_for_an_old_op_only_if_its_ranks_agreed(
        long in long(),
        detail in select(Detail::ALL),
        [culprit, place] in any::<[Index; 2]>(),
    ) {
        let culprit = Rank(1 + culprit.index(long.program.ranks.len() - 1) as u32);
        for has_fault in [false, true] {
            let mut program = long.program.clone();
            let (early, end) = (place.index(program.events / 2), program.events);
            program.insert(early, 77, |rank, groups| {
                vec![detail.op(&groups[WORLD.index()], rank, has_fault && rank == culprit)]
            });
            faults::plant(&mut program, Kind::RankDied, Rank(0), end);
            Long { program, is_run: false, ..long }.with_trace(|trace| {
                let (whole, first) = (check_whole(trace, OPTIONS), check_tails_first(trace, OPTIONS, FIRST_TAIL));
                prop_assert_eq!(verdict(&first.diagnosis), verdict(&whole.diagnosis), "{}", lines(trace));
                prop_assert_eq!(commtrace_transform::tail::last(trace, FIRST_TAIL).unwrap().left_out.unwrap().is_settled, !has_fault);
                Ok(())
            })?;
        }
    }
}

/// Rank 2 may differ in step 10 of 10,000. At the end rank 0 dies, and the others wait for it.
fn long_job(group: &Group, rank: Rank, detail: Detail, has_fault: bool) -> Vec<Entry> {
    const STEPS: u64 = 10_000;
    let at = |seq, op: Op| Entry::at(seq << 20, Op { key: OpKey { seq, ..op.key }, ..op });
    let mut entries = Vec::new();
    for step in 0..STEPS {
        let second = detail.op(group, rank, has_fault && (rank.0, step) == (2, 10));
        for (seq, op) in (2 * step + 1..).zip([op(OpKind::AllReduce, group, 64), second]) {
            let done = Done { key: Some(OpKey { seq, ..op.key }), ..Done::default() };
            entries.extend([at(seq, op), Entry::at((seq << 20) + 1000, Return::default()), Entry::untimed(done)]);
        }
        entries.push(Entry::untimed(Step { source: StepSource::User, ..Step::default() }));
    }
    entries.extend((rank.0 > 0).then(|| at(2 * STEPS + 1, op(OpKind::AllReduce, group, 64))));
    let died = End { exception: Some("ValueError: NaN".to_owned()), ..End::new(EndState::Died) };
    entries.push(Entry::untimed(if rank.0 == 0 { died } else { End::new(EndState::Stalled) }));
    entries
}

#[test]
fn the_checkpoints_of_shards_and_files_tell_of_early_splits_and_names() {
    let group = Group { ranks: (0..4).map(Rank).collect(), init: Init::Eager, ..Group::default() };
    let run = Run { world_size: 4, ..Run::default() };
    for (detail, kind) in [(Detail::Splits, Kind::SizeMismatch), (Detail::Name, Kind::OpMismatch)] {
        for has_fault in [false, true] {
            let (folder, mut bytes) = (tempfile::tempdir().unwrap(), Vec::new());
            for &rank in &group.ranks {
                let mut shard = ShardWriter::create(folder.path(), &run, rank).unwrap();
                shard.append(None, &group.clone().into()).unwrap();
                let entries = long_job(&group, rank, detail, has_fault);
                entries.iter().for_each(|entry| shard.append(entry.t_ns, &entry.record).unwrap());
            }
            let shards = Trace::open(folder.path(), None).unwrap();
            shards.write(&mut bytes).unwrap();
            for trace in [shards, Trace::from_bytes(bytes).unwrap()] {
                let checked = check_tails_first(&trace, OPTIONS, 100);
                let first = &checked.diagnosis.findings[0];
                let wanted = if has_fault { (kind, Rank(2), false) } else { (Kind::RankDied, Rank(0), true) };
                assert_eq!((first.kind, first.culprits[0], checked.is_tail), wanted, "{detail:?}");
            }
        }
    }
}
