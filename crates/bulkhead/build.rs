//! Links the binary: statically however it is installed, and in a release so that a start touches
//! few of its pages.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// What Rust asks the linker for, and the archives that hold the same.
const ARCHIVES: [(&str, &str); 7] = [
    ("c", "-l:libc.a -l:libgcc_eh.a -l:libgcc.a"),
    ("gcc_s", "-l:libgcc_eh.a -l:libgcc.a"),
    ("dl", "-l:libdl.a"),
    ("m", "-l:libm.a"),
    ("pthread", "-l:libpthread.a"),
    ("rt", "-l:librt.a"),
    ("util", "-l:libutil.a"),
];

fn main() {
    println!("cargo::rerun-if-changed=start.ld\ncargo::rerun-if-changed=no-capng.c");
    let libraries = PathBuf::from(variable("OUT_DIR"));
    link(&format!("-L{}", libraries.display()));
    let mut capng = compiler();
    capng.args(["-c", "-fPIE", "no-capng.c", "-o"]).arg(libraries.join("libcap-ng.a"));
    assert!(capng.status().expect("the C compiler runs").success());

    let is_static = variable("RUSTC_WORKSPACE_WRAPPER").ends_with("link-statically")
        || variable("CARGO_CFG_TARGET_FEATURE").contains("crt-static");
    if !is_static && variable("CARGO_CFG_TARGET_ENV") == "gnu" {
        link_statically(&libraries);
    }
    if variable("PROFILE") == "release" {
        lay_out();
    }
}

/// `cargo install` reads `.cargo` only in a checkout, and a build script cannot pass `crt-static`.
/// So the linker finds, under each shared library's name, a script that names its archive.
fn link_statically(libraries: &Path) {
    let mut trial = compiler();
    trial.args(["-static-pie", "-Wl,--defsym=main=capng_clear", "-lcap-ng", "-lm", "-L"]);
    trial.arg(libraries).arg("-o").arg(libraries.join("trial"));
    if !trial.status().is_ok_and(|status| status.success()) {
        return println!(
            "cargo::error=Bulkhead runs its own binary in images and guests, so it is linked \
             statically; install the static C library (glibc-static on Fedora), and try again"
        );
    }
    for (name, archives) in ARCHIVES {
        fs::write(libraries.join(format!("lib{name}.so")), format!("GROUP({archives})"))
            .expect("OUT_DIR is writable");
    }
    link("-static-pie");
}

fn lay_out() {
    // These two linkers do not read `INSERT`.
    let flags = variable("CARGO_ENCODED_RUSTFLAGS");
    if flags.contains("mold") || flags.contains("wild") {
        return;
    }
    link(&format!("-T{}/start.ld", variable("CARGO_MANIFEST_DIR")));
    if variable("HOST") == variable("TARGET") && glibc_minor().is_some_and(|minor| minor >= 36) {
        link("-Wl,-z,pack-relative-relocs");
    }
}

fn glibc_minor() -> Option<u32> {
    let answer = Command::new("getconf").arg("GNU_LIBC_VERSION").output().ok()?.stdout;
    str::from_utf8(&answer).ok()?.trim().strip_prefix("glibc 2.")?.split('.').next()?.parse().ok()
}

fn compiler() -> Command {
    Command::new(env::var_os("RUSTC_LINKER").unwrap_or("cc".into()))
}

fn link(argument: &str) {
    println!("cargo::rustc-link-arg-bins={argument}");
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_default()
}
