//! The Rust interfaces: contexts in sandboxes, and the engine in this process.

use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use bulkhead_plan::code::Language;
use bulkhead_plan::report::Reason;
use bulkhead_plan::{Plan, Profile, Tier};
use bulkhead_runtime::{Command, Home, Launcher, Options, Sandbox, own};
use bulkhead_tools::code::{About, Cell, Context, Interpreter, Output, worker_command};
use bulkhead_tools::wasm::guests;
use bulkhead_wasm::{Engine, Grants, Guest, Limits, Program, Settings};

use crate::guests::{HOME, host};
use crate::modules::{SLEEP, module};
use crate::support::Host;

fn setting(host: &Host, tier: Tier) -> (Plan, Options) {
    let (mut plan, mut options) = (Plan::new(Profile::Dev), Options::default());
    (plan.tier, plan.toolchains) = (tier, false);
    options.launcher = Launcher::Binary(host.binary.clone());
    options.home = Some(Home::at(host.path("../state")));
    (plan, options)
}

#[test]
fn a_context_streams_displays_and_takes_an_interrupt() {
    let host = host();
    for tier in [Tier::Wasm, Tier::Native] {
        let (plan, options) = setting(&host, tier);
        let mut context =
            Context::start(&plan, &Interpreter::new(Language::Python), &options).unwrap();
        let interrupter = context.interrupter();
        let code = "class Rich:\n    def _repr_html_(self): return '<b>'\nx = 42\ndisplay(Rich())\nwhile True: pass";
        let outcome = context.run(Cell::new(code), |output| {
            assert!(matches!(output, Output::Display(forms) if forms["text/html"] == "<b>"));
            interrupter.interrupt();
        });
        assert_eq!(outcome.unwrap().verdict.exit.reason, Reason::Interrupted);
        assert_eq!(context.run(Cell::new("x"), drop).unwrap().text(), Some("42"));
        assert_eq!(context.close().unwrap().unwrap().tier, tier);
    }
}

#[test]
fn a_context_can_live_in_a_sandbox_that_the_caller_keeps() {
    let host = Host::new();
    let (mut plan, options) = setting(&host, Tier::Native);
    own::show_binary(&mut plan, &options.launcher).unwrap();
    let mut sandbox = Sandbox::start_with(&plan, &options).unwrap();
    sandbox.run(Command::new(["sh", "-c", "echo shared > note"])).unwrap();
    let (ours, theirs) = UnixStream::pair().unwrap();
    let worker = Command::new(worker_command(Language::Python))
        .stdin(theirs.try_clone().unwrap())
        .stdout(theirs);
    let running = thread::spawn(move || sandbox.run(worker).unwrap());
    let mut context =
        Context::attach(ours, About::new("box", Tier::Native, Language::Python)).unwrap();
    assert_eq!(
        context.run(Cell::new("open('note').read()"), drop).unwrap().text(),
        Some(r"'shared\n'")
    );
    drop(context);
    assert_eq!(running.join().unwrap().code, 0);
}

#[test]
fn the_engine_runs_in_process_from_a_pool_within_limits() {
    let mut settings = Settings::default();
    settings.pool = Some(2);
    let engine = Engine::new(&settings).unwrap();
    let mut limits = Limits::default();
    limits.timeout = Some(Duration::from_millis(100));
    let fill = "(drop (memory.grow (i32.const 256))) (loop (memory.fill (i32.const 0) (i32.const 1) (i32.const 0x1000000)) br 0)";
    for body in ["(loop br 0)", SLEEP, fill] {
        let program = Program::new(&engine.compile(module("", body).as_bytes()).unwrap()).unwrap();
        let verdict = program
            .run(&Grants::default(), &limits, |_: bulkhead_wasm::Output<'_>| Ok(()))
            .unwrap();
        assert_eq!(verdict.exit.reason, Reason::Timeout);
    }

    let fetch =
        Program::new(&engine.compile(include_bytes!("modules/fetch.wat")).unwrap()).unwrap();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut grants = Grants::default();
    grants.args = vec!["fetch".into(), listener.local_addr().unwrap().to_string()];
    let verdict =
        fetch.run(&grants, &Limits::default(), |_: bulkhead_wasm::Output<'_>| Ok(())).unwrap();
    listener.set_nonblocking(true).unwrap();
    assert!(verdict.exit.code == 1 && listener.accept().is_err());

    for (language, code) in [
        (Language::Python, "print('x' in dir()); x = 1"),
        (Language::Javascript, "console.log(typeof x); var x = 1"),
    ] {
        let path = guests::folder(language, &Home::at(&*HOME)).unwrap().join(guests::COMPILED);
        // SAFETY: `setup wasm` wrote the file, and nothing changes it.
        #[allow(unsafe_code)]
        let guest = Guest::new(&unsafe { engine.load(&path) }.unwrap()).unwrap();
        let (sender, printed) = mpsc::channel();
        // More sessions than the pool has room for, so its memory is used again.
        for _ in 0..5 {
            let sender = sender.clone();
            let sink = move |output: bulkhead_wasm::Output<'_>| {
                if let bulkhead_wasm::Output::Stdout(bytes) = output {
                    sender.send(bytes.to_vec()).unwrap();
                }
                Ok(())
            };
            let verdict = guest.session(&Grants::default(), sink).unwrap().run(
                code,
                "<code>",
                true,
                &Limits::default(),
            );
            assert_eq!(verdict.exit.code, 0, "{verdict:?}");
            assert!([&b"False\n"[..], b"undefined\n"].contains(&&*printed.recv().unwrap()));
        }
    }
}
