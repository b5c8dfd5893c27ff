//! Builds the small library that mends early gVisor releases.

#[path = "../sys/preload/build.rs"]
mod preload;

fn main() {
    preload::library("early_gvisor");
}
