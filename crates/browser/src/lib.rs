//! Browsers in sandboxes.
