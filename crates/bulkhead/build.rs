//! Lays a release binary out so that a start touches few of its pages.

use std::env;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=start.ld");
    let variable = |name| env::var(name).unwrap_or_default();
    // These two linkers do not read `INSERT`.
    let flags = variable("CARGO_ENCODED_RUSTFLAGS");
    if variable("PROFILE") != "release" || flags.contains("mold") || flags.contains("wild") {
        return;
    }
    println!("cargo::rustc-link-arg-bins=-T{}/start.ld", variable("CARGO_MANIFEST_DIR"));
    if variable("HOST") == variable("TARGET") && glibc_minor().is_some_and(|minor| minor >= 36) {
        println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
    }
}

fn glibc_minor() -> Option<u32> {
    let answer = Command::new("getconf").arg("GNU_LIBC_VERSION").output().ok()?.stdout;
    str::from_utf8(&answer).ok()?.trim().strip_prefix("glibc 2.")?.split('.').next()?.parse().ok()
}
