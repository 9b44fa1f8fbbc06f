//! Checks the end of a long trace first.
