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
use crate::memo::Memo;
use crate::sources::values::Whole;
use crate::torch::facts::Facts;
use crate::torch::layers::Span;
use crate::torch::profile::Profile;
use crate::torch::{RECORD, is_worth_parsing, may_matter};

/// What tells whether an event matters whose other fields are not as expected.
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
pub struct Event<'a> {
    #[serde(borrow)]
    name: Cow<'a, str>,
    #[serde(borrow)]
    cat: Cow<'a, str>,
    #[serde(borrow)]
    ph: Cow<'a, str>,
    ts: Nanoseconds,
    dur: Nanoseconds,
    pid: Whole,
    tid: Whole,
    #[serde(borrow)]
    args: Arguments<'a>,
}

/// From µs, as a number or as a string.
#[derive(Default, Deserialize)]
#[serde(from = "Value")]
struct Nanoseconds(Option<u64>);

pub enum Parsed<'a> {
    Kernel {
        correlation: Whole,
        device: Whole,
        span: Span,
    },
    Launch {
        correlation: Whole,
        span: Span,
    },
    /// A step, or a layer of a call.
    Host(Box<Event<'a>>, Span),
    Other,
}

#[derive(PartialEq)]
enum Class {
    Kernel,
    Launch,
    Host,
    Other,
}

#[derive(Default)]
pub struct Reader {
    pub profile: Profile,
    /// What the events' times count from.
    pub base_ns: u64,
    /// Each device's model, by its index.
    pub devices: Vec<Value>,
    kernels: Kernels,
    /// By an event's name and arguments, the id of its facts if it has any, or `None` if they are malformed.
    facts: Memo<Option<Option<u32>>>,
    device: Option<u32>,
}

/// `None` if the event is malformed.
pub fn parse(json: &str) -> Option<Parsed<'_>> {
    if !is_worth_parsing(json) {
        return Some(Parsed::Other);
    }
    let Ok(event) = serde_json::from_str::<Event<'_>>(json) else {
        let Head { name, cat, ph } = serde_json::from_str(json).ok()?;
        return (classify(&name, &cat, &ph) == Class::Other).then_some(Parsed::Other);
    };
    let Arguments { correlation, device, .. } = event.args;
    let span = event.ts.0.map(|start| {
        let (start, thread) = (start.max(1), event.tid.0.unwrap_or(0) as u32);
        let end = start.saturating_add(event.dur.0.unwrap_or(0).max(1));
        Span { start, end, parent: 0, thread, t_ns: NonZeroU64::new(start), seq: event.args.seq() }
    });
    Some(match classify(&event.name, &event.cat, &event.ph) {
        Class::Kernel => Parsed::Kernel { correlation, device, span: span? },
        Class::Launch => Parsed::Launch { correlation, span: span? },
        Class::Host => Parsed::Host(Box::new(event), span?),
        Class::Other => Parsed::Other,
    })
}

fn classify(name: &str, category: &str, phase: &str) -> Class {
    let is = |categories: &[&str]| categories.iter().any(|it| it.eq_ignore_ascii_case(category));
    match () {
        () if phase != "X" => Class::Other,
        () if is(&["kernel"]) && ["nccl", "rccl", "msccl"].iter().any(|it| name.contains(it)) => Class::Kernel,
        () if is(&["cuda_runtime", "cuda_driver", "runtime"]) && name.contains("Launch") => Class::Launch,
        // The device's rows repeat the host's annotations.
        () if category.starts_with("gpu_") || is(&["python_function", "kernel"]) => Class::Other,
        () if may_matter(name) => Class::Host,
        () => Class::Other,
    }
}

impl Reader {
    /// `None` if the event is malformed.
    pub fn add(&mut self, parsed: Parsed<'_>, capture: &mut Capture) -> Option<()> {
        match parsed {
            Parsed::Kernel { correlation, device, span } => {
                self.device = device.get().or(self.device);
                self.kernels.add_kernel(correlation, span);
            }
            Parsed::Launch { correlation, span } => self.kernels.add_launch(correlation, span),
            Parsed::Host(event, span) if Profile::is_step(&event.name) => {
                self.profile.add_step(&event.name, span, NonZeroU64::new(span.end));
            }
            Parsed::Host(event, span) => {
                let (Event { name, pid, args, .. }, events) = (&*event, &mut self.profile.events);
                let facts = (*self.facts.get((name, args.repeated()), || {
                    let list = args.list()?;
                    let facts = if name == RECORD { Some(args.record(list)?) } else { Facts::of_event(name, || list) };
                    Some(facts.and_then(|facts| events.intern(&facts)))
                }))?;
                capture.process.pid = pid.get();
                capture.counts_p2p_apart |= span.seq.is_some();
                facts.into_iter().for_each(|facts| events.add(span, facts));
            }
            Parsed::Other => {}
        }
        Some(())
    }

    pub fn finish(mut self, capture: &mut Capture) {
        (self.profile.is_timed, self.profile.has_kernels) = (true, !self.kernels.is_empty());
        let launches = self.profile.finish(capture);
        self.kernels.time_calls(launches, capture);
        let calls = capture.calls.iter_mut().map(|call| &mut call.t_ns);
        let calls = calls.chain(capture.timings.iter_mut().map(|timing| &mut timing.done_ns));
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

impl From<Value> for Nanoseconds {
    fn from(microseconds: Value) -> Self {
        let fraction = || microseconds.as_f64().or_else(|| microseconds.as_str()?.parse().ok());
        let whole = microseconds.as_u64().map(|whole| whole.saturating_mul(1000));
        Self(whole.or_else(|| Some((fraction()? * 1e3).round() as u64)))
    }
}
