//! A lock for what the hot path shares, which is held briefly and seldom wanted by two threads.
//!
//! An op and its wait take ten of these. Each costs one atomic operation, where a `Mutex` costs two, since nobody has
//! to be woken. A thread that finds it taken tries again: at once, then after yielding, and then between short sleeps.

use std::time::Duration;

use spin::mutex::{SpinMutex, SpinMutexGuard};

const SPINS: u32 = 200;
const YIELDS: u32 = 200;
const PAUSE: Duration = Duration::from_micros(100);

#[derive(Default)]
pub struct BriefLock<T>(SpinMutex<T>);

pub type BriefGuard<'a, T> = SpinMutexGuard<'a, T>;

impl<T> BriefLock<T> {
    pub fn new(value: T) -> Self {
        Self(SpinMutex::new(value))
    }

    #[inline]
    pub fn lock(&self) -> BriefGuard<'_, T> {
        self.0.try_lock().unwrap_or_else(|| self.wait())
    }

    #[cold]
    fn wait(&self) -> BriefGuard<'_, T> {
        let mut tries = 0u32;
        loop {
            match tries.checked_sub(SPINS) {
                None => std::hint::spin_loop(),
                Some(..YIELDS) => std::thread::yield_now(),
                Some(_) => std::thread::sleep(PAUSE),
            }
            if !self.0.is_locked()
                && let Some(guard) = self.0.try_lock()
            {
                return guard;
            }
            tries = tries.saturating_add(1);
        }
    }
}
