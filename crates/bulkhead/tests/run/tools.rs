//! Ordinary tools, on the host's own toolchains.

use std::collections::BTreeMap;
use std::env;

use crate::git::repository;
use crate::support::{Host, Ran, Running, each_caller, installed};

#[test]
fn multiprocessing_and_shared_memory_work_and_stay_inside() {
    each_caller(|host| {
        let name = format!("bulkhead-test-{}", std::process::id());
        host.write(
            "pool.py",
            format!(
                "from multiprocessing import Pool, shared_memory
memory = shared_memory.SharedMemory('{name}', True, 8)
with Pool(2) as pool:
    print(sum(pool.map(abs, range(-10, 0))), flush=True)
input()
memory.unlink()"
            ),
        );
        let mut running = host.start("", "/usr/bin/python3 pool.py");
        assert_eq!(running.line(), "55");
        assert!(!std::path::Path::new("/dev/shm").join(&name).exists());
        running.send("");
        assert_eq!(running.wait(), Some(0));
    });
}

#[test]
fn tar_restores_hard_links_and_the_times_of_links() {
    each_caller(|host| {
        let pack = "mkdir d; echo x >d/a; ln d/a d/b; ln -s a d/link; touch -hd @86400 d/*";
        host.outside(&format!("{pack}; tar -cf d.tar d; rm -r d")).clean();
        let ran = host.run("", "tar -xf d.tar; stat -c '%h %Y' d/a d/b d/link | xargs");
        assert_eq!(ran.clean(), "2 86400 2 86400 1 86400");
    });
}

#[test]
fn asyncio_and_unix_sockets_work_with_the_network_off() {
    each_caller(|host| {
        let program = "import asyncio, time
async def main():
    await asyncio.to_thread(time.sleep, 1)
    for path in '/tmp/socket', 'socket', '\\0abstract':
        await asyncio.start_unix_server(lambda _, out: (out.write(b'hi'), out.close()), path)
        reader, _writer = await asyncio.open_unix_connection(path)
        print((await reader.read()).decode(), end='')
asyncio.run(main())";
        assert_eq!(host.python("", program).clean(), "hihihi");
    });
}

/// Runs on the toolchains of whoever runs the tests.
fn with_real_toolchains(host: &Host, script: &str) -> Ran {
    let mut command = host.sandboxed("--profile dev", script);
    let kept = ["PATH", "HOME", "CARGO_HOME", "RUSTUP_HOME", "PYENV_ROOT"];
    Ran::of(command.envs(env::vars_os().filter(|(name, _)| kept.iter().any(|it| name == it))))
}

#[test]
fn cargo_builds_offline_from_the_hosts_cache_and_leaves_it_alone() {
    let host = Host::new();
    host.write(
        "Cargo.toml",
        "[package]\nname = 'demo'\nedition = '2021'\n[dependencies]\nitoa = '1'",
    );
    host.write("src/main.rs", r#"fn main() { println!("{}", itoa::Buffer::new().format(42)) }"#);
    let script = "cargo run -q --offline && touch $CARGO_HOME/registry/probe && echo $CARGO_HOME";
    let ran = with_real_toolchains(&host, script);
    let (answer, cargo_home) = ran.clean().split_once('\n').unwrap();
    let registry = std::path::Path::new(cargo_home).join("registry");
    assert_eq!((answer, registry.exists(), registry.join("probe").exists()), ("42", true, false));
}

#[test]
fn npm_runs_tests_and_java_and_c_compile() {
    let host = Host::new();
    host.write("package.json", r#"{"scripts": {"test": "node --test"}}"#);
    host.write(
        "a.test.js",
        "require('node:test')('adds', () => require('assert').equal(1 + 1, 2))",
    );
    assert!(with_real_toolchains(&host, "npm test").ok().contains("pass 1"));
    host.write(
        "A.java",
        "class A { public static void main(String[] a) { System.out.print(42); } }",
    );
    host.write("a.c", "int main(void) { return 0; }");
    assert_eq!(with_real_toolchains(&host, "java A.java && make -s a && ./a").clean(), "42");
}

#[test]
fn uv_runs_a_project() {
    each_caller(|host| {
        let uv = installed("test-venv/bin/uv");
        let bin = host.folder("../home/.local/bin");
        assert!(std::process::Command::new("cp").arg(uv).arg(bin).status().unwrap().success());
        host.write(
            "pyproject.toml",
            "[project]\nname = 'demo'\nversion = '1'\nrequires-python = '>=3.9'",
        );
        let ran = host.outside("PATH=~/.local/bin:$PATH $RUN -- uv run -q python -c 'print(42)'");
        assert_eq!(ran.clean(), "42");
        assert!(!host.path("../home/.cache").exists());
    });
}

/// Serves the wheels in its first argument as a package index over TLS, and prints its port.
const INDEX: &str = "import http.server, os, ssl, sys
class Index(http.server.SimpleHTTPRequestHandler):
    def translate_path(self, path):
        return os.path.join(sys.argv[1], path.rsplit('/', 1)[1])
    def log_message(self, *_): pass
server = http.server.ThreadingHTTPServer(('127.0.0.1', 0), Index)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain('../home/index.pem', '../home/index.key')
server.socket = context.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
server.serve_forever()";

#[test]
fn real_work_is_done_while_a_key_and_an_unlisted_host_stay_out_of_reach() {
    each_caller(|host| {
        host.write("test_sum.py", "def test_sum():\n    assert 1 + 1 == 2\n");
        host.write(".gitignore", ".venv\n__pycache__\n.pytest_cache\n");
        repository(host);
        let key = host.write("../home/.ssh/id_ed25519", "planted");
        host.outside(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=index \
             -addext subjectAltName=DNS:pypi.org -keyout ~/index.key -out ~/index.pem",
        )
        .ok();
        let mut server = std::process::Command::new("/usr/bin/python3");
        server.current_dir(&host.project).args(["-c", INDEX]).arg(installed("test-wheels"));
        let mut server = Running::of(&mut server);

        let pin = format!("--resolve pypi.org:443=127.0.0.1:{}", server.line());
        let script = format!(
            "set -e; /usr/bin/python3 -m venv .venv
            .venv/bin/pip install -q --no-compile --disable-pip-version-check pytest
            .venv/bin/pytest -q | grep -o '1 passed'
            echo done >file; git commit -qam tested
            cat {} 2>/dev/null || echo no key
            curl -s https://unlisted.test/ || echo no host",
            key.display()
        );
        let policy = "workspace.path = 'project'\nnetwork = { allow = ['pypi.org'], ca = ['home/index.pem'] }";
        host.write("../policy.toml", policy);
        let ran = host.run(&format!("--policy ../policy.toml {pin}"), &script);
        assert_eq!(ran.ok(), "1 passed\nno key\nno host");
        assert!(ran.stderr.contains("--allow unlisted.test"), "{}", ran.stderr);
        assert_eq!(host.outside("git log -1 --format=%s").ok(), "tested");
    });
}

/// Prints each test of the modules in its arguments with its result. No resource is enabled, so
/// the suite uses no network but loopback.
const REGRESSION: &str = "import importlib, sys, unittest
from test import support
support.use_resources, support.verbose = [], 0
class Result(unittest.TestResult):
    def startTest(self, test): self.said = 'ok'
    def addError(self, test, _): self.said = 'error'; print('RESULT', test.id(), self.said)
    def addFailure(self, test, _): self.said = 'failed'
    def addSkip(self, test, why): self.said = 'skipped'
    def stopTest(self, test): print('\\nRESULT', test.id(), self.said, flush=True)
if __name__ == '__main__':
    unittest.defaultTestLoader.loadTestsFromNames(['test.test_' + it for it in sys.argv[1:]]).run(Result())";

fn cpython_agrees(modules: &str, at_least: usize) {
    // Root passes tests that an ordinary user skips, so the comparison is with one of those.
    let host = Host::of(rustix::process::geteuid().is_root().then_some(65534));
    host.write("suite.py", REGRESSION);
    let script = format!("LANG=C.UTF-8 /usr/bin/python3 suite.py {modules}");
    let results = |ran: Ran| -> BTreeMap<String, String> {
        let lines =
            ran.ok().lines().filter_map(|line| line.strip_prefix("RESULT ")?.rsplit_once(' '));
        lines.map(|(test, result)| (test.into(), result.into())).collect()
    };
    // Outside has a network namespace too, so that no test can dial beyond loopback.
    let alone = format!(
        "unshare -Urn sh -c 'ip link set lo up; exec unshare -U --map-user={0} --map-group={0} env --default-signal {script}'",
        host.uid()
    );
    let (inside, outside) = std::thread::scope(|scope| {
        let inside = scope.spawn(|| {
            results(
                host.run("--profile dev", &format!("mkdir in; cp suite.py in; cd in; {script}")),
            )
        });
        let outside = results(host.outside(&alone));
        (inside.join().unwrap(), outside)
    });
    let refusals = include_str!("../../../../docs/compatibility.md");
    // The page names each refusal by a word in the names of its tests.
    let words = refusals
        .split("## CPython")
        .nth(1)
        .unwrap()
        .lines()
        .filter_map(|row| row.strip_prefix("| `"));
    let words: Vec<_> =
        words.flat_map(|row| row.split_once("` |").unwrap().0.split("`, `")).collect();
    let differing: Vec<_> =
        outside.keys().filter(|test| inside.get(*test) != outside.get(*test)).collect();
    let unexplained = differing.iter().filter(|test| !words.iter().any(|word| test.contains(word)));
    let unexplained: Vec<_> = unexplained
        .map(|it| format!("{it}: {} outside, {:?} inside", outside[*it], inside.get(*it)))
        .collect();
    assert!(unexplained.is_empty(), "{}", unexplained.join("\n"));
    let passed = inside.values().filter(|result| *result == "ok").count();
    eprintln!(
        "{modules}: {} tests, {passed} pass inside, {} differ",
        outside.len(),
        differing.len()
    );
    assert!(passed >= at_least, "only {passed} passed");
}

#[test]
fn cpython_agrees_on_files_and_processes() {
    cpython_agrees("os posix shutil tempfile subprocess", 800);
}

#[test]
fn cpython_agrees_on_sockets_signals_and_terminals() {
    cpython_agrees("socket signal pty", 300);
}

#[test]
fn cpython_agrees_on_multiprocessing() {
    cpython_agrees("multiprocessing_fork", 300);
}

#[test]
fn cpython_agrees_on_asyncio() {
    cpython_agrees("asyncio", 2000);
}
