//! The README and the docs. `pages.py` says how a block is marked.

#[path = "../code/guests.rs"]
#[expect(dead_code, reason = "the examples need only the guests")]
mod guests;
#[path = "../support/mod.rs"]
mod support;

use std::path::Path;
use std::process::Command;
use std::sync::Mutex;
use std::thread;

use support::lab::Lab;
use support::{Host, Ran, installed};

/// A script of this folder, which can reach only the servers that it starts.
fn script(host: &Host, name: &str) -> Command {
    let mut command = host.offline("unshare");
    command.arg("--mount").arg(installed("test-venv").join("bin/python")).arg("-B");
    command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/manual").join(name));
    command
}

fn check(name: &str) {
    Ran::of(script(&Host::new(), "checks.py").arg(name)).clean();
}

#[test]
fn links_and_anchors_resolve_and_every_page_is_listed() {
    check("links");
}

#[test]
fn the_real_loader_takes_each_policy() {
    check("policies");
}

#[test]
fn the_real_parser_takes_each_command_that_is_not_run() {
    check("commands");
}

#[test]
fn every_subcommand_and_flag_is_in_the_manual() {
    check("coverage");
}

#[test]
fn each_promise_names_a_test_that_exists() {
    check("promises");
}

#[test]
fn the_checks_fail_on_a_wrong_page() {
    Ran::of(&mut script(&Host::new(), "controls.py")).clean();
}

#[test]
fn the_examples_run_and_print_what_is_shown() {
    let listed = Ran::of(&mut script(&Host::new(), "examples.py"));
    assert!(listed.clean().lines().any(|page| page == "README.md"));
    let pages = Mutex::new(listed.clean().lines());
    let next = || pages.lock().unwrap().next();
    let failures = || -> String {
        let run = |page: &str| {
            let host = if page == "docs/code.md" { guests::host() } else { Host::new() };
            let _lab = Lab(&host);
            Ran::of(script(&host, "examples.py").arg(page))
        };
        std::iter::from_fn(next).map(run).filter(|ran| ran.code != 0).map(|it| it.stderr).collect()
    };
    let all = thread::scope(|scope| {
        [scope.spawn(failures), scope.spawn(failures)].map(|worker| worker.join().unwrap())
    });
    assert!(all.iter().all(String::is_empty), "{}", all.concat());
}
