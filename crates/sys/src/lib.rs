//! Safe wrappers for the kernel calls that Bulkhead needs.

#[allow(unsafe_code)]
pub mod net;
