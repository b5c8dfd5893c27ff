//! Named contexts.

use rustix::process::Signal;

use crate::guests::{JAVASCRIPTS, PYTHONS, each_host, host};
use crate::support::{Host, Ran, Running};

/// Ends the context `c` when it is dropped, since its keeper would outlive the test.
struct Kept<'a>(&'a Host);

impl Kept<'_> {
    fn context(&self, words: &str) -> Ran {
        Ran::of(&mut self.0.bulkhead(&format!("context {words}")))
    }
}

impl Drop for Kept<'_> {
    fn drop(&mut self) {
        self.context("rm c");
    }
}

#[test]
fn variables_outlast_calls_errors_interrupts_and_limits() {
    let python = [
        "x = 6",
        "1 / 0",
        "print('on')\nwhile True: pass",
        "import time; print('on'); time.sleep(99)",
        "while True: print(x)",
        "x * 7",
    ];
    let javascript = [
        "let x = await 6",
        "null.x",
        "console.log('on'); for (;;);",
        // Node.js dies of an interrupt that comes just as the code first yields.
        "setTimeout(console.log, 0, 'on'); await new Promise(done => setTimeout(done, 99000))",
        "for (;;) console.log(x)",
        "x * 7",
    ];
    let bash = [
        "declare x=6",
        "false",
        "f() { while :; do :; done; }; echo on; while :; do f; done",
        "echo on; sleep 99",
        "yes",
        "echo $((x * 7))",
    ];
    let cases = [
        (PYTHONS[0], python),
        (PYTHONS[1], python),
        (JAVASCRIPTS[0], javascript),
        (JAVASCRIPTS[1], javascript),
        ("-l bash", bash),
    ];
    each_host(|host| {
        for (flags, [set, fail, spin, sleep, flood, get]) in cases {
            let kept = Kept(host);
            host.code(&format!("{flags} --context c"), set).clean();
            assert_eq!(host.code("--context c", fail).code, 1, "{flags}");

            let mut running = Running::of(&mut host.coding("--context c", spin));
            assert_eq!(running.line(), "on");
            kept.context("interrupt c").clean();
            assert_eq!(running.wait(), Some(130), "{flags}");
            let mut running = Running::of(&mut host.coding("--context c", sleep));
            assert_eq!(running.line(), "on");
            running.signal(Signal::INT);
            assert_eq!(running.wait(), Some(130), "{flags}");
            // A caller that is killed takes its cell with it.
            assert_eq!(
                Running::of(&mut host.coding("--context c --timeout none", spin)).line(),
                "on"
            );

            assert_eq!(host.code("--context c --timeout 200ms", spin).code, 124, "{flags}");
            // Some of these interrupts land inside a write, and output must work after that.
            for _ in 0..6 {
                assert_eq!(host.code("--context c --max-output 1K", flood).code, 153, "{flags}");
            }
            kept.context("interrupt c").clean();
            assert_eq!(host.code("--context c", get).clean(), "42", "{flags}");
        }
    });
}

#[test]
fn a_context_returns_only_each_calls_files_and_is_listed_until_it_ends() {
    let host = host();
    let kept = Kept(&host);
    host.write("in", "a");
    let names = |flags: &str, code: &str| -> Vec<_> {
        host.result(flags, code)["files"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["path"].clone())
            .collect()
    };
    assert_eq!(names("-l py --context c --env A=b -i in", "open('one', 'w').close()"), ["one"]);
    assert_eq!(names("--context c", "open('in', 'w').write('b')"), ["in"]);
    assert_eq!(
        kept.context("ls").clean().split_whitespace().collect::<Vec<_>>(),
        ["c", "python", "wasm"]
    );

    host.code("-l py --context c --env A=b", "1").clean();
    host.code("-l py --context c --env A=other", "1").refused("other flags");
    host.code("-l js --context c", "1").refused("started with python");
    host.code("-l py --context ../c", "1").refused("not a name");

    let mut running = Running::of(&mut host.coding("--context c", "print('on')\nwhile True: pass"));
    assert_eq!(running.line(), "on");
    kept.context("rm c").clean();
    assert_ne!(running.wait(), Some(0));
    assert_eq!(kept.context("ls --json").clean(), "[]");
    kept.context("rm c").refused("no context c");
}

#[test]
fn a_context_that_cannot_go_on_says_so_and_the_name_starts_afresh() {
    let host = host();
    let _kept = Kept(&host);
    let stubborn = "def spin():\n    while True: pass\nwhile True:\n    try: spin()\n    except BaseException: pass";
    for (flags, limit, code, status) in [
        (PYTHONS[0], "--fuel 1e7", "while True: pass", 152),
        (PYTHONS[0], "--timeout 200ms", stubborn, 124),
        (PYTHONS[1], "--timeout 200ms", stubborn, 124),
        (PYTHONS[1], "", "import os; os._exit(5)", 5),
    ] {
        let flags = format!("{flags} --context c");
        assert_eq!(host.code(&flags, "was = 'x' in globals(); x = 1; was").clean(), "False");
        let ran = host.code(&format!("{flags} {limit}"), code);
        ran.fails("its variables are gone");
        assert_eq!(ran.code, status);
    }
}
