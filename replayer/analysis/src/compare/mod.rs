//! Whether one set of runs is slower than another, and why.
