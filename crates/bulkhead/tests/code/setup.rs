//! `bulkhead setup wasm`, against a mirror on loopback.

use std::fs;

use crate::support::{Host, Ran, Running, each_caller, installed};

const SERVER: &str = "import http.server as web
server = web.ThreadingHTTPServer(('127.0.0.1', 0), web.SimpleHTTPRequestHandler)
print(server.server_port, flush=True)
server.serve_forever()";

/// Serves the pinned packages as npm and PyPI lay them out, and returns its URL.
fn mirror(host: &Host) -> (Running, String) {
    for file in fs::read_dir(installed("test-wasm")).unwrap().flatten() {
        let name = file.file_name().into_string().unwrap();
        if name.starts_with('.') {
            continue;
        }
        let folder =
            if name.ends_with(".whl") { "simple/componentize-py" } else { "npm/quickjs-wasi/-" };
        fs::copy(file.path(), host.folder(folder).join(name)).unwrap();
    }
    let mut command = host.command("python3");
    let mut server = Running::of(command.args(["-c", SERVER]).stderr(std::process::Stdio::null()));
    let url = format!("http://127.0.0.1:{}", server.line());
    (server, url)
}

#[test]
fn a_first_use_says_what_to_run_and_that_works() {
    let served = Host::new();
    let (_server, url) = mirror(&served);
    each_caller(|host| {
        host.code("-l js", "1").refused("bulkhead setup wasm");
        host.code("-l py", "1").refused("bulkhead setup wasm");
        host.write("../home/.npmrc", format!("\u{feff}; ours\r\nregistry = {url}/npm/\r\n"));
        let setup = || host.outside("umask 077; bulkhead setup wasm --lang javascript");
        let ran = setup();
        assert!(ran.ok().is_empty() && ran.stderr.contains(&format!("from {url}")), "{ran:?}");
        assert_eq!(host.code("-l js", "6 * 7").clean(), "42");
        assert_eq!(setup().stderr, "bulkhead: javascript is ready on the wasm tier\n");
    });
}

#[test]
fn a_package_that_is_not_the_pinned_one_is_refused() {
    let host = Host::new();
    let (_server, url) = mirror(&host);
    host.write("../home/.config/pip/pip.conf", format!("[global]\nindex-url = {url}/simple\n"));
    let setup = |words: &str| {
        Ran::of(
            host.bulkhead(&format!("setup wasm {words}"))
                .env("NPM_CONFIG_REGISTRY", format!("{url}/npm")),
        )
    };
    setup("--download saved").ok();
    assert_eq!(fs::read_dir(host.path("saved")).unwrap().count(), 2);

    host.outside("for file in saved/* simple/*/* npm/*/-/*; do printf x | dd of=$file bs=1 seek=99 conv=notrunc; done").ok();
    for words in ["--lang py", "--lang js", "--from saved"] {
        setup(words).refused("not the pinned");
    }
    assert_eq!(fs::read_dir(host.path("../state/wasm/guests")).unwrap().count(), 0);
    host.outside("rm -r npm").ok();
    setup("--lang js").refused("404");
}
