//! State that an earlier release wrote opens whole. `tests/stored` has one folder for each version
//! of the formats, with made-up keys. They are never rewritten.

use std::process::Command;

use crate::servers::Mock;
use crate::support::{Host, Ran};

#[test]
fn the_vault_and_the_audit_logs_of_version_1_open() {
    let (mock, host) = (Mock::new(), Host::new());
    let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/v1");
    Ran::of(Command::new("cp").args(["-r", stored]).arg(host.path("../state"))).clean();

    let verified = host.outside("bulkhead audit verify");
    assert!(
        verified.clean().contains("crashed: ")
            && verified.stdout.ends_with("2 of 2 logs are intact\n")
    );
    assert!(host.outside("bulkhead audit show closed --denied").clean().contains("a.test"));
    assert!(host.outside("bulkhead audit limits").clean().ends_with("days   none"));

    host.run(&mock.and("--secret OLD@a.test"), r#"curl -sS -H "x-api-key: $OLD" https://a.test/"#)
        .clean();
    assert_eq!(mock.header("x-api-key"), "made-up-value-of-version-1");
}
