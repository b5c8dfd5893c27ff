//! `bulkhead run` from inside a sandbox.

use rustix::process::{Signal, geteuid};

use crate::client::{Client, logged};
use crate::servers::{Mock, SHELL, VALUE, ask, policy, with_key};
use crate::support::lab::each_lab;
use crate::support::screen::{PROMPT, Screen};
use crate::support::{Host, Ran, Running, each_caller, eventually};

const GRANT: &str = "--tier native --tool subagents";
/// A sub-agent that may have its own.
const NESTED: &str = "bulkhead run --tool subagents --";
/// One process that stays as it is once it has spoken: during an `exec`, `environ` reads as empty.
const LINGERER: &str = r#"python3 -uc 'import time; print("started"); time.sleep(999)'"#;

/// The processes on the host that have this host's mark in their environment.
fn marked(host: &Host) -> usize {
    let mark = format!("MARK={}\0", host.root.display());
    let all = std::fs::read_dir("/proc").unwrap().flatten();
    let environments = all.filter_map(|it| std::fs::read(it.path().join("environ")).ok());
    environments.filter(|it| String::from_utf8_lossy(it).contains(&mark)).count()
}

#[test]
fn a_sub_agent_is_run_as_any_command_is_and_the_logs_link_the_two() {
    each_caller(|host| {
        let script = "touch /tmp/own; export OWN=1 PASSED=2
            echo in | bulkhead run --name helper --env PASSED -- sh -c 'cat; echo $OWN$PASSED; ls /tmp; echo e >&2; touch made; exit 7'
            echo $?; bulkhead run -- absent 2>/dev/null; echo $?
            bulkhead run --timeout 200ms --report /tmp/report -- sleep 999 2>/dev/null; grep -c '\"timeout\"' /tmp/report
            head -c 3000000 /dev/zero | bulkhead run -- cat | wc -c
            cd /tmp; bulkhead run -- pwd";
        let ran = host.run(&format!("{GRANT} --name top"), script);
        assert_eq!((ran.ok(), &*ran.stderr), ("in\n2\n7\n127\n1\n3000000\n/home/user", "e\n"));
        assert!(host.path("made").exists());

        let nested = &logged(host, "top", "nested")[0];
        let name = nested["name"].as_str().unwrap();
        assert!(name.starts_with("agent-helper-") && nested["role"] == "agent");
        let parent = &logged(host, name, "start")[0]["plan"]["parent"];
        assert_eq!(logged(host, parent["log"].as_str().unwrap(), "nested")[0], *nested);
        assert_eq!(logged(host, name, "exit")[0]["exit"]["code"], 7);
        Ran::of(&mut host.bulkhead("audit verify")).ok();
    });
}

#[test]
fn what_a_sub_agent_leaves_for_the_host_to_run_is_named_when_its_parent_ends() {
    let host = Host::new();
    (0..30).for_each(|number| _ = host.folder(&format!("{number}/a")));
    host.folder("z/a/b/c");
    let ran = host.run(GRANT, "bulkhead run -- sh -c 'echo x >z/a/b/c/.envrc' 2>/dev/null");
    assert!(ran.code == 0 && ran.stderr.contains("z/a/b/c/.envrc"), "{ran:?}");
}

#[test]
fn a_sub_agent_gets_a_terminal_and_signals() {
    let host = Host::new();
    let mut screen = Screen::new(&host);
    // A shell can lose an interrupt that comes while it starts a program.
    let script = "sh -c 'stty size; exec sed -u s/^/got:/'";
    screen.after(&format!("$RUN {GRANT} -- bulkhead run -- {script}\n"), "24 80");
    screen.after("keys\n", "got:keys");
    screen.after("\x03", PROMPT);
    assert_eq!(screen.enter("echo $?").trim(), "130");

    let trap = "exec bulkhead run -- sh -c 'trap \"exit 9\" TERM; echo ready; sleep 999 & wait'";
    let mut parent = host.start(GRANT, trap);
    assert_eq!(parent.line(), "ready");
    parent.signal(Signal::TERM);
    assert_eq!(parent.wait(), Some(9));
}

#[test]
fn without_the_grant_it_is_refused_and_logged() {
    let (host, call) = (Host::new(), "bulkhead run -- echo ran");
    assert_eq!(host.run(GRANT, call).ok(), "ran");
    host.run("--tier native --name top --tool run_code", call).refused("--tool subagents");
    let record = &logged(&host, "top", "tool")[0];
    assert!(record["tool"] == "subagents" && record["decision"]["allowed"] == false);
    host.run(GRANT, "bulkhead code -l bash -c 'echo ran'").refused("--tool run_code");
    host.run(GRANT, "bulkhead run -- ls /.bulkhead").fails("No such file");
    host.run("--tier gvisor --tool subagents", "true").refused("subagents");
}

#[test]
fn a_sub_agent_has_at_most_what_its_parent_has_now() {
    let (host, mock) = (Host::new(), Mock::new());
    host.write(".env", "planted");
    host.folder("sub");
    let flags = format!("{GRANT} --name top --workspace-mode ro --hide .env --allow a.test,b.test");
    let mut parent = host.start(&mock.and(&flags), SHELL);
    let mut child = |words: &str| ask(&mut parent, &format!("bulkhead run {words}"));

    assert!(child("-- touch new").contains("Read-only"));
    assert_eq!(child("-- grep -c planted .env"), "0");
    assert_eq!(child("--workspace-mode none -- ls -A"), "");
    assert!(child("-- curl -sS https://a.test/").contains("--allow a.test"));
    assert_eq!(child("--allow a.test -- curl -sS https://a.test/"), "hello");
    assert!(child("--tier gvisor -- uname -r").starts_with("4."), "gVisor's kernel");
    for (flags, cause) in [
        ("--allow c.test", "no rule for c.test"),
        ("--secret KEY@a.test", "no secret KEY"),
        ("--workspace-mode rw", "more than this sandbox may do"),
        ("--workspace sub", "whole workspace"),
        ("--workspace /usr", "whole workspace"),
        ("--mount /usr", "cannot be set from inside"),
        ("--image other", "cannot be set from inside"),
        ("--host-port 1", "no --host-port 1"),
        ("--allow-tracing", "no --allow-tracing"),
        ("--tool run_code", "no tool `run_code`"),
        ("--memory 8G", "above this sandbox's own limit"),
        ("--tier process", "weaker"),
    ] {
        let said = child(&format!("{flags} -- echo ran"));
        assert!(said.contains(cause), "{flags}: {said}");
    }

    let hosts = "--allow a.test,b.test";
    let script = format!(
        "exec bulkhead run {hosts} --tool subagents -- bulkhead run {hosts} -- sh -c '{SHELL}'"
    );
    let mut grandchild = host.start(&mock.and(&format!("{GRANT} --name live {hosts}")), &script);
    for (name, change) in [("a.test", "--deny"), ("b.test", "--remove-allow")] {
        let mut reaches = || ask(&mut grandchild, &format!("curl -s https://{name}/")) == "hello";
        assert!(reaches());
        Ran::of(&mut host.bulkhead(&format!("rules live {change} {name}"))).ok();
        eventually("the grandchild has lost the host", || !reaches());
    }
}

#[test]
fn a_policy_file_can_pass_on_a_host_port() {
    let (host, mock) = (Host::new(), Mock::new());
    let port = mock.port("http");
    host.write("child.toml", format!("version = 1\n[network]\nhost_ports = [{port}]"));
    let curl = format!("curl -s http://localhost:{port}/");
    let script = format!("bulkhead run -- {curl}; bulkhead run --policy child.toml -- {curl}");
    assert_eq!(host.run(&format!("{GRANT} --host-port {port}"), &script).ok(), "hello");
}

#[test]
fn a_link_that_the_parent_plants_on_the_callers_path_shows_a_sub_agent_nothing() {
    let host = Host::new();
    let private = host.write("../home/private/bin/key", "planted");
    let (folder, key) = (private.parent().unwrap().display(), private.display());
    let read = format!("bulkhead run --workspace-mode none -- cat {key}");
    let with_path = |entry: &str, script: &str| {
        Ran::of(host.sandboxed(GRANT, script).env("PATH", format!("{entry}:/usr/bin")))
    };
    assert_eq!(with_path(&folder.to_string(), &read).ok(), "planted");
    let own = host.path("bin").display().to_string();
    with_path(&own, &format!("ln -s {folder} bin; {read}")).fails("No such file");
}

#[test]
fn a_secrets_budget_is_one_for_the_whole_tree() {
    let (host, mock) = (Host::new(), Mock::new());
    let call = r#"curl -s -o /dev/null -w '%{http_code} ' -H "x-api-key: $KEY" https://a.test/"#;
    host.write("call", format!("#!/bin/sh\n{call}"));
    let child = "bulkhead run --tool subagents --secret KEY@a.test --";
    let script = format!("./call; {child} ./call; {child} {child} ./call; {child} ./call; ./call");
    for (budget, expected) in [
        ("requests = 3", "200 200 200 403 403"),
        ("rate = '2/1h'", "200 200 429 429 429"),
        ("expires = '1h'", "200 200 200 200 200"),
    ] {
        let text = format!("[secrets.KEY]\nhosts = 'a.test'\n{budget}");
        let flags = mock.and(&format!("{GRANT} {}", policy(&host, &text)));
        assert_eq!(with_key(&host, &flags, &script).ok(), expected, "{budget}");
        assert_eq!(
            mock.header("x-api-key").matches(VALUE).count(),
            expected.matches("200").count()
        );
    }
}

#[test]
fn limits_come_out_of_the_parents() {
    assert!(geteuid().is_root(), "this needs a writable cgroup");
    let host = Host::new();
    // Each alone fits in the limit, and both together do not.
    let child = r#"bulkhead run -- python3 -c 'print(len(b"x" * (120 << 20)))'"#;
    host.write(
        "agent.py",
        "import os, sys\nheld = b'x' * (int(sys.argv[1]) << 20)\nprint(os.system('sh child') >> 8)",
    );
    host.write("child", child);
    let flags = format!("{GRANT} --memory 220M");
    assert_eq!(host.run(&flags, "python3 agent.py 1").ok(), "125829120\n0");
    assert_eq!(host.run(&flags, "python3 agent.py 160").ok(), "137");
    host.run(&flags, &child.replace("run", "run --memory 64M")).fails("memory limit of 64 MiB");
}

#[test]
fn depth_and_count_are_bounded_over_the_whole_tree() {
    let host = Host::new();
    assert_eq!(host.run(GRANT, &format!("{} echo ran", [NESTED; 3].join(" "))).ok(), "ran");
    host.run(GRANT, &format!("{} echo ran", [NESTED; 4].join(" "))).refused("3 deep");

    let mut parent = host.start(&format!("{GRANT} --memory 1G"), SHELL);
    for number in 0..4 {
        let chain = format!("{} sh -c 'touch {number}; exec sleep 999'", [NESTED; 3].join(" "));
        ask(&mut parent, &format!("{chain} >/dev/null 2>&1 & echo $! >pid"));
        eventually("the chain stands", || host.path(&number.to_string()).exists());
    }
    let one_more = "bulkhead run -- echo ran";
    assert!(ask(&mut parent, one_more).contains("12 sub-agents at once"));
    ask(&mut parent, "kill -9 $(cat pid)");
    let three_more = format!("{} echo ran", [NESTED; 3].join(" "));
    eventually("their places are free", || ask(&mut parent, &three_more) == "ran");
}

#[test]
fn sub_agents_end_with_their_parent_also_when_that_is_killed() {
    each_caller(|host| {
        let mark = format!("--env MARK={}", host.root.display());
        let chain = format!("{NESTED} bulkhead run {mark} -- {LINGERER}");
        for killed in [false, true] {
            let mut parent = host.start(GRANT, &format!("{chain} & read line"));
            assert_eq!((&*parent.line(), marked(host)), ("started", 1));
            if killed {
                parent.signal(Signal::KILL)
            } else {
                parent.send("")
            }
            eventually("the grandchild is gone", || marked(host) == 0);
        }
    });
}

#[test]
fn a_sub_agents_cpu_time_counts_as_its_parents_while_it_runs_and_after() {
    each_lab(|lab| {
        lab.create("box", GRANT);
        lab.write(
            "burn.py",
            "import time\nwhile time.process_time() < 0.6: pass\nprint(1, flush=True)\ninput()",
        );
        let used = || lab.json("stats box")["cpu_ms"].as_u64().unwrap();
        let script = format!("{NESTED} bulkhead run -- python3 burn.py");
        let mut running = Running::of(&mut lab.executing("box", &script));
        assert!(running.line() == "1" && used() >= 500);
        running.send("");
        assert_eq!(running.wait(), Some(0));
        eventually("its time has been handed up", || used() >= 500);
    });
}

#[test]
fn a_long_lived_sandbox_has_sub_agents_until_it_ends() {
    each_lab(|lab| {
        lab.create("box", GRANT);
        let child = format!("bulkhead run --env MARK={} -- {LINGERER}", lab.root.display());
        let ends: [&dyn Fn(); 2] = [&|| lab.crash("box"), &|| _ = lab.ask("pause box").ok()];
        for (number, end) in ends.into_iter().enumerate() {
            let mut running = Running::of(&mut lab.executing("box", &child));
            assert_eq!((&*running.line(), marked(lab)), ("started", 1));
            end();
            if number == 1 {
                lab.ask("rm box").ok();
            }
            eventually("the child is gone", || marked(lab) == 0);
        }
        let mut client = Client::starting(
            lab,
            &lab.bulkhead(&format!("mcp --cpus none {GRANT} --tool bash")),
            "auto",
        );
        assert_eq!(client.sh("bulkhead run -- echo ran 2>/dev/null").ok(), "ran");
    });
}
