//! The job's groups.

use commtrace_schemas::{Group, Init, PgId, Rank};

use crate::clock::hash;
use crate::{Args, Job};

pub const WORLD: PgId = PgId(0);
/// Places in a rank's list of groups.
pub const TP: usize = 1;
pub const PP: usize = 2;
pub const DP: usize = 3;
pub const OTHERS: usize = 4;

pub struct Layout {
    /// By id, which is the order of their creation.
    pub groups: Vec<Group>,
    pub ids: Vec<PgId>,
    /// Each rank's groups: the world, its tensor-parallel group, its pipeline, its data-parallel group, and the rest.
    pub of_rank: Vec<Vec<PgId>>,
}

impl Layout {
    pub fn new(&Args { ranks, tp, pp, groups, job, .. }: &Args) -> Self {
        let mut layout = Self { groups: Vec::new(), ids: Vec::new(), of_rank: vec![Vec::new(); ranks as usize] };
        let stage = ranks / pp;
        layout.add("default_pg", 0..ranks);
        (0..ranks).step_by(tp as usize).for_each(|first| layout.add("mesh_tp", first..first + tp));
        (0..stage).for_each(|first| layout.add("mesh_pp", (first..ranks).step_by(stage as usize)));
        for start in (0..ranks).step_by(stage as usize) {
            (0..tp).for_each(|shard| layout.add("mesh_dp", (start + shard..start + stage).step_by(tp as usize)));
        }
        let size = ranks.min(4);
        while job == Job::Groups && layout.groups.len() < groups {
            // Each round deals all ranks out anew.
            let (mut order, round) = ((0..ranks).collect::<Vec<_>>(), layout.groups.len() as u64);
            order.sort_by_cached_key(|&rank| hash(&[round, rank.into()]));
            for members in order.chunks_mut(size as usize).take(groups - layout.groups.len()) {
                members.sort_unstable();
                layout.add("experts", members.iter().copied());
            }
        }
        for index in 0..groups.saturating_sub(layout.groups.len()) as u32 {
            // Each round through the ranks starts one rank later.
            let first = index * size + index * size / ranks;
            layout.add("experts", (first..first + size).map(|rank| rank % ranks));
        }
        layout
    }

    fn add(&mut self, description: &str, ranks: impl Iterator<Item = u32>) {
        let (pg_id, ranks) = (PgId(self.groups.len() as u32), ranks.map(Rank).collect::<Vec<_>>());
        ranks.iter().for_each(|rank| self.of_rank[rank.index()].push(pg_id));
        self.ids.push(pg_id);
        self.groups.push(Group {
            pg_id,
            ranks,
            name: Some(pg_id.to_string()),
            backend: Some("nccl".to_owned()),
            init: Init::Lazy,
            description: Some(description.to_owned()),
            ..Group::default()
        });
    }
}
