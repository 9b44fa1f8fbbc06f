//! Recognizes a call that a thread has made before, which then needs neither describing nor encoding.
//!
//! Between two ops the job pushes the recorder out of the caches, so an op costs what its code takes to fetch. This path has
//! half of the general one's, and its functions stand together in the section `.text.hot`, which spares the TLB.

use std::cell::RefCell;

use commtrace_recorder::{Repeat, Ticket};

use crate::session::{Session, current_stream};

/// A step's distinct ops should fit.
const SLOTS: usize = 1 << 10;

type Slot = Option<(u64, Repeat)>;

thread_local! {
    /// By the hash of a call's op, arguments and stack.
    static KNOWN: RefCell<Option<Box<[Slot; SLOTS]>>> = const { RefCell::new(None) };
}

#[inline]
fn slot(hash: u64) -> usize {
    (hash >> 32) as usize % SLOTS
}

impl Session {
    /// Writes the op, if it is known and nothing about it has changed.
    #[inline]
    pub fn enter_again(&'static self, hash: u64) -> Option<Ticket> {
        let enter = |known: &RefCell<Option<Box<[Slot; SLOTS]>>>| {
            let known = known.try_borrow().ok()?;
            let (_, repeat) = known.as_ref()?[slot(hash)].as_ref().filter(|(own, _)| *own == hash)?;
            self.recorder.enter_again(repeat, current_stream(repeat.device())?)
        };
        KNOWN.try_with(enter).ok()?
    }
}

#[cold]
pub fn remember(hash: u64, repeat: Repeat) {
    let table = || vec![None; SLOTS].try_into().ok().expect("it has that length");
    let _ = KNOWN.try_with(|known| known.borrow_mut().get_or_insert_with(table)[slot(hash)] = Some((hash, repeat)));
}
