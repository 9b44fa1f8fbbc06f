//! The lines of a program that bear on what can move, in a third of the space.

use crate::{CallId, CommId, Instr, LaneId, LaunchId, Line, MarkId, QueueId};

/// As the [`Instr`] of the same name.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Move {
    Connect(CommId, CallId),
    /// The same for a communicator that the rank had before its first call.
    ConnectEarly(CommId),
    Launch(LaunchId),
    Mark(MarkId, QueueId),
    Await(MarkId, QueueId),
    Block(MarkId, CallId),
    /// It counts the other lane's moves.
    After(LaneId, u32),
}

impl Move {
    /// By lane.
    pub fn of(lanes: &[Vec<Line>]) -> Vec<Vec<Self>> {
        // For each lane, the lines that are moves.
        let lines_of = |lines: &[Line]| (0..).zip(lines).filter_map(|(at, line)| Self::new(line).map(|_| at)).collect();
        let kept: Vec<Vec<u32>> = lanes.iter().map(|lines| lines_of(lines)).collect();
        let renumber = |step| match step {
            Self::After(lane, lines) => Self::After(lane, kept[lane.index()].partition_point(|&at| at < lines) as u32),
            other => other,
        };
        let moves = |(lines, kept): (&Vec<Line>, &Vec<u32>)| {
            let mut moves = Vec::with_capacity(kept.len());
            moves.extend(lines.iter().filter_map(Self::new).map(renumber));
            moves
        };
        lanes.iter().zip(&kept).map(moves).collect()
    }

    fn new(line: &Line) -> Option<Self> {
        Some(match line.instr {
            Instr::Connect(comm) => line.call.map_or(Self::ConnectEarly(comm), |call| Self::Connect(comm, call)),
            Instr::Launch(launch) => Self::Launch(launch),
            Instr::Mark(mark, queue) => Self::Mark(mark, queue),
            Instr::Await(mark, queue) => Self::Await(mark, queue),
            Instr::Block(mark) => Self::Block(mark, line.call.unwrap_or_default()),
            Instr::After(lane, lines) => Self::After(lane, lines),
            // Time changes nothing about what can move.
            Instr::Pause(_) | Instr::Compute(..) | Instr::Step(_) | Instr::FirstStep(_) => return None,
            Instr::Graph(..) | Instr::Pass => return None,
        })
    }

    /// The call in which it waits.
    pub fn call(self, program: &crate::Program) -> Option<CallId> {
        match self {
            Self::Connect(_, call) | Self::Block(_, call) => Some(call),
            Self::Launch(launch) => Some(program.launch(launch).call),
            _ => None,
        }
    }
}
