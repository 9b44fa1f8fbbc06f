//! What a rank has said of its connections, its GPU and its network interfaces.

use std::collections::BTreeMap;

use commtrace_schemas::{Entry, Flow, Health, Links, Rank, Record};
use rustc_hash::FxHashMap;

use super::{History, Job};

/// The `links` and `health` records, in their order. Their counters run on, so any stretch of them stands alone.
#[derive(Clone, Debug, Default)]
pub struct Hardware(pub(super) Vec<Entry>);

impl Hardware {
    /// Each with its time.
    pub fn links(&self) -> impl DoubleEndedIterator<Item = (u64, &Links)> {
        self.0
            .iter()
            .filter_map(|it| if let Record::Links(links) = &it.record { it.t_ns.zip(Some(links)) } else { None })
    }

    /// Each with its time.
    pub fn health(&self) -> impl DoubleEndedIterator<Item = (u64, &Health)> {
        self.0
            .iter()
            .filter_map(|it| if let Record::Health(state) = &it.record { it.t_ns.zip(Some(state)) } else { None })
    }
}

/// One direction between two ranks, with what each end has counted.
#[derive(Clone, Debug)]
pub struct Link {
    pub from: Rank,
    pub to: Rank,
    pub sent: Option<Flow>,
    pub received: Option<Flow>,
}

impl Job {
    /// Puts the two ends of each connection together. `choose` takes a rank's records of one communicator, and gives
    /// the flows that count. A connection with an end whose rank has no such record is left out.
    pub fn links(&self, choose: impl Fn(&History, &[(u64, &Links)]) -> Vec<Flow>) -> Vec<Link> {
        let (mut seats, mut ends) = (FxHashMap::default(), BTreeMap::<_, [Option<Flow>; 2]>::new());
        for history in &self.ranks {
            let mut records = Vec::from_iter(history.hardware.links());
            records.sort_by_key(|(_, links)| &links.comm_id);
            for of_comm in records.chunk_by(|a, b| a.1.comm_id == b.1.comm_id) {
                let Links { comm_id, seat, .. } = of_comm[0].1;
                seats.insert((comm_id, *seat), history.rank);
                for flow in choose(history, of_comm) {
                    let (key, end) = ((comm_id, flow.from, flow.to, flow.channel), usize::from(!flow.is_send));
                    ends.entry(key).or_default()[end] = Some(flow);
                }
            }
        }
        let link = |((comm_id, from, to, _), [sent, received]): (_, [_; 2])| {
            Some(Link { from: *seats.get(&(comm_id, from))?, to: *seats.get(&(comm_id, to))?, sent, received })
        };
        ends.into_iter().filter_map(link).collect()
    }
}
