//! The model of execution: when each instruction can go ahead, and when each op can complete.
//!
//! A rank's host fills queues, and a queue runs its items in order. A launch is *ready* when it is at the head of its
//! queue and the rank's launch before it on the same communicator is complete. A matched op can run once all its ranks'
//! launches are ready and they agree on the op. So a send needs its receive, however small it is: a transport may
//! buffer a message, but no program can count on that.
//!
//! Two things stop a host until other *hosts* arrive, whatever their queues hold: creating a communicator, and
//! [connecting](connections) its ranks at a first use. Such a launch enters its queue only afterwards.
//!
//! [`SimState`] is that state for all ranks. It moves no data and has no threads: whoever drives it takes each runnable
//! matched op, does what it likes, and reports it complete. [`simulate`] does nothing in between, a
//! [`Scenario`] lets virtual time pass, and the `cpu` backend moves the data. No step ever disables another, so every
//! order of driving it ends in the same state.

mod blocked;
mod clock;
pub mod connections;
mod links;
mod moves;
mod simulate;
mod state;

pub use blocked::{Absence, BlockReason, Blocked};
pub use clock::{Happening, Leg, LegKind, Scenario, Start, TimedOutcome};
pub(crate) use links::Links;
pub use links::Nodes;
pub(crate) use moves::Move;
pub use simulate::{Outcome, Witness, simulate, simulate_past};
pub use state::{Notice, SimState, Until};
