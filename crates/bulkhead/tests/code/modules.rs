//! `bulkhead wasm`, with modules in the text format.

use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::Value;

use crate::servers::{Mock, VALUE, policy};
use crate::support::{Host, Ran, Running, each_caller};

/// A module whose `_start` is `body`. `$say` prints the bytes at an address.
pub fn module(more: &str, body: &str) -> String {
    let import = |name: &str, parameters: &str| {
        format!(
            r#"(import "wasi_snapshot_preview1" "{name}" (func ${name} (param {parameters}) (result i32)))"#
        )
    };
    let imports = [
        import("fd_write", "i32 i32 i32 i32"),
        import("fd_read", "i32 i32 i32 i32"),
        import("args_get", "i32 i32"),
        import("environ_get", "i32 i32"),
        import("environ_sizes_get", "i32 i32"),
        import("poll_oneoff", "i32 i32 i32 i32"),
        import("path_open", "i32 i32 i32 i32 i32 i64 i64 i32 i32"),
    ];
    format!(
        r#"(module {} (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
        (memory (export "memory") 1) {more}
        (func $say (param i32 i32)
          (i32.store (i32.const 0) (local.get 0)) (i32.store (i32.const 4) (local.get 1))
          (drop (call $fd_write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8))))
        (func $copy (param i32)
          (i32.store (i32.const 0) (i32.const 1024)) (i32.store (i32.const 4) (i32.const 1024))
          (drop (call $fd_read (local.get 0) (i32.const 0) (i32.const 1) (i32.const 8)))
          (call $say (i32.const 1024) (i32.load (i32.const 8))))
        (func $start (export "_start") {body}))"#,
        imports.concat()
    )
}

/// Sleeps for an hour.
pub const SLEEP: &str = "(i32.store (i32.const 1040) (i32.const 1))
    (i64.store (i32.const 1048) (i64.const 3600000000000))
    (drop (call $poll_oneoff (i32.const 1024) (i32.const 2048) (i32.const 1) (i32.const 8)))";

fn run(host: &Host, flags: &str, text: &str) -> (Ran, Value) {
    host.write("m.wat", text);
    let ran = Ran::of(&mut host.bulkhead(&format!("wasm --report ../report {flags} m.wat")));
    (ran, serde_json::from_str(&host.read("../report")).unwrap())
}

fn cached(host: &Host) -> Vec<fs::DirEntry> {
    fs::read_dir(host.path("../state/wasm/cache")).unwrap().flatten().collect()
}

#[test]
fn a_module_has_its_streams_arguments_and_status() {
    let body = "(call $copy (i32.const 0)) (drop (call $args_get (i32.const 512) (i32.const 1024)))
        (call $say (i32.const 1024) (i32.const 12)) (call $exit (i32.const 7))";
    each_caller(|host| {
        host.write("m.wat", format!("\u{feff}\r\n{}", module("", body)));
        for command in ["bulkhead wasm", "bulkhead run --tier wasm --"] {
            let ran = host.outside(&format!("echo in | {command} m.wat --a b"));
            assert_eq!((ran.code, &*ran.stdout, &*ran.stderr), (7, "in\nm.wat\0--a\0b\0", ""));
        }
    });
}

#[test]
fn a_module_starts_with_no_variable_and_no_folder() {
    let variables = module(
        "",
        "(drop (call $environ_sizes_get (i32.const 16) (i32.const 20)))
        (drop (call $environ_get (i32.const 512) (i32.const 1024)))
        (call $say (i32.const 1024) (i32.load (i32.const 20)))",
    );
    // Opens `name` in the first folder, prints it, and exits with the error.
    let open = |name: &str, flags: u8| {
        let length = name.len();
        let body = format!(
            "(i32.store (i32.const 20) (call $path_open (i32.const 3) (i32.const 1) (i32.const 512) (i32.const {length})
              (i32.const {flags}) (i64.const 2) (i64.const 0) (i32.const 0) (i32.const 16)))
            (if (i32.load (i32.const 20)) (then (call $exit (i32.const 9))))
            (call $copy (i32.load (i32.const 16)))"
        );
        module(&format!(r#"(data (i32.const 512) "{name}")"#), &body)
    };
    each_caller(|host| {
        assert_eq!(run(host, "", &variables).0.clean(), "");
        assert_eq!(run(host, "--env A=b", &variables).0.clean(), "A=b\0");

        host.write("data/note", "granted");
        host.write("secret", "planted");
        host.link("data/link", "../secret");
        assert_eq!(run(host, "", &open("secret", 0)).0.code, 9);
        assert_eq!(run(host, "--workspace-mode ro", &open("secret", 0)).0.clean(), "planted");
        assert_eq!(run(host, "--workspace . --hide secret", &open("secret", 0)).0.ok(), "");
        assert_eq!(run(host, "--mount data", &open("note", 0)).0.clean(), "granted");
        assert_eq!(run(host, "--mount data/note:/in/note", &open("note", 0)).0.clean(), "granted");
        for way_out in ["../secret", "link", "/etc/passwd"] {
            assert_eq!(run(host, "--mount data", &open(way_out, 0)).0.code, 9, "{way_out}");
        }
        run(host, "--mount secret:/secret", &open("proc", 0)).0.refused("cannot show /secret");

        assert_eq!(run(host, "--mount data", &open("new", 1)).0.code, 9);
        assert!(!host.path("data/new").exists());
        run(host, "--mount data:rw", &open("new", 1)).0.clean();
        assert_eq!(fs::metadata(host.path("data/new")).unwrap().uid(), host.uid());
    });
}

#[test]
fn each_limit_has_its_own_reason_and_can_be_raised() {
    let count = "(local $n i32) (loop (br_if 0 (i32.lt_u (local.tee $n (i32.add (local.get $n) (i32.const 1))) (i32.const 100000))))";
    let deep = "(func $deep (param i32) (if (local.get 0) (then (call $deep (i32.sub (local.get 0) (i32.const 1))) (call $say (i32.const 0) (i32.const 0)))))";
    let cases = [
        ("out_of_fuel", 152, "--fuel", ["1000", "1e7"], "", count),
        (
            "out_of_memory",
            137,
            "--memory",
            ["32M", "128M"],
            "",
            "(drop (memory.grow (i32.const 1024)))",
        ),
        ("out_of_memory", 137, "--memory", ["32M", "128M"], "(memory 1024)", ""),
        (
            "table_limit",
            137,
            "--max-table",
            ["100", "1000"],
            "(table 1 funcref)",
            "(drop (table.grow (ref.null func) (i32.const 500)))",
        ),
        ("stack_overflow", 139, "--stack", ["64K", "8M"], deep, "(call $deep (i32.const 10000))"),
        (
            "output_limit",
            153,
            "--max-output",
            ["100", "1K"],
            "",
            "(call $say (i32.const 1024) (i32.const 500))",
        ),
    ];
    each_caller(|host| {
        for (reason, code, flag, [low, high], more, body) in cases {
            let (ran, report) = run(host, &format!("{flag} {low}"), &module(more, body));
            assert_eq!(
                (ran.code, report["exit"]["reason"].as_str()),
                (code, Some(reason)),
                "{ran:?}"
            );
            ran.fails(flag);
            assert!(ran.stdout.len() <= 100);
            run(host, &format!("{flag} {high}"), &module(more, body)).0.clean();
        }
    });
}

#[test]
fn the_report_and_the_log_have_the_fuel_and_the_layers() {
    let host = Host::new();
    let (ran, report) = run(&host, "--name spin --fuel 5000", &module("", "(loop br 0)"));
    assert_eq!(
        (ran.code, &report["usage"]["fuel"], &report["tier"]),
        (152, &5000.into(), &"wasm".into())
    );
    assert_eq!(report["layers"]["seccomp"], "enforced");
    let log = host.audit("spin");
    assert_eq!(
        (&log[0]["plan"]["tier"], &log.last().unwrap()["exit"]),
        (&report["tier"], &report["exit"])
    );
    assert_eq!(host.audit("wasm-compile")[0]["layers"]["seccomp"], "enforced");

    let fuel = |body| run(&host, "", &module("", body)).1["usage"]["fuel"].as_u64().unwrap();
    assert_eq!(fuel("(drop (i32.add (i32.const 1) (i32.const 2)))"), fuel("") + 3);

    let (ran, report) = run(&host, "", &module("", "unreachable"));
    ran.fails("`unreachable` instruction executed in start");
    assert_eq!((ran.code, &report["exit"]["reason"]), (134, &"trap".into()));
}

#[test]
fn wall_time_ends_a_loop_a_sleep_and_a_read() {
    let host = Host::new();
    for body in ["(loop br 0)", SLEEP, "(call $copy (i32.const 0))"] {
        host.write("m.wat", module("", body));
        let mut running =
            Running::of(&mut host.bulkhead("wasm --timeout 300ms --report ../report m.wat"));
        assert_eq!(running.wait(), Some(124), "{body}");
        let report: Value = serde_json::from_str(&host.read("../report")).unwrap();
        assert_eq!(report["exit"]["reason"], "timeout");
    }
}

#[test]
fn compiled_code_is_cached_where_no_sandbox_can_write() {
    each_caller(|host| {
        let (first, second) = (module("", ""), module("", "nop"));
        run(host, "", &first).0.clean();
        let entry = cached(host).pop().unwrap();
        let hash = host.outside("sha256sum m.wat | cut -c-64");
        assert!(
            entry.file_name().to_str().unwrap().starts_with(&format!("{}.wasmtime-", hash.ok()))
        );
        run(host, "", &first).0.clean();
        assert_eq!(host.audit("wasm-compile").iter().filter(|it| it["kind"] == "start").count(), 1);

        let path = entry.path().display().to_string();
        let broad = "--workspace .. --allow-broad-workspace";
        host.run(broad, &format!("touch ../control && rm {path}")).fails("No such file");
        assert!(host.path("../control").exists());
        host.run("--mount ../state/wasm/cache:rw", "true").refused("Bulkhead's own state");

        host.outside(&format!("rm -f {path}; echo spoilt > {path}")).clean();
        run(host, "", &first).0.clean();
        run(host, "", &second).0.clean();
        assert_eq!(cached(host).len(), 2);
    });
}

#[test]
fn what_cannot_run_is_refused_with_the_cause() {
    let host = Host::new();
    for (text, cause) in [
        ("", "not a WebAssembly module"),
        ("\x7fELF", "not a WebAssembly module"),
        ("\0asm\x01\0\0\0\x01\x7f", "not valid WebAssembly"),
        ("(module \x1b[2J", "not valid WebAssembly"),
        (r#"(module (func (export "_start") i32.add))"#, "type mismatch"),
        ("(module)", "no `_start`"),
        (r#"(module (import "env" "spawn" (func)) (func (export "_start")))"#, "env::spawn"),
        ("(component)", "wasi:cli/run"),
    ] {
        let (ran, report) = run(&host, "", text);
        ran.refused(cause);
        assert!(ran.stderr.contains("m.wat") && !ran.stderr.contains('\x1b'));
        assert_eq!(report["exit"]["reason"], "setup_failed");
    }
    let sparse = r"printf '\0asm' > big.wasm; truncate -s 8G big.wasm; bulkhead wasm big.wasm";
    host.outside(sparse).refused("too large");
    host.outside("bulkhead wasm absent.wasm").refused("absent.wasm");
    host.outside("bulkhead wasm --fuel -1 m.wat").refused("whole number");
    host.outside("bulkhead wasm --tier native m.wat").refused("wasm tier");
    run(&host, &policy(&host, "min_tier = 'gvisor'"), &module("", "")).0.refused("min_tier");
}

#[test]
fn wasi_http_goes_through_the_gateway_with_its_rules_handles_and_audit() {
    let mock = Mock::new();
    each_caller(|host| {
        host.write("fetch.wat", include_str!("modules/fetch.wat"));
        let fetch = |flags: &str, name: &str| {
            Ran::of(
                host.bulkhead(&format!("wasm {} fetch.wat {name}", mock.and(flags)))
                    .env("KEY", VALUE),
            )
        };
        fetch("", "a.test").fails("--allow a.test");
        fetch("--allow a.test", "b.test").fails("--allow b.test");
        assert_eq!(mock.lines(), "");
        fetch("--allow a.test", "a.test").clean();
        assert_eq!(mock.lines(), "GET /");

        fetch("--name keyed --secret KEY@a.test", "a.test").clean();
        assert_eq!(mock.header("authorization"), VALUE);
        assert!(
            host.audit("keyed").iter().any(|it| it["kind"] == "request" && it["host"] == "a.test")
        );
        fetch("--secret KEY@a.test --allow b.test", "b.test");
        assert!(!mock.header("authorization").contains(VALUE));

        let rule = policy(host, "[[network.rule]]\nhost = 'a.test'\npaths = ['/other']");
        assert_eq!((fetch(&rule, "a.test").code, &*mock.lines()), (1, ""));
    });
}
