//! The inside of the network namespace.
