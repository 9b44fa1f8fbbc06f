//! Messages that move before their receiver is there.
//!
//! A sender that is done before its data has arrived has left it in a buffer. Over sockets and NVLink the data then
//! moves at once, behind the message before, and a late receiver shows only what was left of it. Over InfiniBand it
//! waits for the receiver. The messages whose receiver came first give the usual time, and the others tell which of
//! the two fits. One that moved unseen is taken to have had the usual time.

use rustc_hash::FxHashMap;

/// Messages from one launch to another, on rank 0's clock.
#[derive(Clone, Copy, Debug)]
pub(super) struct Message {
    pub bytes: u64,
    pub sent_ns: i64,
    /// When both ranks were ready.
    pub arrival_ns: i64,
    /// From then until the receiver had it.
    pub seen_ns: u64,
    /// Whether its sender needed nothing of its receiver.
    pub is_buffered: bool,
}

/// When a message's data moved.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Moved {
    FromArrival,
    Eagerly {
        start_ns: i64,
        wire_ns: u64,
    },
    /// Its receiver was late for all its like, so it may have moved unseen.
    Unknown,
}

impl Message {
    /// Sizes within a factor of four.
    fn class(&self) -> u32 {
        self.bytes.max(1).ilog2() / 2
    }

    fn is_seen_whole(&self) -> bool {
        self.arrival_ns.abs_diff(self.sent_ns) <= self.seen_ns / 8
    }
}

/// Takes one sequence's messages, in order.
pub(super) fn moves(messages: &[Message]) -> Vec<Moved> {
    let mut costs = FxHashMap::<u32, Vec<f64>>::default();
    for message in messages.iter().filter(|message| message.is_seen_whole()) {
        costs.entry(message.class()).or_default().push(message.seen_ns as f64 / message.bytes.max(1) as f64);
    }
    costs.values_mut().for_each(|costs| costs.sort_by(f64::total_cmp));
    let usual_ns = |it: &Message| costs.get(&it.class()).map(|costs| costs[costs.len() / 2] * it.bytes.max(1) as f64);
    // By class, how much better it explains the receivers' times that the data waited for them.
    let mut waited = FxHashMap::<u32, f64>::default();
    for (message, moved) in messages.iter().zip(in_order(messages, usual_ns)) {
        let (Moved::Eagerly { start_ns, .. }, Some(usual_ns)) = (moved, usual_ns(message)) else { continue };
        let left_ns = (usual_ns - message.arrival_ns.saturating_sub(start_ns) as f64).max(0.0);
        // A receiver that was nearly in time fits both.
        if left_ns < usual_ns / 2.0 {
            let [eager, waiting] = [left_ns, usual_ns].map(|ns| (ns - message.seen_ns as f64).abs());
            *waited.entry(message.class()).or_default() += eager - waiting;
        }
    }
    let is_eager = |it: &Message| waited.get(&it.class()).is_none_or(|&ns| ns <= 0.0);
    let moves = in_order(messages, |it| usual_ns(it).filter(|_| is_eager(it)));
    let or_unknown =
        |(it, moved): (&Message, _)| if it.is_buffered && usual_ns(it).is_none() { Moved::Unknown } else { moved };
    messages.iter().zip(moves).map(or_unknown).collect()
}

/// As if each buffered message that has a usual time were eager.
fn in_order(messages: &[Message], usual_ns: impl Fn(&Message) -> Option<f64>) -> impl Iterator<Item = Moved> {
    messages.iter().scan(i64::MIN, move |free_ns, message| {
        let Some(usual_ns) = usual_ns(message).filter(|_| message.is_buffered) else { return Some(Moved::FromArrival) };
        let start_ns = message.sent_ns.max(*free_ns);
        let most_ns = message.arrival_ns.saturating_add_unsigned(message.seen_ns).saturating_sub(start_ns).max(0);
        // A receiver that waited for half of it or more has shown its end.
        let wire_ns = (most_ns as u64).min(message.seen_ns.saturating_mul(2).max(usual_ns as u64));
        *free_ns = start_ns.saturating_add_unsigned(wire_ns);
        Some(Moved::Eagerly { start_ns, wire_ns })
    })
}
