//! A trace's timeline, for Perfetto.
