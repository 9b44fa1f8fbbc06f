//! Makes a trace of another size from a recorded one.
