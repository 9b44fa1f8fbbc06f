//! The clock by which gaps are spent. This crate's tests have another, fake_clock.rs.

pub(crate) use std::thread::sleep;
use std::time::Duration;

pub(crate) use commtrace_schemas::shard::now_ns;
use parking_lot::{Condvar, MutexGuard};

/// Lets a moment pass, and stays awake.
pub(crate) fn spin() {
    std::thread::yield_now();
}

/// Sleeps, unless `waker` is notified.
pub(crate) fn sleep_on<T>(waker: &Condvar, guard: &mut MutexGuard<'_, T>, time: Duration) {
    waker.wait_for(guard, time);
}
