//! The Python package. Its own tests are in `python/tests`.

use std::path::{Path, PathBuf};

use crate::support::{Host, Ran, each_caller, installed};

fn package() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../python")
}

/// A framework can reach nothing but the server that the tests start.
fn pytest(environment: &str, files: &[&str]) {
    let host = Host::new();
    let mut command = host.offline(installed("test-venvs").join(environment).join("bin/python"));
    command.args(["-m", "pytest", "-q", "-p", "no:cacheprovider", "--basetemp", "../pytest"]);
    command.args(files.iter().map(|name| package().join(format!("tests/test_{name}.py"))));
    command.env("PYTHONPATH", package().join("src"));
    Ran::of(
        command.env("PYTHONPYCACHEPREFIX", Path::new(env!("CARGO_TARGET_TMPDIR")).join("python")),
    )
    .ok();
}

#[test]
fn the_package_works_against_a_server() {
    pytest("python-agents", &["sandbox", "async", "tools"]);
}

#[test]
fn the_package_works_with_only_the_binary() {
    pytest("python-agents", &["local"]);
}

#[test]
fn a_decorated_function_runs_in_a_fresh_sandbox() {
    pytest("python-agents", &["function"]);
}

#[test]
fn the_desktop_and_the_browser_have_typed_calls() {
    pytest("python-agents", &["screens"]);
}

#[test]
fn langgraph_autogen_and_the_openai_agents_sdk_use_a_sandbox() {
    pytest("python-agents", &["langgraph", "autogen", "openai_agents"]);
}

#[test]
fn crewai_uses_a_sandbox() {
    pytest("python-crewai", &["crewai"]);
}

#[test]
fn the_wheel_installs_in_a_clean_environment_and_works() {
    let builder = Host::new();
    let script = format!(
        "set -e; uv() {{ {uv} \"$@\" -q --no-cache --offline --no-config; }}
        wheels='--no-index --find-links {wheels}'
        uv build --python /usr/bin/python3 $wheels --out-dir dist {package}
        uv venv --python /usr/bin/python3 clean
        uv pip install --python clean $wheels dist/*.whl
        ls clean/lib/*/site-packages/bulkhead_sandbox{{/py.typed,-*/licenses/LICENSE}}
        ls dist/bulkhead_sandbox-{version}-py3-none-any.whl",
        uv = installed("test-venv/bin/uv").display(),
        wheels = installed("test-wheels").display(),
        package = package().display(),
        version = env!("CARGO_PKG_VERSION"),
    );
    builder.outside(&script).ok();
    each_caller(|host| {
        let mut python = host.command(builder.path("clean/bin/python"));
        let ran = Ran::of(
            python
                .arg(host.write("quick.py", include_str!("../../../../python/examples/quick.py"))),
        );
        assert_eq!(ran.clean(), "hello\n42\n1229");
        assert_eq!(Ran::of(&mut host.bulkhead("ls -q")).ok(), "");
    });
}
