//! The thread that writes what NCCL's connections have carried, and what is amiss with the host.
//!
//! Counters are written now and then while they move, and once more, channel by channel, when they have stopped. A rank
//! whose host is well, and that has no such counters, writes nothing.

mod connections;
mod health;
mod nics;
mod queues;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use commtrace_schemas::Health;
use commtrace_schemas::shard::now_ns;
pub use connections::{Connection, Connections, Counters};
pub(super) use health::GpuFaults;
use health::{Lately, has_fault};
use queues::Queues;

use crate::{Recorder, WorldId, lock};

const SECOND_NS: u64 = 1_000_000_000;
/// The tick while data moves, at which the transmit queues are sampled, and otherwise.
const BUSY_TICK: Duration = Duration::from_millis(37);
const TICK: Duration = Duration::from_millis(250);
/// Moving counters are written each second at first, and then every so often.
const FIRST_WRITES: u64 = 60;
const PERIOD_NS: u64 = 10 * SECOND_NS;
/// A communicator with more connections than this is written less often.
const CONNECTIONS: usize = 256;
/// At a standstill the interfaces are read after a second, and then ever more seldom, down to this.
const LONGEST_LOOK_NS: u64 = 5 * SECOND_NS;

#[derive(Default)]
pub(crate) struct Network {
    followed: Mutex<Vec<Followed>>,
    pub(super) gpu: Mutex<GpuFaults>,
}

struct Followed {
    connections: Arc<Connections>,
    world: WorldId,
    progress: u64,
    moved_ns: u64,
    writes: u64,
    written_ns: u64,
    /// Whether it has been written as it is now, and whether as still.
    is_written: bool,
    is_written_still: bool,
}

impl Followed {
    /// Whether a record is due, and if so whether it is still.
    fn look(&mut self, now: u64) -> Option<bool> {
        let (progress, count) = Some(self.connections.progress()).filter(|&(_, count)| count > 0)?;
        if std::mem::replace(&mut self.progress, progress) != progress {
            (self.moved_ns, self.is_written, self.is_written_still) = (now, false, false);
        }
        let crowd = count.div_ceil(CONNECTIONS) as u64;
        let period_ns = crowd * if self.writes < FIRST_WRITES { SECOND_NS } else { PERIOD_NS };
        let is_still = !self.is_written_still && now - self.moved_ns >= crowd.min(2) * SECOND_NS;
        (is_still || (!self.is_written && now - self.written_ns >= period_ns)).then(|| {
            (self.writes, self.written_ns, self.is_written, self.is_written_still) =
                (self.writes + 1, now, true, is_still);
            is_still
        })
    }
}

impl Recorder {
    pub fn follow_connections(&self, world: WorldId, connections: Arc<Connections>) {
        let (progress, moved_ns, writes, written_ns, is_written, is_written_still) = Default::default();
        let followed =
            Followed { connections, world, progress, moved_ns, writes, written_ns, is_written, is_written_still };
        lock(&self.markers.network.followed).push(followed);
    }

    /// For a communicator that is being destroyed.
    pub fn forget_connections(&self, connections: &Arc<Connections>) {
        let mut followed = lock(&self.markers.network.followed);
        let Some(gone) = followed.extract_if(.., |it| Arc::ptr_eq(&it.connections, connections)).next() else { return };
        drop(followed);
        let (progress, count) = connections.progress();
        if count > 0 && (progress != gone.progress || !gone.is_written) && self.is_in_range() {
            let record = connections.record(false).into();
            self.state().log.write(gone.world, Some(now_ns()), &record);
        }
    }

    pub(crate) fn watch_network(&self) {
        let (network, mut now) = (&self.markers.network, now_ns());
        let (mut lately, mut written, mut looked_ns) = (Lately::new(now), Health::default(), now);
        let (mut queues, mut queued_ns, mut is_busy) = (None, None::<u64>, false);
        while self.is_active() {
            std::thread::sleep(if is_busy { BUSY_TICK } else { TICK });
            let before = std::mem::replace(&mut now, now_ns());
            let has_links = self.write_links(now);
            is_busy = lock(&network.followed).iter().any(|it| now - it.moved_ns < SECOND_NS);
            if is_busy && let Some(queues) = queues.get_or_insert_with(Queues::open) {
                let waited_ns = queues.have_backlog().map(|it| if it { now - before } else { 0 });
                queued_ns = waited_ns.map(|ns| ns + queued_ns.unwrap_or(0)).or(queued_ns);
            }
            let (gpu, still_ns) = (lock(&network.gpu).clone(), now.saturating_sub(self.still_since_ns()));
            if still_ns < SECOND_NS {
                lately.job_has_moved(&gpu, now);
            } else if now - looked_ns >= (still_ns / 2).clamp(SECOND_NS, LONGEST_LOOK_NS) {
                lately.read_nics();
                looked_ns = now;
            }
            let health = lately.record(&gpu);
            let is_news = health != written && (has_fault(&health) || has_fault(&written));
            if (has_links || is_news) && self.is_in_range() {
                self.state().log.write_everywhere(Some(now), &Health { queued_ns, ..health.clone() }.into());
                written = health;
            }
        }
    }

    /// Since when the rank has made no call, or one of its groups has been stuck.
    fn still_since_ns(&self) -> u64 {
        let state = self.state();
        state.log.worlds().filter_map(|world| state.stuck_since(world)).fold(state.worked_ns(), u64::min)
    }

    /// Returns whether any was due.
    fn write_links(&self, now: u64) -> bool {
        let due = |it: &mut Followed| it.look(now).map(|is_still| (it.world, it.connections.record(is_still)));
        let records = Vec::from_iter(lock(&self.markers.network.followed).iter_mut().filter_map(due));
        let has_any = !records.is_empty();
        for (world, links) in records.into_iter().filter(|_| self.is_in_range()) {
            self.state().log.write(world, Some(now), &links.into());
        }
        has_any
    }
}
