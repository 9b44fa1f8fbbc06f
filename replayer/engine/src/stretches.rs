//! Chooses which launches are timed together.
//!
//! An event between two ops costs the host and the device microseconds, which is a good part of a small op. Where the
//! same op comes many times with nothing between, one event after every few tells nearly as much: each gets their mean.

use commtrace_model::{Instr, LaunchId, Line};

use crate::script::Script;

/// How many launches share an event.
const LEN: usize = 8;

/// Consecutive launches that are timed as one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stretch {
    pub first: LaunchId,
    pub len: usize,
    /// If not, as in a graph, none of them gets a duration.
    pub are_alike: bool,
}

impl Stretch {
    /// The launches of a graph, if it has any.
    pub fn of_graph(body: &[Line]) -> Option<Self> {
        let mut launches =
            body.iter().filter_map(|line| if let Instr::Launch(id) = line.instr { Some(id) } else { None });
        let (first, len) = (launches.next()?, 1 + launches.count());
        Some(Self { first, len, are_alike: len == 1 && gaps_in(body).next().is_none() })
    }

    pub fn launches(self) -> impl DoubleEndedIterator<Item = LaunchId> {
        (self.first.index()..self.first.index() + self.len).map(LaunchId::new)
    }
}

/// The time of each gap in a graph.
pub(crate) fn gaps_in(body: &[Line]) -> impl Iterator<Item = u64> + Clone {
    body.iter().filter_map(|line| line.instr.gap_ns())
}

/// The stretch of each launch. Unless `shared`, every launch is one of its own.
pub(crate) fn stretches(script: &Script, shared: bool) -> Vec<Stretch> {
    let program = &script.program;
    let mut stretches: Vec<_> =
        (0..program.launches.len()).map(|id| Stretch { first: LaunchId::new(id), len: 1, are_alike: true }).collect();
    let repeats = |before: &Instr, after: &Instr| {
        let (&Instr::Launch(before), &Instr::Launch(after)) = (before, after) else { return false };
        let place = |id| (program.launch(id).queue, program.launch(id).comm);
        let moves = |id| script.batch(id).items.iter().map(|item| (&item.transfer, item.peer));
        after.0 == before.0 + 1
            && place(before) == place(after)
            && moves(before).eq(moves(after))
            && !script.batch(before).sets_up
    };
    for lane in program.lanes.iter().filter(|_| shared) {
        let instrs: Vec<_> = lane.iter().map(|line| line.instr).filter(|&instr| instr != Instr::Pass).collect();
        for chunk in instrs.chunk_by(repeats).flat_map(|run| run.chunks_exact(LEN)) {
            if let Instr::Launch(first) = chunk[0] {
                stretches[first.index()..][..LEN].fill(Stretch { first, len: LEN, are_alike: true });
            }
        }
    }
    stretches
}
