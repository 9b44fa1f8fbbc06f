//! The thread that may wait for the disk, so that neither the job nor the heartbeat has to.

use std::time::Duration;

use crate::Recorder;
use crate::neighbour::Neighbour;

const PAUSE: Duration = Duration::from_millis(100);
/// How many pauses lie between two looks at the neighbour.
const PAUSES_A_VISIT: u64 = 5;

impl Recorder {
    pub(crate) fn tend_shards(&self) {
        let mut neighbour = Neighbour::default();
        for round in (1u64..).take_while(|_| self.is_active()) {
            std::thread::sleep(PAUSE);
            let stores: Vec<_> = self.state().log.shards().map(|shard| shard.writer.store().clone()).collect();
            stores.iter().for_each(|store| store.prepare());
            if round.is_multiple_of(PAUSES_A_VISIT) {
                self.save_vanished();
                neighbour.visit(self);
            }
        }
    }
}
