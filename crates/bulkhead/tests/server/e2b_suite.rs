//! Runs the tests in `e2b/`, in a network namespace of their own.

use std::fs;
use std::process::Command;

use rustix::process::geteuid;

use crate::support::lab::Lab;
use crate::support::{Host, Ran, installed, tier};

/// `form` is `urls` for plain HTTP with all four variables, or `domain` for TLS with only the key
/// and the domain. `marks` chooses among the tests.
pub fn suite(
    host: &Host,
    environment: &str,
    flavour: &str,
    form: &str,
    marks: &str,
    adjust: impl FnOnce(&mut Command),
) {
    let _lab = Lab(host);
    let versions = fs::read_dir(installed("test-venv/lib")).unwrap();
    let packages = versions.flatten().next().unwrap().path().join("site-packages");
    // Only root is sure of a cgroup, and of a way to the build folder.
    let own = match host.uid() {
        0 => format!("--memory 1G --mount {}:/packages", packages.display()),
        _ => String::new(),
    };
    let ceiling =
        format!("--cpus none --env PYTHONPATH=/packages {own} {}", tier::flags(&tier::CHOSEN));

    // Namespaces are made as the user who runs the tests, and the server then becomes the caller.
    let mut command = Command::new("unshare");
    let callers = host.command("true");
    command.env_clear().envs(callers.get_envs().filter_map(|(name, it)| Some((name, it?))));
    if !geteuid().is_root() {
        command.args(["--map-current-user", "--keep-caps"]);
    }
    command
        .args(["--net", "--mount"])
        .arg(installed(&format!("test-venvs/{environment}")).join("bin/python"))
        .args(["-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", "-m", marks])
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/server/e2b"))
        .args(std::env::var("BULKHEAD_TEST_ONLY").iter().flat_map(|it| ["-k", it]))
        .current_dir(&host.project)
        .env("TEST_BINARY", &host.binary)
        .env("TEST_CALLER", host.uid().to_string())
        .env("TEST_CEILING", ceiling)
        .env("TEST_FLAVOUR", flavour)
        .env("TEST_FORM", form)
        .env("TEST_NODE", installed("test-conda/bin/node"))
        .env("NODE_PATH", installed("test-node/node_modules"));
    adjust(&mut command);
    println!("{}", Ran::of(&mut command).ok());
}
