//! Tells what has gone wrong with the host's GPU and network interfaces lately. An old error says nothing of a new hang.

use commtrace_schemas::{Health, Nic};

use super::nics;

/// How often the interfaces are read while the job moves. An RDMA port's counters cost a command to its firmware.
const PERIOD_NS: u64 = 60_000_000_000;

/// What NVML has told, with the errors since the recording began.
#[derive(Clone, Default)]
pub(crate) struct GpuFaults {
    pub xids: Vec<u32>,
    pub ecc_errors: u64,
}

#[derive(Clone, Default)]
struct Reading {
    nics: Vec<Nic>,
    gpu: GpuFaults,
}

pub(super) struct Lately {
    /// The readings against which errors are counted now and next, and the time of the second.
    before: [Reading; 2],
    turned_ns: u64,
    latest: Vec<Nic>,
}

impl Lately {
    pub fn new(now: u64) -> Self {
        let first = Reading { nics: nics::read(), gpu: GpuFaults::default() };
        Self { latest: first.nics.clone(), before: [first.clone(), first], turned_ns: now }
    }

    /// Lets old faults go.
    pub fn job_has_moved(&mut self, gpu: &GpuFaults, now: u64) {
        if now.saturating_sub(self.turned_ns) >= PERIOD_NS {
            self.read_nics();
            self.before.swap(0, 1);
            (self.before[1], self.turned_ns) = (Reading { nics: self.latest.clone(), gpu: gpu.clone() }, now);
        }
    }

    pub fn read_nics(&mut self) {
        self.latest = nics::read();
    }

    pub fn record(&self, gpu: &GpuFaults) -> Health {
        let before = &self.before[0];
        let since = |nic: &Nic| {
            let then = before.nics.iter().find(|it| it.name == nic.name && !it.is_down)?;
            Some(Nic { errors: nic.errors.saturating_sub(then.errors), ..nic.clone() })
        };
        Health {
            nics: self.latest.iter().filter_map(since).collect(),
            xids: gpu.xids[before.gpu.xids.len()..].to_vec(),
            ecc_errors: gpu.ecc_errors.saturating_sub(before.gpu.ecc_errors),
            queued_ns: None,
        }
    }
}

pub(super) fn has_fault(health: &Health) -> bool {
    !health.xids.is_empty() || health.ecc_errors > 0 || health.nics.iter().any(|nic| nic.is_down || nic.errors > 0)
}
