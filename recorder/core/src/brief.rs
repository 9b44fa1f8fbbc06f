//! A lock for what the hot path shares, which is held briefly and seldom wanted by two threads.
//!
//! An op and its wait take ten of these. Each costs one atomic operation, where a `Mutex` costs two, since nobody has
//! to be woken. A thread that finds it taken tries again: at once, then after yielding, and then between short sleeps.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use spin::mutex::{SpinMutex, SpinMutexGuard};

const SPINS: u32 = 200;
const YIELDS: u32 = 200;
const PAUSE: Duration = Duration::from_micros(100);

#[derive(Default)]
pub struct BriefLock<T> {
    waiting: AtomicU32,
    mutex: SpinMutex<T>,
}

pub type BriefGuard<'a, T> = SpinMutexGuard<'a, T>;

impl<T> BriefLock<T> {
    pub fn new(value: T) -> Self {
        Self { waiting: AtomicU32::new(0), mutex: SpinMutex::new(value) }
    }

    #[inline]
    pub fn lock(&self) -> BriefGuard<'_, T> {
        self.mutex.try_lock().unwrap_or_else(|| self.wait())
    }

    /// Runs `body` under the lock for each item, and between two items lets go of it for any thread that is waiting.
    pub fn for_each_giving_way<I>(&self, items: impl IntoIterator<Item = I>, mut body: impl FnMut(&mut T, I)) {
        let mut held = None;
        for item in items {
            if self.waiting.load(Relaxed) > 0 {
                held = None;
                // A waiter that has fallen asleep is not waited for.
                (0..SPINS).take_while(|_| self.waiting.load(Relaxed) > 0).for_each(|_| std::hint::spin_loop());
            }
            body(held.get_or_insert_with(|| self.lock()), item);
        }
    }

    #[cold]
    fn wait(&self) -> BriefGuard<'_, T> {
        self.waiting.fetch_add(1, Relaxed);
        let mut tries = 0u32;
        loop {
            match tries.checked_sub(SPINS) {
                None => std::hint::spin_loop(),
                Some(..YIELDS) => std::thread::yield_now(),
                Some(_) => std::thread::sleep(PAUSE),
            }
            if !self.mutex.is_locked()
                && let Some(guard) = self.mutex.try_lock()
            {
                self.waiting.fetch_sub(1, Relaxed);
                return guard;
            }
            tries = tries.saturating_add(1);
        }
    }
}
