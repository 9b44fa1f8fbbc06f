//! The recorder without torch: calls go in, and the shard is read back.

mod device;
mod keys;
mod rig;
mod timing;
