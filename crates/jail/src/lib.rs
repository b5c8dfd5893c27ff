//! Bulkhead's native jail and its init.

pub mod net;
