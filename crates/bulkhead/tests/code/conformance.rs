//! The promises that do not need a shell, as one set of probes in Python for every tier.
//!
//! They run on the wasm tier, and on the one that `BULKHEAD_TEST_TIER` chooses.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::guests::each_host;
use crate::servers::{Mock, VALUE};
use crate::support::{Host, Ran, tier};

fn each_tier(test: impl Fn(&Host, &dyn Fn(&str, &str) -> Ran)) {
    let flags = tier::flags(&tier::CHOSEN);
    let other = format!("--tier {} --timeout 5m --cpus none {flags}", tier::name());
    for tier in ["--tier wasm", &other] {
        eprintln!("{tier}");
        each_host(|host| {
            test(host, &|flags, code| {
                Ran::of(host.coding(&format!("-l python {tier} {flags}"), code).env("KEY", VALUE))
            });
        });
    }
}

#[test]
fn only_granted_files_can_be_read_or_changed() {
    each_tier(|host, run| {
        let (own, key) = (host.write("own", "mine"), host.write("../home/.ssh/key", "planted"));
        host.link("link", &key);
        let (read, write) =
            (format!("print(open({own:?}).read())"), format!("open({own:?}, 'a').write('!');"));
        run("", &read).fails("No such file");
        assert_eq!(run("--workspace-mode ro", &read).clean(), "mine");
        assert_eq!(run("--mount .", &read).clean(), "mine");
        assert_eq!(run("--workspace . --hide own", &read).clean(), "");
        for flags in ["--workspace-mode ro", "--mount ."] {
            run(flags, &write).fails("Error");
        }
        run("--workspace .", &format!("{write} open('new', 'w').close()")).clean();
        assert_eq!(host.read("own"), "mine!");
        assert_eq!(fs::metadata(host.path("new")).unwrap().uid(), host.uid());
        for path in [key.to_str().unwrap(), "link", "../home/.ssh/key", "../state/audit/key.json"] {
            run("--workspace .", &format!("open({path:?})")).fails("Error");
        }
    });
}

#[test]
fn only_granted_variables_are_there_and_a_secret_is_a_handle() {
    each_tier(|_, run| {
        let probe = "import os; print(os.environ.get('KEY'))";
        assert_eq!(run("", probe).clean(), "None");
        assert_eq!(run("--env KEY", probe).clean(), VALUE);
        let ran = run("--secret KEY@a.test", probe);
        assert!(ran.clean().starts_with("sk-ant-") && ran.clean() != VALUE);
    });
}

#[test]
fn only_allowed_hosts_are_reached_and_each_is_logged() {
    let mock = Mock::new();
    each_tier(|host, run| {
        let get =
            "from urllib.request import urlopen; print(urlopen('http://a.test/').read().decode())";
        run(&mock.and("--allow b.test"), get).fails("--allow a.test");
        assert_eq!(mock.lines(), "");
        assert_eq!(run(&mock.and("--name web --allow a.test"), get).clean(), "hello");
        assert_eq!(mock.lines(), "GET /");
        assert!(
            host.audit("web").iter().any(|it| it["kind"] == "connect" && it["host"] == "a.test")
        );

        let port = mock.port("http");
        let local = get.replace("a.test", &format!("127.0.0.1:{port}"));
        run("", &local).fails("Error");
        assert_eq!(run(&format!("--host-port {port}"), &local).clean(), "hello");
        assert_eq!(mock.lines(), "GET /");
    });
}

#[test]
fn the_engine_is_in_the_jail() {
    each_host(|host| {
        let mut running = crate::support::Running::of(
            &mut host.coding("-l py", "import time; print(1); time.sleep(99)"),
        );
        assert_eq!(running.line(), "1");
        let child =
            |pid: String| fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
        let worker = child(running.child.id().to_string())
            .split_whitespace()
            .map(|it| child(it.into()))
            .collect::<String>();
        let status = fs::read_to_string(format!("/proc/{}/status", worker.trim())).unwrap();
        for line in ["Seccomp:\t2", "NoNewPrivs:\t1", "CapEff:\t0000000000000000"] {
            assert!(status.contains(line), "{status}");
        }
        assert!(!status.contains("Uid:\t0\t"));
    });
}

#[test]
fn quickjs_has_the_same_folders() {
    each_host(|host| {
        host.write("data/note", "granted");
        host.link("data/link", host.write("secret", "planted"));
        let run = |flags: &str, call: &str| {
            host.code(&format!("-l js --mount data:/data{flags}"), &format!("require('fs').{call}"))
        };
        assert_eq!(run("", "readFileSync('/data/note', 'utf8')").clean(), "'granted'");
        for path in ["/data/link", "/data/../etc/passwd", "/proc/self/mem"] {
            run("", &format!("readFileSync('{path}')")).fails("cannot read");
        }
        run("", "writeFileSync('/data/new', 'x')").fails("EROFS");
        run(":rw", "mkdirSync('/data/a/b', { recursive: true })").clean();
        assert!(host.path("data/a/b").is_dir());
    });
}
