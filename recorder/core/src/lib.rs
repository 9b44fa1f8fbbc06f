//! The part of the recorder that knows neither Python nor torch.
//!
//! A hook tells a [`Recorder`] of each call before the job enters it, and again when the job has left it. The recorder
//! gives ops their keys, appends to one shard for each world that the process is in, and watches from threads of its
//! own whether the rank still moves and when ops complete on the device.
//!
//! Three rules keep it from harming the job. No method fails: after an error the recorder warns once and stops. Its
//! one lock is never held across a call into the job or the device's driver, either of which may hang. And nothing on
//! the way of an op or a wait makes a system call, except at a first use, or if the shard's next segment is not ready.

mod activity;
mod background;
mod backward;
mod brief;
mod calls;
mod chain;
mod copier;
pub mod data;
mod destination;
pub mod device;
mod direct;
mod disk;
mod ending;
pub mod environment;
mod graphs;
mod groups;
mod hang;
mod idle;
mod log;
mod monitor;
mod neighbour;
mod progress;
mod range;
mod recorder;
mod repeats;
mod sampler;
mod shard;
pub mod signals;
mod start_up;
mod steps;
mod streams;
mod threads;
mod timing;
mod vanished;

pub use brief::BriefLock;
pub use calls::{Caller, Ticket, WaitMode};
pub use graphs::Launch;
pub use groups::BatchKind;
pub use hang::{HangOptions, JobStore};
pub use log::{WorldId, warn};
pub use monitor::StackSource;
pub use range::Steps;
pub use recorder::{Recorder, Settings, lock};
pub use repeats::Repeat;
pub use steps::Stepper;
pub use streams::SyncTarget;
pub use threads::OsThread;
pub use timing::Timing;
