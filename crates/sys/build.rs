//! Builds the small libraries in `preload`.

use std::env;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=preload");
    let variable = |name| env::var(name).expect("cargo sets it");
    for name in ["browser", "early_gvisor"] {
        let mut rustc = Command::new(variable("RUSTC"));
        rustc.args(["--edition=2024", "--crate-type=cdylib", "--target", &variable("TARGET")]);
        rustc.args(["-O", "-Cpanic=abort", "-Cstrip=symbols", "-Clink-arg=-nostartfiles"]);
        rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
        rustc.arg(format!("preload/{name}.rs"));
        rustc.arg("-o").arg(format!("{}/{name}.so", variable("OUT_DIR")));
        assert!(rustc.status().expect("rustc runs").success());
    }
}
