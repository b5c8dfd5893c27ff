//! Links a small program as a release binary is linked.

#![cfg(target_arch = "x86_64")]

use std::fs;
use std::path::Path;
use std::process::Command;

#[test]
fn data_behind_a_gate_is_relocated_only_when_the_gate_is_passed_and_ends_up_read_only() {
    let (here, scratch) =
        (Path::new(env!("CARGO_MANIFEST_DIR")), Path::new(env!("CARGO_TARGET_TMPDIR")));
    let (module, program) = (scratch.join("deferred.rs"), scratch.join("deferred"));
    fs::write(&module, include_str!("../../src/deferred.rs").replace("//!", "//")).unwrap();
    let flags = "--edition=2024 -O -Clto -Ccodegen-units=1 -Cpanic=abort -Cstrip=symbols \
                 -Ctarget-feature=+crt-static -Clink-arg=-Wl,-z,pack-relative-relocs";
    let mut rustc = Command::new("rustc");
    rustc.args(flags.split_whitespace()).env("DEFERRED", module);
    rustc.arg(format!("-Clinker={}", here.join("../../.cargo/link-in-two").display()));
    rustc.arg(here.join("tests/deferred/program.rs")).arg("-o").arg(&program);
    assert!(rustc.status().unwrap().success());

    let run = |args: &[&str], expected: &str| -> Vec<u32> {
        let said =
            String::from_utf8(Command::new(&program).args(args).output().unwrap().stdout).unwrap();
        let sizes = said.strip_prefix(expected).unwrap_or_else(|| panic!("it said {said:?}"));
        sizes.split_whitespace().map(|kib| kib.parse().unwrap()).collect()
    };
    for (argument, word, expected) in [
        ("open", "open", 0..128),
        ("near", "near", 256..384),
        ("far", "far", 1280..1408),
        ("through", "far", 1280..1408),
    ] {
        let written = run(&[argument], word);
        assert!(expected.contains(&written[0]), "{argument}: read-only KiB written: {written:?}");
        assert!(written[1] < 128, "{argument}: writable KiB written: {written:?}");
    }
}
