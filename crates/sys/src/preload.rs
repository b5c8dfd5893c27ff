//! Shared libraries to preload into other programs, built from the `preload` folder.

/// Gives a browser its identity's cores and locale.
pub const BROWSER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/browser.so"));
/// Mends early releases of gVisor.
pub const EARLY_GVISOR: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/early_gvisor.so"));
