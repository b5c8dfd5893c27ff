//! Builds one of the libraries in this folder. Build scripts take it in as a module.

use std::env;
use std::process::Command;

/// Makes `NAME.so` in the build's output folder.
pub fn library(name: &str) {
    let source = format!("../sys/preload/{name}.rs");
    println!("cargo::rerun-if-changed={source}");
    let variable = |name| env::var(name).expect("cargo sets it");
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args(["--edition=2024", "--crate-type=cdylib", "--target", &variable("TARGET")]);
    rustc.args(["-O", "-Cpanic=abort", "-Cstrip=symbols", "-Clink-arg=-nostartfiles"]);
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    rustc.args([&source, "-o", &format!("{}/{name}.so", variable("OUT_DIR"))]);
    assert!(rustc.status().expect("rustc runs").success());
}
