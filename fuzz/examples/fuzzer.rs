//! The target that `$FUZZ_TARGET` names. `scripts/fuzz` builds this with libFuzzer. Without it,
//! this runs the target on the files that are named.

#![cfg_attr(fuzzing, no_main)]

use std::sync::LazyLock;

use bulkhead_fuzz::{TARGETS, Target};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
    let found = TARGETS.iter().find(|(own, _)| *own == name);
    found.expect("FUZZ_TARGET must name a folder of fuzz/inputs").1
});

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    _ = TARGET(input);
});

#[cfg(not(fuzzing))]
fn main() -> std::io::Result<()> {
    for path in std::env::args().skip(1) {
        let taken = TARGET(&std::fs::read(&path)?).is_some();
        println!("{path}: {}", if taken { "accepted" } else { "refused" });
    }
    Ok(())
}
