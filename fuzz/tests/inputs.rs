//! Runs each target on its seeds, and on every input that once broke it.

use std::fs;
use std::panic::catch_unwind;
use std::path::Path;

use bulkhead_fuzz::TARGETS;

#[test]
fn every_seed_is_accepted_and_no_input_breaks_a_promise() {
    let inputs = Path::new(env!("CARGO_MANIFEST_DIR")).join("inputs");
    assert_eq!(fs::read_dir(&inputs).unwrap().count(), TARGETS.len(), "a folder has no target");
    let mut failed = Vec::new();
    for (name, target) in TARGETS {
        let mut seeds = 0;
        for entry in fs::read_dir(inputs.join(name)).unwrap().map(Result::unwrap) {
            let input = fs::read(entry.path()).unwrap();
            // A seed that is refused would leave the fuzzer at the parser's first check.
            let is_seed = entry.file_name().to_string_lossy().starts_with("seed-");
            seeds += usize::from(is_seed);
            match catch_unwind(|| target(&input)) {
                Ok(None) if is_seed => failed.push((entry.path(), "was refused")),
                Ok(_) => {}
                Err(_) => failed.push((entry.path(), "broke a promise")),
            }
        }
        assert!(seeds > 0, "{name} has no seed");
    }
    assert!(failed.is_empty(), "{failed:#?}");
}
