//! Builds the small library that mends early gVisor releases.

use std::env;
use std::process::Command;

const SOURCE: &str = "../sys/preload/early_gvisor.rs";

fn main() {
    println!("cargo::rerun-if-changed={SOURCE}");
    let variable = |name| env::var(name).expect("cargo sets it");
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args(["--edition=2024", "--crate-type=cdylib", "--target", &variable("TARGET")]);
    rustc.args(["-O", "-Cpanic=abort", "-Cstrip=symbols", "-Clink-arg=-nostartfiles"]);
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    rustc.args([SOURCE, "-o", &format!("{}/early_gvisor.so", variable("OUT_DIR"))]);
    assert!(rustc.status().expect("rustc runs").success());
}
