//! Counts what a rank has issued, so that a reader can start in the middle of its records.
