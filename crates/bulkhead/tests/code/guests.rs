//! Builds the guests once, and lends them to each caller.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;

use crate::support::{Host, Ran, each_caller, installed};

/// A home in which `setup wasm` has run. It is kept from one run of the tests to the next.
pub static HOME: LazyLock<PathBuf> = LazyLock::new(|| {
    let home = Path::new(env!("CARGO_TARGET_TMPDIR")).join("wasm");
    let host = Host::new();
    let mut setup = host.bulkhead("setup wasm --from");
    Ran::of(setup.arg(installed("test-wasm")).env("BULKHEAD_HOME", &home)).ok();
    home
});

/// Python on the wasm tier, then on the native one, and JavaScript likewise.
pub const PYTHONS: [&str; 2] = ["-l python", "-l python --tier native"];
pub const JAVASCRIPTS: [&str; 2] = ["-l javascript", "-l javascript --tier native"];

pub fn host() -> Host {
    let host = Host::new();
    host.lend_guests();
    host
}

pub fn each_host(test: impl Fn(&Host)) {
    each_caller(|host| {
        host.lend_guests();
        test(host);
    });
}

impl Host {
    fn lend_guests(&self) {
        let copy = r#"cp -al "$0"/* "$1" 2>/dev/null || cp -a "$0"/* "$1""#;
        let folders = [HOME.join("wasm/guests"), self.folder("../state/wasm/guests")];
        Ran::of(Command::new("sh").args(["-c", copy]).args(folders)).clean();
    }

    /// `bulkhead code FLAGS -c CODE`.
    pub fn coding(&self, flags: &str, code: &str) -> Command {
        let mut command = self.bulkhead(&format!("code {flags} -c"));
        command.arg(code);
        command
    }

    pub fn code(&self, flags: &str, code: &str) -> Ran {
        Ran::of(&mut self.coding(flags, code))
    }

    /// The same with `--json`. Its status must be the one that it prints.
    #[track_caller]
    pub fn result(&self, flags: &str, code: &str) -> Value {
        let ran = self.code(&format!("--json {flags}"), code);
        let result: Value = serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{ran:?}"));
        assert_eq!(result["exit"]["code"], ran.code);
        result
    }

    /// The records of the sandboxes with a name.
    pub fn audit(&self, name: &str) -> Vec<Value> {
        let ran = Ran::of(&mut self.bulkhead(&format!("audit show --json {name}")));
        ran.ok().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}
