//! For each call that has been lowered: the point at which each of its ops is complete, or the one that its event holds.

use super::builder::Point;
use crate::CallId;

#[derive(Default)]
pub(super) struct Completions {
    /// The calls in their order, each with the place of its first point.
    calls: Vec<(CallId, u32)>,
    points: Vec<Option<Point>>,
}

impl Completions {
    pub fn len(&self) -> usize {
        self.points.len()
    }

    /// Says whose the next points are.
    #[inline]
    pub fn begin(&mut self, call: CallId) {
        self.calls.push((call, self.points.len() as u32));
    }

    #[inline]
    pub fn push(&mut self, point: Option<Point>) {
        self.points.push(point);
    }

    #[inline]
    pub fn of(&self, call: CallId) -> &[Option<Point>] {
        // As a rule, no call between that one and the last has been left out.
        let guess = self
            .calls
            .last()
            .and_then(|&(last, _)| (self.calls.len() - 1).checked_sub(last.index().checked_sub(call.index())?));
        let search = || self.calls.binary_search_by_key(&call, |&(call, _)| call).ok();
        let Some(index) = guess.filter(|&index| self.calls[index].0 == call).or_else(search) else { return &[] };
        let end = self.calls.get(index + 1).map_or(self.points.len(), |&(_, next)| next as usize);
        &self.points[self.calls[index].1 as usize..end]
    }

    pub fn replace_from(&mut self, first: usize, with: Point) {
        self.points[first..].iter_mut().flatten().for_each(|point| *point = with);
    }
}
