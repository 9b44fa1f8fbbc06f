//! Transfers that overlap share a link equally, and each goes at the pace of the most crowded link that it uses.
//!
//! Within a node each rank has a link out and one in. Across nodes, each node has.

use commtrace_schemas::Rank;
use rustc_hash::FxHashMap;

use crate::{Job, MatchedOpId, Plan, Sequence};

/// Which node each rank is on.
#[derive(Clone, Debug)]
pub struct Nodes(pub Vec<u32>);

impl Nodes {
    /// Ranks whose hosts are not known are on one node.
    pub fn of_job(job: &Job) -> Self {
        let mut known = FxHashMap::default();
        let node = |host| {
            let next = known.len() as u32;
            *known.entry(host).or_insert(next)
        };
        Self(job.ranks.iter().map(|history| &history.process.host).map(node).collect())
    }

    pub fn filled(ranks: usize, per_node: usize) -> Self {
        Self((0..ranks).map(|rank| (rank / per_node.max(1)) as u32).collect())
    }

    /// The distinct nodes of some ranks.
    pub fn of(&self, ranks: &[Rank]) -> Vec<u32> {
        let mut nodes = Vec::from_iter(ranks.iter().map(|rank| self.0[rank.index()]));
        nodes.sort_unstable();
        nodes.dedup();
        nodes
    }

    fn route(&self, plan: &Plan, sequence: &Sequence) -> Vec<u32> {
        let ranks = plan.ranks_in(sequence);
        let (nodes, first_node) = (self.of(ranks), self.0.len() as u32);
        let end = |rank: &Rank| if nodes.len() > 1 { first_node + self.0[rank.index()] } else { rank.0 };
        let mut links = match sequence.message {
            Some([from, to]) => vec![2 * end(&from), 2 * end(&to) + 1],
            None => ranks.iter().flat_map(|rank| [2 * end(rank), 2 * end(rank) + 1]).collect(),
        };
        links.sort_unstable();
        links.dedup();
        links
    }
}

/// A transfer under way.
#[derive(Clone, Copy)]
pub(crate) struct Flow {
    sequence: usize,
    /// How far it had come at `since_ns`, as the time that this would have taken it alone.
    done_ns: f64,
    since_ns: u64,
    /// How many flows its most crowded link has.
    load: usize,
}

impl Flow {
    fn done_at(self, now_ns: u64) -> f64 {
        self.done_ns + (now_ns - self.since_ns) as f64 / self.load as f64
    }

    /// When it will have done what takes so long alone, if its load stays.
    pub fn due_ns(self, alone_ns: u64) -> u64 {
        self.since_ns.saturating_add(((alone_ns as f64 - self.done_ns) * self.load as f64) as u64)
    }
}

pub(crate) struct Links<'a> {
    plan: &'a Plan,
    /// By sequence.
    routes: Vec<Vec<u32>>,
    /// By link.
    users: Vec<Vec<MatchedOpId>>,
    pub flows: FxHashMap<MatchedOpId, Flow>,
    /// The flows whose pace the last start or end has changed.
    pub changed: Vec<MatchedOpId>,
}

impl<'a> Links<'a> {
    pub fn new(plan: &'a Plan, nodes: &Nodes) -> Self {
        let routes = plan.matched_ops.sequences.iter().map(|sequence| nodes.route(plan, sequence)).collect();
        Self {
            plan,
            routes,
            users: vec![Vec::new(); 4 * nodes.0.len()],
            flows: FxHashMap::default(),
            changed: Vec::new(),
        }
    }

    pub fn start(&mut self, id: MatchedOpId, now_ns: u64) {
        let sequence = self.plan.matched(id).sequence_index;
        self.routes[sequence].iter().for_each(|&link| self.users[link as usize].push(id));
        self.flows.insert(id, Flow { sequence, done_ns: 0.0, since_ns: now_ns, load: usize::MAX });
        self.share(sequence, now_ns);
    }

    /// Returns how long the flow would have taken alone.
    pub fn end(&mut self, id: MatchedOpId, now_ns: u64) -> u64 {
        let Some(flow) = self.flows.remove(&id) else { return 0 };
        self.routes[flow.sequence].iter().for_each(|&link| self.users[link as usize].retain(|&user| user != id));
        self.share(flow.sequence, now_ns);
        flow.done_at(now_ns) as u64
    }

    fn share(&mut self, sequence: usize, now_ns: u64) {
        let Self { routes, users, flows, changed, .. } = self;
        changed.clear();
        changed.extend(routes[sequence].iter().flat_map(|&link| &users[link as usize]));
        changed.sort_unstable();
        changed.dedup();
        changed.retain(|id| {
            let flow = flows.get_mut(id).expect("a link's users are under way");
            let load = routes[flow.sequence].iter().map(|&link| users[link as usize].len()).max().unwrap_or(1);
            let has_changed = load != flow.load;
            if has_changed {
                *flow = Flow { done_ns: flow.done_at(now_ns), since_ns: now_ns, load, ..*flow };
            }
            has_changed
        });
    }
}
