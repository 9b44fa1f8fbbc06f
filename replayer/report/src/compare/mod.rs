//! A comparison, as text and as feeds.
