//! The one key that says how a world stands, and the keys by which ranks learn that it has changed.
//!
//! A store can only wait for a key to exist. So each state has a number, and ranks wait for the bell of the next.

use std::io;

use commtrace_schemas::Rank;

use super::board::Board;

const KEY: &str = "state";
/// The latest so many bells are there. Each change rings them all, in case an earlier judge died before it rang.
const BELLS: u64 = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Phase {
    #[default]
    Calm,
    /// A judge gathers the tails.
    Asking,
    /// It has printed a hang, and no round is called until it takes that back.
    Hung,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct WorldState {
    pub number: u64,
    pub phase: Phase,
    /// Who set it.
    pub judge: Rank,
}

fn bell(number: u64) -> String {
    format!("bell-{number}")
}

impl WorldState {
    /// The first state is the absence of the key.
    fn encode(self) -> Vec<u8> {
        let Self { number, phase, judge } = self;
        if number == 0 { Vec::new() } else { format!("{number} {phase:?} {judge}").into() }
    }

    pub fn read(board: &mut dyn Board) -> io::Result<Self> {
        let value = board.get(KEY)?;
        let parse = |text: &str| {
            let mut words = text.split(' ');
            let (number, name) = (words.next()?.parse().ok()?, words.next()?);
            let phase = [Phase::Calm, Phase::Asking, Phase::Hung].into_iter().find(|it| format!("{it:?}") == name)?;
            Some(Self { number, phase, judge: Rank(words.next()?.parse().ok()?) })
        };
        Ok(parse(&String::from_utf8_lossy(&value)).unwrap_or_default())
    }

    /// Waits for a moment, and returns whether there may be a newer one.
    pub fn listen(self, board: &mut dyn Board) -> io::Result<bool> {
        board.listen(&bell(self.number + 1))
    }

    /// Sets the next state and returns true, unless this one is out of date.
    pub fn advance(self, board: &mut dyn Board, phase: Phase, judge: Rank) -> io::Result<bool> {
        let next = Self { number: self.number + 1, phase, judge };
        let has_won = board.swap(KEY, &self.encode(), &next.encode())?;
        if has_won {
            next.bells().try_for_each(|key| board.set(&key, b"1"))?;
            board.delete(&bell(next.number.saturating_sub(BELLS)))?;
        }
        Ok(has_won)
    }

    fn bells(self) -> impl Iterator<Item = String> {
        (1..=self.number).rev().take(BELLS as usize).map(bell)
    }

    /// For the last rank to leave.
    pub fn clear(board: &mut dyn Board) -> io::Result<()> {
        Self::read(board)?.bells().chain([KEY.to_owned()]).try_for_each(|key| board.delete(&key))
    }
}
