//! A guest that sends what it must not.
