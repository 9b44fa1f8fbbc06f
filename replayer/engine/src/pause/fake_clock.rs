//! A clock that moves only when it is waited on, and then at once. So it tells how long a replay means to take.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

static NOW_NS: AtomicU64 = AtomicU64::new(1_000_000_000);
/// Held by the test that is using the clock.
pub(super) static IN_USE: Mutex<()> = Mutex::new(());

pub(crate) fn now_ns() -> u64 {
    NOW_NS.load(SeqCst)
}

pub(crate) fn sleep(time: Duration) {
    NOW_NS.fetch_add((time.as_nanos() as u64).max(1), SeqCst);
}

pub(crate) fn spin() {
    sleep(Duration::ZERO);
}

pub(crate) fn sleep_on<T>(_: &Condvar, _: &mut MutexGuard<'_, T>, time: Duration) {
    sleep(time);
}
