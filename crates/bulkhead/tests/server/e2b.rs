//! E2B's SDKs, unmodified. The tests are in `e2b/`, and run in a network namespace of their own.

use std::fs;

use rustix::process::geteuid;

use crate::support::lab::Lab;
use crate::support::{Host, Ran, STRANGER, installed, tier};

/// `form` is `urls` for plain HTTP with all four variables, or `domain` for TLS with only the key
/// and the domain. `marks` chooses among the tests.
fn suite(user: Option<u32>, environment: &str, flavour: &str, form: &str, marks: &str) {
    let host = Host::of(user.filter(|_| geteuid().is_root()));
    let _lab = Lab(&host);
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
    let mut command = std::process::Command::new("unshare");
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
    println!("{}", Ran::of(&mut command).ok());
}

#[test]
fn the_sync_python_and_javascript_sdks_work_with_four_variables() {
    suite(None, "e2b", "sync", "urls", "");
}

#[test]
fn the_async_python_and_javascript_sdks_work_with_only_a_domain() {
    suite(None, "e2b", "async", "domain", "not once");
}

#[test]
fn the_version_that_openai_agents_pins_works_with_that_packages_client() {
    suite(None, "e2b-pinned", "async", "domain", "not once");
}

#[test]
fn that_client_works_with_four_variables() {
    suite(None, "e2b-pinned", "async", "urls", "pinned");
}

#[test]
fn that_version_works_without_asyncio_against_an_unprivileged_server() {
    suite(Some(STRANGER), "e2b-pinned", "sync", "domain", "not once");
}
