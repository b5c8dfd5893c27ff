//! Images and GPUs, against Debian's registry and images that other tools made.

#[path = "../support/mod.rs"]
mod support;

mod building;
mod gpu;
mod hostile;
mod importing;
mod pulling;
mod running;
mod shop;
mod storing;
