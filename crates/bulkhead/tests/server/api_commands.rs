//! Commands, terminals and code.

use rustix::process::Signal;
use serde_json::json;

use crate::rig::{Server, each_server};
use crate::support::{Host, eventually};

#[test]
fn a_command_streams_its_output_and_ends_with_its_status_and_usage() {
    each_server("--price cpu_second=2", |server| {
        let sandbox = server.client("a").create(json!({"env": {"A": "1"}}));
        let script = "echo $A$B $PWD $$; echo no >&2; cat; exit 7";
        let command = json!({"command": script, "env": {"B": "2"}, "folder": "/tmp"});
        let answer = sandbox.post("/commands", command);
        let (ran, first) = (answer.streamed(), answer.text().lines().next().unwrap().to_owned());
        let pid = ran.stdout.trim().strip_prefix("12 /tmp ").unwrap();
        assert_eq!(first, format!(r#"{{"type":"start","pid":{pid}}}"#));
        assert_eq!((&*ran.stderr, &ran.last["code"]), ("no\n", &json!(7)));
        let usage = &ran.last["usage"];
        assert_eq!(usage["sent_bytes"], ran.stdout.len() + 3);
        assert_eq!(usage["cost"], usage["cpu_seconds"].as_f64().unwrap() * 2.0);

        assert_eq!(sandbox.sh("head -c 3000000 /dev/zero | tr '\\0' x").len(), 3_000_000);
        // What is left running does not hold the answer, and can go on writing.
        let left = "(until [ -e go ]; do sleep 0.02; done; echo late; touch alive) & echo done";
        assert_eq!(sandbox.sh(left), "done");
        sandbox.sh("touch go; until [ -e alive ]; do sleep 0.02; done");

        let ends = |command| sandbox.post("/commands", command).streamed().last;
        assert_eq!(ends(json!({"argv": ["no-such-program"]}))["code"], 127);
        assert_eq!(ends(json!({"argv": ["sleep", "99"], "timeout_ms": 50}))["reason"], "timeout");
        sandbox.post("/commands", json!({})).fails(400, "one of");
        sandbox.post("/commands", json!({"argv": []})).fails(400, "needs a program");
    });
}

#[test]
fn a_command_takes_input_and_signals_and_a_terminal_its_size() {
    each_server("", |server| {
        let sandbox = server.client("a").create(json!({}));
        let (cat, mut stream) = sandbox.start(json!({"argv": ["cat"], "stdin": true}));
        sandbox.send("POST", &format!("{cat}/input"), "one").ok();
        stream.expect("one");
        sandbox
            .post(&format!("{cat}/resize"), json!({"columns": 1, "rows": 1}))
            .fails(422, "no terminal");
        sandbox.send("POST", &format!("{cat}/input?close=true"), "").ok();
        assert_eq!(stream.end()["code"], 0);
        sandbox.send("POST", &format!("{cat}/input"), "late").fails(422, "has ended");

        let (trap, mut stream) = sandbox
            .start(json!({"command": "trap 'exit 3' TERM; echo on; while :; do sleep 0.1; done"}));
        stream.expect("on");
        sandbox.post(&format!("{trap}/signal"), json!({"signal": 99})).fails(400, "not a signal");
        sandbox.post(&format!("{trap}/signal"), json!({"signal": 15})).ok();
        assert_eq!(stream.end()["code"], 3);

        let (shell, mut screen) =
            sandbox.start(json!({"argv": ["sh"], "pty": {"columns": 91, "rows": 17}}));
        let type_in = |text: &str| sandbox.send("POST", &format!("{shell}/input"), text).ok();
        type_in("stty size\n");
        screen.expect("17 91");
        sandbox.post(&format!("{shell}/resize"), json!({"columns": 50, "rows": 20})).ok();
        type_in(
            "until [ $(stty size | wc -c) = 6 -a $(stty size | cut -c1) = 2 ]; do :; done; stty size; exit 4\n",
        );
        screen.expect("20 50");
        assert_eq!(screen.end()["code"], 4);
    });
}

#[test]
fn commands_contexts_and_a_pause_outlast_their_client_and_the_server() {
    each_server("", |server| {
        let client = server.client("a");
        let (running, paused) =
            (client.create(json!({})), client.create(json!({"metadata": {"k": "v"}})));
        let echo = json!({"command": "echo on; while read line; do echo got $line; done", "stdin": true, "tag": "t"});
        let (echo, mut stream) = running.start(echo);
        stream.expect("on");
        drop(stream);
        let code = |text: &str| running.post("/code", json!({"code": text})).streamed().last;
        assert_eq!(code("x = 6")["code"], 0);
        let (sleeper, _) = paused.start(json!({"argv": ["sleep", "999"]}));
        paused.post("/pause", json!({})).ok();

        for (signal, status) in [(Signal::TERM, Some(0)), (Signal::KILL, None)] {
            let mut stream = running.stream(&echo, None);
            stream.next();
            assert_eq!(server.restart(signal), status);
            assert_eq!(stream.end()["code"].as_str(), status.map(|_| "unavailable"));

            let listed = &running.get("/commands").ok()["commands"][0];
            assert_eq!((&listed["tag"], &listed["running"]), (&json!("t"), &json!(true)));
            // Output that nobody was listening to waits for the next client.
            running.send("POST", &format!("{echo}/input"), "this\n").ok();
            running.stream(&echo, None).expect("got this");
            assert_eq!(code("x * 7")["value"]["text/plain"], "42");
            let kept = paused.get("").ok();
            assert_eq!((&kept["state"], &kept["metadata"]), (&json!("paused"), &json!({"k": "v"})));
            paused.post("/commands", json!({"command": "true"})).fails(409, "paused");
        }
        paused.post("/resume", json!({})).ok();
        assert_eq!(
            paused.sh(&format!("cat /proc/{}/comm", &sleeper["/commands/".len()..])),
            "sleep"
        );
        running.send("POST", &format!("{echo}/input?close=true"), "").ok();
        assert_eq!(running.stream(&echo, None).end()["code"], 0);
    });
}

#[test]
fn a_command_that_ends_while_no_server_runs_keeps_its_output_and_status() {
    let host = Host::new();
    let mut server = Server::start(&host, "");
    let sandbox = server.client("a").create(json!({}));
    let waits = "until [ -e go ]; do sleep 0.02; done; echo meanwhile; exit 5";
    let (command, _) = sandbox.start(json!({"command": waits}));
    let mut cell = sandbox.stream(
        "/code",
        Some(json!({"code": "print('on')\nwhile True: __import__('time').sleep(1)"})),
    );
    cell.expect("on");
    server.process.signal(Signal::KILL);
    eventually("the server is gone", || sandbox.get("").status == 0);
    server
        .lab
        .sh(
            sandbox.id(),
            &format!("touch go; while [ -e /proc/{} ]; do sleep 0.02; done", &command[10..]),
        )
        .ok();
    server.restart(Signal::KILL);
    let ran = sandbox.get(&command).streamed();
    assert_eq!((&*ran.stdout, &ran.last["code"]), ("meanwhile\n", &json!(5)));
    // The cell that was cut off does not answer for the next one.
    assert_eq!(
        sandbox.post("/code", json!({"code": "1 + 1"})).streamed().last["value"]["text/plain"],
        "2"
    );
}

#[test]
fn contexts_keep_their_own_variables_through_errors_and_interrupts() {
    each_server("", |server| {
        let sandbox = server.client("a").create(json!({}));
        let run = |cell| sandbox.post("/code", cell).streamed();
        assert_eq!(run(json!({"code": "x = 1; print('é')"})).stdout, "é\n");
        assert_eq!(run(json!({"code": "1 / 0"})).last["error"]["name"], "ZeroDivisionError");
        assert_eq!(run(json!({"code": "echo $((2 + 3))", "language": "bash"})).stdout, "5\n");
        let own = sandbox.post("/contexts", json!({"folder": "/tmp"})).ok()["id"].clone();
        let look = "import os; os.getcwd(), 'x' in globals()";
        assert_eq!(
            run(json!({"code": look, "context": own})).last["value"]["text/plain"],
            "('/tmp', False)"
        );

        let spin = json!({"code": "print('on')\nwhile True: pass"});
        let mut cell = sandbox.stream("/code", Some(spin.clone()));
        cell.expect("on");
        sandbox.post("/contexts/python/interrupt", json!({})).ok();
        assert_eq!(cell.end()["reason"], "interrupted");
        // A client that leaves interrupts its cell.
        sandbox.stream("/code", Some(spin)).expect("on");
        assert_eq!(run(json!({"code": "x"})).last["value"]["text/plain"], "1");
        assert_eq!(run(json!({"code": "import os; os._exit(3)"})).last["fatal"], true);
        assert_eq!(run(json!({"code": "x"})).last["error"]["name"], "NameError");

        sandbox.delete(&format!("/contexts/{}", own.as_str().unwrap())).ok();
        sandbox.post("/code", json!({"code": "1", "context": own})).fails(404, "no context");
        sandbox.post("/code", json!({"code": "1", "language": "cobol"})).fails(400, "not python");
    });
}
