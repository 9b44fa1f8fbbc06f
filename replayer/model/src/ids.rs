//! Places in the tables of a job and a plan.

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        pub struct $name(pub u32);

        impl $name {
            #[inline]
            pub fn new(index: usize) -> Self {
                Self(u32::try_from(index).expect("no table has 2^32 rows"))
            }

            #[inline]
            pub fn index(self) -> usize {
                self.0 as usize
            }
        }
    )*};
}

ids! {
    /// In [`crate::History::ops`].
    OpId,
    /// In [`crate::History::calls`].
    CallId,
    /// One of a rank's independent threads. 0 is the main one.
    LaneId,
    /// In [`crate::Plan::comms`].
    CommId,
    /// In [`crate::Plan::matched_ops`].
    MatchedOpId,
    /// In [`crate::Program::launches`].
    LaunchId,
    /// A stream as a program sees it: one of the job's, or a communicator's own. One lane feeds it.
    QueueId,
    /// A slot that holds a point in a queue, as a CUDA event does.
    MarkId,
}
