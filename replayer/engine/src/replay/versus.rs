//! The order in which the two arms of a comparison run.

/// By their numbers.
pub const ARMS: [&str; 2] = ["base", "new"];

/// How one run of an arm, or all of them, ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Turn {
    Completed,
    /// It hung, or gave wrong data.
    AtFault,
    Cancelled,
}

/// Calls `run` with an arm and the number of its pair, from 1. NCCL and CUDA read their settings once in a process, so
/// each run needs its own.
pub fn take_turns<E>(pairs: u32, mut run: impl FnMut(usize, u32) -> Result<Turn, E>) -> Result<Turn, E> {
    let mut ending = Turn::Completed;
    for pair in 1..=pairs {
        // Who goes first changes, so that a machine that warms up or slows down favours neither.
        for arm in if pair % 2 == 1 { [0, 1] } else { [1, 0] } {
            match run(arm, pair)? {
                Turn::Completed => {}
                // The other arm still runs, since whether it hangs too is worth knowing.
                Turn::AtFault => ending = Turn::AtFault,
                Turn::Cancelled => return Ok(Turn::Cancelled),
            }
        }
        if ending == Turn::AtFault {
            break;
        }
    }
    Ok(ending)
}
