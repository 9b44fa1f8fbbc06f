//! torch.profiler's trace, which Kineto writes: Chrome's trace events, in no order.

mod arguments;
mod kernels;

use std::borrow::Cow;
use std::num::NonZeroU64;

use arguments::Arguments;
use commtrace_schemas::Device;
use kernels::Kernels;
use serde::Deserialize;
use serde_json::Value;

use crate::capture::Capture;
use crate::sources::json::Whole;
use crate::torch::facts::Facts;
use crate::torch::layers::Span;
use crate::torch::names::Role;
use crate::torch::profile::Profile;
use crate::torch::{RECORD, may_matter};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Head<'a> {
    #[serde(borrow)]
    name: Cow<'a, str>,
    #[serde(borrow)]
    cat: Cow<'a, str>,
    #[serde(borrow)]
    ph: Cow<'a, str>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event {
    /// In µs, as numbers or as strings.
    ts: Value,
    dur: Value,
    pid: Whole,
    tid: Whole,
    args: Arguments,
}

#[derive(Default)]
pub struct Reader {
    pub profile: Profile,
    /// What the events' times count from.
    pub base_ns: u64,
    /// Each device's model, by its index.
    pub devices: Vec<Value>,
    kernels: Kernels,
    device: Option<u32>,
}

impl Reader {
    /// `None` if the event is malformed.
    pub fn add(&mut self, text: &[u8], capture: &mut Capture) -> Option<()> {
        let text = String::from_utf8_lossy(text);
        let Head { name, cat, ph } = serde_json::from_str(&text).ok()?;
        let is = |categories: &[&str]| categories.iter().any(|category| category.eq_ignore_ascii_case(&cat));
        let is_kernel = is(&["kernel"]) && ["nccl", "rccl", "msccl"].iter().any(|library| name.contains(library));
        let is_launch = is(&["cuda_runtime", "cuda_driver", "runtime"]) && name.contains("Launch");
        // The device's rows repeat the host's annotations.
        let is_call = may_matter(&name) && !cat.starts_with("gpu_") && !is(&["python_function", "kernel"]);
        if ph != "X" || !(is_kernel || is_launch || is_call) {
            return Some(());
        }
        let event: Event = serde_json::from_str(&text).ok()?;
        let (start, thread) = (nanoseconds(&event.ts)?.max(1), event.tid.0.unwrap_or(0) as u32);
        let end = start.saturating_add(nanoseconds(&event.dur).unwrap_or(0).max(1));
        let span = Span { start, end, parent: 0, thread, t_ns: NonZeroU64::new(start), seq: event.args.seq() };
        if is_kernel {
            self.device = event.args.device.get().or(self.device);
            self.kernels.add_kernel(event.args.correlation, span);
        } else if is_launch {
            self.kernels.add_launch(event.args.correlation, span);
        } else if Profile::is_step(&name) {
            self.profile.add_step(&name, span, NonZeroU64::new(end));
        } else {
            capture.process.pid = event.pid.get();
            capture.counts_p2p_apart |= span.seq.is_some();
            let facts =
                if name == RECORD { Some(event.args.record()) } else { Facts::of_event(&name, || event.args.list()) };
            facts
                .filter(|facts| facts.role != Role::Other)
                .into_iter()
                .for_each(|it| self.profile.events.add(span, it));
        }
        Some(())
    }

    pub fn finish(mut self, capture: &mut Capture) {
        (self.profile.is_timed, self.profile.has_kernels) = (true, !self.kernels.is_empty());
        let launches = self.profile.finish(capture);
        self.kernels.time_calls(launches, &mut capture.calls);
        let calls = capture.calls.iter_mut().flat_map(|call| [&mut call.t_ns, &mut call.done_ns]);
        for time in calls.chain(capture.marks.iter_mut().map(|mark| &mut mark.t_ns)).flatten() {
            *time = time.saturating_add(self.base_ns);
        }
        capture.device = self.device.map(|index| {
            let model = self.devices.iter().find(|device| device["id"] == index).and_then(|it| it["name"].as_str());
            let kind = if model.is_some_and(|model| model.contains("AMD")) { "rocm" } else { "cuda" };
            Device { kind: kind.to_owned(), index: Some(index), name: model.map(str::to_owned), ..Device::default() }
        });
    }
}

fn nanoseconds(microseconds: &Value) -> Option<u64> {
    let fraction = || microseconds.as_f64().or_else(|| microseconds.as_str()?.parse().ok());
    microseconds.as_u64().map(|whole| whole.saturating_mul(1000)).or_else(|| Some((fraction()? * 1e3).round() as u64))
}
