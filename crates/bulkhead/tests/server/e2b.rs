//! E2B's SDKs, unmodified.

use rustix::process::geteuid;

use crate::support::{Host, STRANGER};

fn suite(user: Option<u32>, environment: &str, flavour: &str, form: &str, marks: &str) {
    let host = Host::of(user.filter(|_| geteuid().is_root()));
    crate::e2b_suite::suite(&host, environment, flavour, form, marks, |_| ());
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
