//! The thread that reads the GPU's clocks, throttle reasons and errors from NVML. It is a thread apart, since NVML can
//! hang.

use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use commtrace_schemas::shard::now_ns;
use commtrace_schemas::{GpuClocks, Throttle};
use nvml_wrapper::bitmasks::device::ThrottleReasons as Reasons;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{Clock, EccCounter, MemoryError, TemperatureSensor};
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::event::EventData;
use nvml_wrapper::{Device, Nvml};

use crate::{Recorder, lock};

const PERIOD: Duration = Duration::from_secs(1);
/// A reading that is like the last one written is written only this often, for shards that drop their oldest records.
const REPEAT_NS: u64 = 60_000_000_000;
/// A GPU that fails can report errors without end.
const MOST_XIDS: usize = 256;

impl Recorder {
    pub(crate) fn watch_gpu_clocks(&self) -> Option<()> {
        let wait = || {
            std::thread::sleep(PERIOD);
            self.is_active().then_some(())
        };
        let uuid = loop {
            wait()?;
            if let Some(uuid) = self.state().streams.gpu_uuid.clone() {
                break uuid;
            }
        };
        // Shutting it down could race with the process's exit, or with the job's own use of it.
        let nvml = ManuallyDrop::new(Nvml::init().ok()?);
        let (device, mut written) = (nvml.device_by_uuid(uuid).ok()?, (GpuClocks::default(), 0));
        let events = nvml.create_event_set().ok();
        let events = events.and_then(|set| device.register_events(EventTypes::CRITICAL_XID_ERROR, set).ok());
        let (events, first_ecc) = (ManuallyDrop::new(events), ecc_errors(&device));
        while self.markers.in_use.load(Relaxed) {
            let ecc_errors = ecc_errors(&device).saturating_sub(first_ecc);
            lock(&self.markers.network.gpu).ecc_errors = ecc_errors;
            let (reading, now) = (self.is_in_range().then(|| read(&device)).flatten(), now_ns());
            if let Some(reading) = reading.filter(|it| !are_alike(it, &written.0) || now > written.1 + REPEAT_NS) {
                self.state().log.write_everywhere(Some(now), &reading.clone().into());
                written = (reading, now);
            }
            match events.as_ref().map(|events| events.wait(PERIOD.as_millis() as u32)) {
                Some(Ok(EventData { event_data: Some(XidError::Value(xid)), .. })) => {
                    let xids = &mut lock(&self.markers.network.gpu).xids;
                    xids.extend((xids.len() < MOST_XIDS).then_some(xid as u32));
                }
                Some(Err(NvmlError::Timeout)) => self.is_active().then_some(())?,
                _ => wait()?,
            }
        }
        Some(())
    }
}

fn ecc_errors(device: &Device<'_>) -> u64 {
    device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile).unwrap_or(0)
}

fn read(device: &Device<'_>) -> Option<GpuClocks> {
    let reasons = device.current_throttle_reasons().unwrap_or(Reasons::NONE);
    let names = [
        (Reasons::SW_POWER_CAP | Reasons::HW_POWER_BRAKE_SLOWDOWN, Throttle::Power),
        (Reasons::SW_THERMAL_SLOWDOWN | Reasons::HW_THERMAL_SLOWDOWN, Throttle::Thermal),
        (Reasons::HW_SLOWDOWN, Throttle::Hardware),
        (Reasons::APPLICATIONS_CLOCKS_SETTING | Reasons::SYNC_BOOST, Throttle::Setting),
    ];
    Some(GpuClocks {
        sm_mhz: device.clock_info(Clock::SM).ok()?,
        max_sm_mhz: device.max_clock_info(Clock::SM).ok(),
        memory_mhz: device.clock_info(Clock::Memory).ok(),
        celsius: device.temperature(TemperatureSensor::Gpu).ok(),
        throttle: names.into_iter().filter(|(bits, _)| reasons.intersects(*bits)).map(|(_, name)| name).collect(),
    })
}

/// A busy GPU's clock wavers by a percent or so.
fn are_alike(a: &GpuClocks, b: &GpuClocks) -> bool {
    a.sm_mhz.abs_diff(b.sm_mhz) <= a.sm_mhz / 50 && (a.memory_mhz, &a.throttle) == (b.memory_mhz, &b.throttle)
}
