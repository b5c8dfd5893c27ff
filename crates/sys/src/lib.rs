//! Safe wrappers for the kernel calls that Bulkhead needs.
