//! Which node, GPU and process each rank gets.
//!
//! Threads of one process run on a GPU at once, where processes take turns. But an op spins until its partners run,
//! so all that a process's ranks have queued must be able to run together. A process has 32 queues to the GPU, and a
//! 33rd stream with work waits behind another's: a deadlock, if that one waits for it. The same goes for kernels that
//! find no free multiprocessor. So a process takes only as many ranks as fit both.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use commtrace_model::{Instr, Job, Plan};
use commtrace_schemas::{Device, PgId, Rank};

use super::{Gpus, NcclBackend, Sharing};
use crate::cluster::seats::is_as_recorded;
use crate::script::Scripts;
use crate::workers::{Assignment, environment};

const MAX_STREAMS: usize = 32;
/// The blocks of an NCCL kernel over sockets, unless it is told to use more. Each fills a multiprocessor.
const BLOCKS: usize = 4;
const MIN_BLOCKS_VARIABLES: [&str; 3] = ["NCCL_MIN_NCHANNELS", "NCCL_MIN_NRINGS", "NCCL_MIN_CTAS"];

type ByGpu = BTreeMap<(usize, usize), Vec<Rank>>;

/// The ranks on each node's GPUs.
pub(super) fn by_gpu(backend: &NcclBackend<'_>, job: &Job) -> ByGpu {
    let recorded = |rank: Rank| job.rank(rank).device.as_ref().filter(|_| is_as_recorded(job));
    seated(&backend.gpus, backend.cluster.seats(job), recorded)
}

/// A rank takes the very GPU that it had in the job, or else one of the same index, if that is free. Any other takes
/// the emptiest one that its node sees, also where nodes see the same ones.
fn seated<'a>(nodes: &[Gpus], mut seats: Vec<Vec<Rank>>, recorded: impl Fn(Rank) -> Option<&'a Device>) -> ByGpu {
    let (mut taken, mut placed) = (HashMap::<_, usize>::new(), ByGpu::new());
    for pass in [Choice::Uuid, Choice::Index, Choice::Emptiest] {
        for (node, (Gpus(cards), ranks)) in nodes.iter().zip(&mut seats).enumerate() {
            ranks.retain(|&rank| {
                let load = |gpu: &usize| taken.get(&cards[*gpu].uuid).copied();
                let (mut gpus, device) = (0..cards.len(), recorded(rank));
                let gpu = match pass {
                    Choice::Uuid => gpus.find(|&gpu| device.and_then(|it| it.uuid.as_ref()) == Some(&cards[gpu].uuid)),
                    Choice::Index => gpus.find(|&gpu| device.and_then(|it| it.index) == Some(gpu as u32)),
                    Choice::Emptiest => gpus.min_by_key(load),
                };
                let Some(gpu) = gpu.filter(|gpu| pass == Choice::Emptiest || load(gpu).is_none()) else { return true };
                *taken.entry(&cards[gpu].uuid).or_default() += 1;
                placed.entry((node, gpu)).or_default().push(rank);
                false
            });
        }
    }
    placed.values_mut().for_each(|ranks| ranks.sort());
    placed
}

#[derive(Clone, Copy, PartialEq)]
enum Choice {
    Uuid,
    Index,
    Emptiest,
}

pub(super) fn assignments(backend: &NcclBackend<'_>, plan: &Plan, scripts: &Scripts<'_>) -> Vec<Assignment> {
    let (nodes, sharing) = (&backend.gpus, backend.sharing);
    let asked = |group: commtrace_schemas::Group| Some((group.pg_id, group.options.get("min_ctas")?.parse().ok()?));
    let min_blocks: HashMap<PgId, usize> = scripts.groups().filter_map(asked).collect();
    let mut assignments = Vec::<Assignment>::new();
    for ((node, gpu), ranks) in by_gpu(backend, scripts.job()) {
        // Blocks start in clusters, which leave some multiprocessors over.
        let room = Load { streams: MAX_STREAMS, blocks: nodes[node].0[gpu].multiprocessors * 9 / 10 };
        let mut open: Option<(Load, BTreeMap<String, String>)> = None;
        for rank in ranks {
            let tuning = scripts.tuning(rank.index());
            let load = Load::of(plan, rank, &tuning, &min_blocks);
            let together = open.filter(|(_, theirs)| sharing == Sharing::Threads && *theirs == tuning);
            let together = together.and_then(|(theirs, _)| theirs.with(load, room));
            match assignments.last_mut().filter(|_| together.is_some()) {
                Some(assignment) => assignment.ranks.push(rank),
                None => assignments.push(Assignment { node, gpu, ranks: vec![rank], is_time_sliced: false }),
            }
            open = Some((together.unwrap_or(load), tuning));
        }
    }
    let (uuid, mut processes) = (|it: &Assignment| &nodes[it.node].0[it.gpu].uuid, HashMap::<_, usize>::new());
    assignments.iter().for_each(|it| *processes.entry(uuid(it)).or_default() += 1);
    assignments.iter_mut().for_each(|it| it.is_time_sliced = processes[uuid(it)] > 1);
    assignments
}

/// The most that ranks can have on a GPU at one time.
#[derive(Clone, Copy)]
struct Load {
    /// Those with kernels or timed events. One that only waits takes no queue.
    streams: usize,
    blocks: usize,
}

impl Load {
    fn of(plan: &Plan, rank: Rank, tuning: &BTreeMap<String, String>, min_blocks: &HashMap<PgId, usize>) -> Self {
        let program = plan.program(rank);
        let (mut queues, comms): (BTreeSet<_>, BTreeSet<_>) =
            program.launches.iter().map(|launch| (launch.queue, launch.comm)).unzip();
        let kernels = queues.len().min(comms.len()).max(1);
        let lines = program.lanes.iter().flatten();
        queues.extend(
            lines.filter_map(|line| if let Instr::Compute(queue, ..) = line.instr { Some(queue) } else { None }),
        );
        let by_variables =
            MIN_BLOCKS_VARIABLES.iter().filter_map(|name| environment::value(name, tuning)?.parse().ok());
        let by_groups = comms.iter().filter_map(|&comm| min_blocks.get(&plan.comm(comm).pg_id).copied());
        Self {
            streams: queues.len().max(1),
            blocks: by_variables.chain(by_groups).fold(BLOCKS, usize::max).saturating_mul(kernels),
        }
    }

    /// The two together, if they fit in `room`.
    fn with(self, other: Self, room: Self) -> Option<Self> {
        let sum = Self { streams: self.streams + other.streams, blocks: self.blocks.saturating_add(other.blocks) };
        (sum.streams <= room.streams && sum.blocks <= room.blocks).then_some(sum)
    }
}

#[cfg(test)]
mod tests {
    use super::super::gpus::Card;
    use super::*;

    fn placed(nodes: &[&str], ranks: usize) -> Vec<(usize, usize, Vec<u32>)> {
        let card = |uuid: char| Card { uuid: uuid.into(), multiprocessors: 132, generation: 9 };
        let nodes: Vec<_> = nodes.iter().map(|cards| Gpus(cards.chars().map(card).collect())).collect();
        let numbers = |ranks: Vec<Rank>| ranks.iter().map(|rank| rank.0).collect();
        let of = |node| crate::workers::ranks_of(node, nodes.len(), ranks).map(|rank| Rank(rank as u32)).collect();
        seated(&nodes, (0..nodes.len()).map(of).collect(), |_| None)
            .into_iter()
            .map(|((node, gpu), ranks)| (node, gpu, numbers(ranks)))
            .collect()
    }

    #[test]
    fn one_node_deals_its_ranks_round_its_gpus() {
        assert_eq!(placed(&["ab"], 3), [(0, 0, vec![0, 2]), (0, 1, vec![1])]);
    }

    #[test]
    fn processes_that_see_the_same_gpus_take_different_ones() {
        let expected = [(0, 0, vec![0]), (1, 1, vec![1]), (2, 0, vec![2]), (3, 1, vec![3])];
        assert_eq!(placed(&["ab", "ab", "cd", "cd"], 4), expected);
    }

    #[test]
    fn the_first_nodes_take_the_odd_ranks() {
        assert_eq!(placed(&["a", "b"], 3), [(0, 0, vec![0, 1]), (1, 0, vec![2])]);
        assert_eq!(placed(&["a", "b"], 1), [(0, 0, vec![0])]);
    }
}
