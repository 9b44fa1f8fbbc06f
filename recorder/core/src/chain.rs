//! A list that only grows, so that a signal handler can walk it meanwhile.

use std::sync::OnceLock;

pub(crate) struct Chain<T>(OnceLock<Box<(T, Chain<T>)>>);

impl<T> Chain<T> {
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    pub fn push(&self, item: T) {
        let (mut end, mut link) = (self, Box::new((item, Self::new())));
        while let Err(refused) = end.0.set(link) {
            (end, link) = (&end.0.wait().1, refused);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        std::iter::successors(self.0.get(), |link| link.1.0.get()).map(|link| &link.0)
    }
}

impl<T> Default for Chain<T> {
    fn default() -> Self {
        Self::new()
    }
}
