//! The longest end of a growing text that has come before, by a suffix automaton.
//!
//! The state for each start of the text has that start's length as its number, and its edge to the next such state is read
//! from the text. So a text that repeats itself needs no table of edges.

use rustc_hash::FxHashMap;

const NONE: u32 = u32::MAX;

pub(super) struct Repeats<'a> {
    text: &'a [u32],
    /// How much of the text has been taken in.
    taken: u32,
    /// By state. Those past the text's length are copies.
    links: Vec<u32>,
    /// For each copy, its length and where it first ends.
    copies: Vec<(u32, u32)>,
    edges: FxHashMap<u32, FxHashMap<u32, u32>>,
}

impl<'a> Repeats<'a> {
    pub fn new(text: &'a [u32]) -> Self {
        Self { text, taken: 0, links: vec![NONE; text.len() + 1], copies: Vec::new(), edges: FxHashMap::default() }
    }

    /// Its length, and where it first ends.
    #[inline]
    pub fn longest(&self) -> (usize, usize) {
        let link = self.links[self.taken as usize];
        let (length, end) = if link == NONE { (0, 0) } else { self.extent(link) };
        (length as usize, end as usize)
    }

    /// Takes in the next symbol.
    #[inline]
    pub fn extend(&mut self) {
        let (symbol, mut state) = (self.text[self.taken as usize], self.links[self.taken as usize]);
        self.taken += 1;
        let next = loop {
            if state == NONE {
                return self.links[self.taken as usize] = 0;
            } else if let Some(next) = self.edge(state, symbol) {
                break next;
            }
            self.edges.entry(state).or_default().insert(symbol, self.taken);
            state = self.links[state as usize];
        };
        let length = self.extent(state).0 + 1;
        self.links[self.taken as usize] =
            if self.extent(next).0 == length { next } else { self.copy(state, symbol, next) };
    }

    /// Gives the shorter texts of `next` a state of their own.
    fn copy(&mut self, mut state: u32, symbol: u32, next: u32) -> u32 {
        let (copy, mut edges) = (self.links.len() as u32, self.edges.get(&next).cloned().unwrap_or_default());
        edges.extend((next < self.taken).then(|| (self.text[next as usize], next + 1)));
        self.edges.insert(copy, edges);
        self.copies.push((self.extent(state).0 + 1, self.extent(next).1));
        self.links.push(self.links[next as usize]);
        self.links[next as usize] = copy;
        while state != NONE && self.edge(state, symbol) == Some(next) {
            self.edges.entry(state).or_default().insert(symbol, copy);
            state = self.links[state as usize];
        }
        copy
    }

    #[inline]
    fn edge(&self, state: u32, symbol: u32) -> Option<u32> {
        match state < self.taken && self.text[state as usize] == symbol {
            true => Some(state + 1),
            false => self.edges.get(&state)?.get(&symbol).copied(),
        }
    }

    #[inline]
    fn extent(&self, state: u32) -> (u32, u32) {
        (state as usize).checked_sub(self.text.len() + 1).map_or((state, state), |copy| self.copies[copy])
    }
}
