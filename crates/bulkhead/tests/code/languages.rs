//! What `bulkhead code` gives back, in each language, on the wasm tier and the native one.

use std::fs;

use serde_json::json;

use crate::guests::{JAVASCRIPTS, PYTHONS, each_host, host};
use crate::servers::packages;
use crate::support::{Host, Ran, Running};

#[test]
fn the_result_has_the_streams_the_value_the_files_and_the_tier() {
    let python = "import sys\nprint('out'); print('err', file=sys.stderr)\n\
                  made = open('made.txt', 'w'); made.write(open('in/a.txt').read() + 'é')\n[6 * 7]";
    let javascript = "const fs = require('fs'); console.log('out'); console.error('err');\n\
                      fs.writeFileSync('made.txt', fs.readFileSync('in/a.txt', 'utf8') + 'é'); [6 * 7]";
    let bash = "echo out; echo err >&2; printf %sé $(cat in/a.txt) > made.txt";
    each_host(|host| {
        host.write("in/a.txt", "a");
        for (flags, code, tier, value) in [
            (PYTHONS[0], python, "wasm", json!("[42]")),
            (PYTHONS[1], python, "native", json!("[42]")),
            (JAVASCRIPTS[0], javascript, "wasm", json!("[ 42 ]")),
            (JAVASCRIPTS[1], javascript, "native", json!("[ 42 ]")),
            ("-l bash", bash, "native", json!(null)),
        ] {
            let result = host.result(&format!("{flags} --input in"), code);
            let file =
                json!({"path": "made.txt", "size": 3, "encoding": "utf-8", "contents": "aé"});
            let expected = json!({"version": 1, "tier": tier, "stdout": "out\n", "stderr": "err\n", "value": value,
                "error": null, "files": [file], "exit": {"code": 0, "reason": "exited"}});
            for (field, expected) in expected.as_object().unwrap() {
                assert_eq!(&result[field], expected, "{field} of {flags}: {result}");
            }
            assert_eq!(result["usage"]["fuel"].is_u64(), tier == "wasm");
            assert!(!host.path("made.txt").exists());
        }
    });
}

#[test]
fn code_comes_from_a_flag_a_file_or_stdin_as_editors_save_it() {
    let host = host();
    host.write("a.PY", "\u{feff}x = '''\r\n'''\r\nprint(len(x), __name__)\r\n");
    host.write("b.js", [0xff, 0xfe, b'4', 0, b'2', 0]);
    host.write("c", "#!/usr/bin/env bash\r\necho shell\r\n");
    for (line, expected) in [
        ("bulkhead code a.PY", "1 __main__"),
        ("bulkhead code b.js", "42"),
        ("bulkhead code c", "shell"),
        ("echo 1+1 | bulkhead code --lang Python", "2"),
        ("echo 1+1 | bulkhead code --lang js -", "2"),
        ("bulkhead code --lang python -c -1", "-1"),
        ("bulkhead code --lang python -c '1;'", ""),
        ("bulkhead code --lang javascript -c ''", ""),
    ] {
        assert_eq!(host.outside(line).clean(), expected, "{line}");
    }
    for (line, cause) in [
        ("bulkhead code -c 1", "--lang"),
        ("bulkhead code -l cobol -c 1", "python, javascript and bash"),
        ("bulkhead code -l bash --tier wasm -c :", "--tier native"),
        ("bulkhead code -l bash --fuel 9 -c :", "no fuel"),
        ("bulkhead code absent.py", "absent.py"),
        ("bulkhead code -l py /dev/zero", "longer than 4 MiB"),
        ("printf '\\377' | bulkhead code -l py", "UTF-8"),
        ("bulkhead code -l py -i /dev/zero -c 1", "32 MiB"),
        ("bulkhead code -l py -i c:../up -c 1", "within the working folder"),
        ("bulkhead code -l py -i c -i b.js:c -c 1", "two inputs"),
        ("bulkhead code -l py -i c --workspace . -c 1", "workspace"),
    ] {
        host.outside(line).refused(cause);
    }
}

#[test]
fn an_error_has_its_traceback_and_none_of_our_frames() {
    let host = host();
    let cases = [
        (
            PYTHONS,
            "def inner():\n    raise ValueError('bad \\x1b[2J')\ninner()",
            "ValueError",
            "line 2, in inner",
        ),
        (
            JAVASCRIPTS,
            "function inner() {\n  throw new TypeError('bad \\x1b[2J');\n}\ninner()",
            "TypeError",
            ":2:",
        ),
    ];
    for (tiers, code, name, place) in cases {
        for flags in tiers {
            let result = host.result(flags, code);
            let (error, traceback) =
                (&result["error"], result["error"]["traceback"].as_str().unwrap());
            assert_eq!((&error["name"], &error["message"]), (&name.into(), &"bad \x1b[2J".into()));
            assert!(traceback.contains(place) && !traceback.contains("bulkhead"), "{traceback}");
            let ran = host.code(flags, code);
            assert!(
                ran.code == 1 && ran.stderr.contains(place) && !ran.stderr.contains('\x1b'),
                "{ran:?}"
            );
            assert_eq!(host.result(flags, "1 +* (")["error"]["name"], "SyntaxError", "{flags}");
        }
    }
    for flags in PYTHONS {
        assert_eq!(host.code(flags, "import sys; sys.exit(3)").code, 3);
    }
    for flags in JAVASCRIPTS {
        assert_eq!(host.code(flags, "try { process.exit(3) } catch {}").code, 3);
        host.code(flags, "Promise.reject(new Error('lost')); 1").fails("lost");
        host.code(flags, "void setTimeout(() => { throw new Error('late') }, 20)").fails("late");
        host.code(flags, "await new Promise(() => {})").fails("nothing can settle");
    }
    assert_eq!(host.code("-l bash", "exit 3").code, 3);
    assert_eq!(host.code("-l bash", "set -e; false; echo on").stdout, "");
}

#[test]
fn runaway_code_ends_with_the_right_reason_and_the_next_call_works() {
    let host = host();
    let python = [
        "while True: pass",
        "x = []\nwhile True: x.append(b'x' * 10**7)",
        "def f(): f()\nf()",
        "while True: print('x' * 99)",
    ];
    let javascript = [
        "for (;;);",
        "const x = []; for (;;) x.push(new Uint8Array(1e7).fill(1))",
        "(function f() { f(); f() })()",
        "for (;;) console.log('x'.repeat(99))",
    ];
    let bash = ["while :; do :; done", "x=x; while :; do x=$x$x; done", "f() { f; }; f", "yes"];
    let limits = [
        ("--timeout 500ms", "timeout", 124),
        ("--timeout 5m --memory 96M", "out_of_memory", 137),
        ("--timeout 5m", "stack_overflow", 139),
        ("--max-output 64K", "output_limit", 153),
    ];
    let programs = [
        (PYTHONS[0], python),
        (PYTHONS[1], python),
        (JAVASCRIPTS[0], javascript),
        (JAVASCRIPTS[1], javascript),
        ("-l bash", bash),
    ];
    for (flags, codes) in programs {
        for (code, (limit, reason, status)) in codes.into_iter().zip(limits) {
            let result = host.result(&format!("{flags} {limit}"), code);
            assert_eq!(
                result["exit"],
                json!({"code": status, "reason": reason}),
                "{flags} {code}: {}",
                result["notes"]
            );
            assert!(result["stdout"].as_str().unwrap().len() <= 64 << 10);
        }
        host.code(flags, if flags.contains("bash") { ":" } else { "1" }).clean();
    }
    for (flags, code, reason) in [
        ("-l py --fuel 1e7", "while True: pass", "out_of_fuel"),
        ("-l js --fuel 1e7", "for (;;);", "out_of_fuel"),
        ("-l js", "new ArrayBuffer(1e10)", "out_of_memory"),
        ("-l js --memory 32M", "for (const all = [];;) all.push({})", "out_of_memory"),
        ("-l py", "bytearray(10**10)", "out_of_memory"),
        ("-l py --timeout 300ms", "import time; time.sleep(99)", "timeout"),
        ("-l js --timeout 300ms", "setInterval(() => {}, 9)", "timeout"),
        ("-l js --timeout 300ms", "const f = () => Promise.resolve().then(f); void f()", "timeout"),
        ("-l bash --timeout 300ms", "kill -STOP $PPID; sleep 99", "timeout"),
    ] {
        assert_eq!(host.result(flags, code)["exit"]["reason"], reason, "{code}");
    }
}

#[test]
fn no_state_passes_between_calls() {
    let host = host();
    for flags in PYTHONS {
        host.code(flags, "x = 1; open('a', 'w').close(); open('/tmp/a', 'w').close()").ok();
        let probe = "import os; 'x' in globals(), os.path.exists('a'), os.path.exists('/tmp/a')";
        assert_eq!(host.code(flags, probe).clean(), "(False, False, False)");
    }
    for (flags, code) in
        [(PYTHONS[0], "import random; random.random()"), (JAVASCRIPTS[0], "Math.random()")]
    {
        assert_ne!(host.code(flags, code).clean(), host.code(flags, code).clean());
    }
}

#[test]
fn python_on_wasm_is_cpython_with_its_library_and_takes_pure_packages() {
    let host = host();
    let code = "import asyncio, decimal, email.message, gzip, hashlib, sqlite3, sys, tomllib, unittest.mock, xml.etree.ElementTree as xml\n\
        await asyncio.sleep(0.01)\n\
        print(sys.implementation.name, sys.platform, sqlite3.connect(':memory:').execute('select 6 * 7').fetchone()[0],\n\
        gzip.decompress(gzip.compress(b'z')), hashlib.sha256(b'').hexdigest()[:4], xml.fromstring('<a/>').tag)";
    assert_eq!(host.code("-l py", code).clean(), "cpython wasi 42 b'z' e3b0 a");
    for code in
        ["import numpy", "import ssl", "import absent", "import subprocess; subprocess.run('ls')"]
    {
        host.code("-l py", code).fails("--tier native");
    }

    host.write("lib/own/__init__.py", "answer = 42");
    let import = "import own; own.answer";
    assert_eq!(host.code("-l py --input lib/own", import).clean(), "42");
    assert_eq!(host.code("-l py --mount lib:/lib2 --env PYTHONPATH=/lib2", import).clean(), "42");

    let import = "import iniconfig; iniconfig.__name__";
    host.code("-l py", import).fails("setup wasm --package");
    let pip = |name: &str| {
        let mut setup = host.bulkhead(&format!("setup wasm --package {name}"));
        let (tools, wheels) =
            (crate::support::installed("test-venv/bin"), crate::support::installed("test-wheels"));
        Ran::of(setup.env("PATH", tools).env("PIP_NO_INDEX", "1").env("PIP_FIND_LINKS", wheels))
    };
    pip("iniconfig").ok();
    assert_eq!(host.code("-l py", import).clean(), "'iniconfig'");
    pip("numpy").refused("--tier native");
}

#[test]
fn javascript_has_promises_timers_and_modules() {
    let host = host();
    host.write("lib.mjs", "export const twice = n => 2 * n; export default 'main';");
    let code = "import main, { twice as double } from './lib.mjs';\nimport * as path from 'node:path';\n\
        export const slow = n => new Promise(done => setTimeout(done, 10, n));\n\
        setTimeout(() => console.log('%s %d', 'late', 1, { a: [new Map([[1, 'b']])] }), 500);\n\
        console.log(main, path.extname('a.b'), Object.keys(await import('./lib.mjs')));\n\
        slow(double(await slow(21)))";
    for flags in JAVASCRIPTS {
        let expected = "main .b [ 'default', 'twice' ]\nlate 1 { a: [ Map(1) { 1 => 'b' } ] }\n42";
        assert_eq!(host.code(&format!("{flags} -i lib.mjs"), code).clean(), expected, "{flags}");
    }
    host.code("-l js", "import net from 'net'").fails("--tier native");
}

#[test]
fn the_native_tier_runs_pandas_and_returns_a_figure_as_a_png() {
    let host = Host::new();
    host.write("d.csv", "x,y\n1,2\n2,4\n");
    let code = "import pandas, matplotlib.pyplot as plt\nframe = pandas.read_csv('d.csv')\n\
                frame.plot(); plt.show(); plt.plot(frame.y.to_numpy() ** 2)\nframe";
    let result = host.result(
        &format!("-l py --tier native -i d.csv --out out --timeout 5m {}", packages()),
        code,
    );
    assert_eq!(
        (&result["value"], &result["stderr"]),
        (&"   x  y\n0  1  2\n1  2  4".into(), &"".into()),
        "{result}"
    );
    assert!(result["displays"][2]["text/html"].as_str().unwrap().contains("<table"));
    for name in ["figure-1.png", "figure-2.png"] {
        assert!(fs::read(host.path("out").join(name)).unwrap().starts_with(b"\x89PNG"));
    }
}

#[test]
fn files_are_saved_on_request_and_through_no_link() {
    let host = Host::new();
    let code = r"mkdir sub; printf '\377' > sub/bytes; echo new > old; ln -s /etc/passwd link; mkfifo pipe";
    assert!(host.code("-l bash", code).stderr.contains("old, sub/bytes; --out"));
    assert_eq!(host.result("-l bash", code)["files"][1]["contents"], "/w==");

    host.write("victim/old", "kept");
    host.folder("out");
    host.link("out/old", "../victim/old");
    host.code("-l bash --out out", code).clean();
    assert_eq!([host.read("out/old"), host.read("victim/old")], ["new\n", "kept"]);
    assert_eq!(fs::read(host.path("out/sub/bytes")).unwrap(), [255]);
    host.folder("other");
    host.link("other/sub", "../victim");
    host.code("-l bash --out other", code).fails("cannot save");
    assert!(!host.path("victim/bytes").exists());

    assert!(host.code("-l bash", "truncate -s 40M big").stderr.contains("left out"));
}

#[test]
fn output_comes_while_the_code_runs_and_ctrl_c_interrupts_it() {
    let host = host();
    let (python, javascript) =
        ("print('early')\nwhile True: pass", "console.log('early'); for (;;);");
    let cases = [
        (PYTHONS[0], python),
        (PYTHONS[1], python),
        (JAVASCRIPTS[0], javascript),
        (JAVASCRIPTS[1], javascript),
        ("-l bash", "echo early; sleep 99"),
    ];
    for (flags, code) in cases {
        let mut running =
            Running::of(&mut host.coding(&format!("{flags} --report ../report"), code));
        assert_eq!(running.line(), "early");
        running.signal(rustix::process::Signal::INT);
        assert_eq!(running.wait(), Some(130), "{flags}");
        assert!(host.read("../report").contains("interrupted"), "{flags}");
    }
}
