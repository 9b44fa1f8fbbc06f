//! Follows an op by the library's own event after it, which spares the job's thread a call of the driver.

use super::markers::{Marker, Purpose, Stamp};
use super::{Event, Stream};
use crate::progress::Subject;
use crate::{Recorder, Ticket};

/// An event that its owner neither records again nor destroys until it is given back.
#[derive(Clone, Copy)]
pub struct Loan {
    event: Event,
    owner: usize,
    give_back: unsafe fn(owner: usize),
}

impl Loan {
    /// # Safety
    ///
    /// It must be sound to call `give_back(owner)` once, on any thread. The result must go to one
    /// [`Recorder::follow_by_loan`].
    pub unsafe fn new(event: Event, owner: usize, give_back: unsafe fn(usize)) -> Self {
        Self { event, owner, give_back }
    }
}

impl Marker {
    /// Gives back its event if that is a borrowed one. No lock of the recorder's may be held.
    pub(super) fn end_loan(&mut self) {
        if let Some(Loan { owner, give_back, .. }) = self.loan.take() {
            self.stamp = None;
            // SAFETY: a loan is in one marker, out of which it has just been taken.
            unsafe { give_back(owner) };
        }
    }
}

impl Recorder {
    /// Follows an op that is about to be left by the event that `lend` gives, which stands after it on the stream
    /// `ran_on`. Such an event has no time, so it is not asked for if device times are kept.
    #[inline]
    pub fn follow_by_loan(&self, ticket: &mut Ticket, ran_on: usize, lend: impl FnOnce() -> Option<Loan>) {
        let is_wanted = ticket.needs_marker && !ticket.in_block && !self.settings.times_device && self.follows_device();
        if let Some(called_on) = ticket.stream.filter(|_| is_wanted && self.driver_in_use().is_some())
            && let Some(loan) = lend()
        {
            ticket.needs_marker = false;
            let (subject, stamp) = (Subject::Op(ticket.key), Some(Stamp { event: loan.event, host_ns: 0 }));
            let marker = Marker { stamp, purpose: Purpose::End(subject, None), loan: Some(loan), pending_ns: 0 };
            self.take_off(subject, Stream { handle: ran_on, ..called_on }, marker, !ticket.is_async);
        }
    }
}
