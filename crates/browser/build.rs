//! Builds the small library that gives a browser its identity's cores and locale.

#[path = "../sys/preload/build.rs"]
mod preload;

fn main() {
    preload::library("browser");
}
