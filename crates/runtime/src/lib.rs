//! Runs commands in Bulkhead sandboxes.

mod home;

pub use home::Home;
