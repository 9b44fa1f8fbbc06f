//! The recorder without torch: calls go in, and the shard is read back.

mod device;
mod keys;
mod range;
mod rig;
mod timing;
mod twins;
mod untimed;
