//! `bulkhead code` from inside a sandbox.

use rustix::process::geteuid;
use serde_json::Value;

use crate::guests::{each_host, host};
use crate::servers::{Mock, SHELL, VALUE, ask, policy, with_key};
use crate::support::{Host, Ran, Running, eventually};

const GRANT: &str = "--tier native --tool run_code";
const ANALYSIS: &str = "import csv, statistics
print(statistics.mean(float(row['price']) for row in csv.DictReader(open('sales.csv'))))";

#[test]
fn an_agent_analyses_a_csv_in_a_sibling_that_cannot_see_its_workspace() {
    each_host(|host| {
        host.write("sales.csv", "item,price\na,1.5\nb,2.5\n");
        host.write("analysis.py", ANALYSIS);
        let flags =
            format!("--tier native --name agent {}", policy(host, "[tools]\nallow = ['run_code']"));
        let ran = host.run(&flags, "bulkhead code --json --input sales.csv analysis.py");
        let result: Value = serde_json::from_str(ran.clean()).unwrap();
        assert_eq!((&result["stdout"], &result["tier"]), (&"2.0\n".into(), &"wasm".into()));

        let (agent, sibling) = (host.audit("agent"), host.audit(result["name"].as_str().unwrap()));
        assert!(agent.iter().any(|it| it["kind"] == "nested" && it["name"] == result["name"]));
        let parent = &sibling[0]["plan"]["parent"];
        assert_eq!(parent["name"], "agent");
        assert_eq!(host.audit(parent["log"].as_str().unwrap()), agent);
        Ran::of(&mut host.bulkhead("audit verify")).ok();

        for tier in ["wasm", "native"] {
            let read = |more| {
                format!(
                    r#"bulkhead code -l py --tier {tier} {more} -c "print(open('$PWD/sales.csv').read(4))""#
                )
            };
            host.run(GRANT, &read("")).fails("No such file");
            assert_eq!(host.run(GRANT, &read("--workspace-mode ro")).ok(), "item");
            assert_eq!(host.run(&format!("{GRANT} --hide *.csv"), &read("--workspace .")).ok(), "");
        }
    });
}

#[test]
fn without_the_grant_there_is_no_way_in() {
    let host = host();
    let call = "bulkhead code -l bash -c 'echo ran'";
    assert_eq!(host.run(GRANT, call).ok(), "ran");
    host.run("--tier native", "ls /.bulkhead").fails("No such file");
    host.run("--tier native --mount ../bin:/opt/bin", &format!("/opt/bin/{call}"))
        .refused("run_code");
    host.run(GRANT, "bulkhead code -l bash -c 'test -e /.bulkhead/code.sock'").fails("");
    host.run("--tier gvisor --tool run_code", "true").refused("run_code");
}

#[test]
fn a_sibling_has_at_most_the_agents_grants_and_no_handle_by_default() {
    let (host, mock) = (host(), Mock::new());
    let flags = mock.and(&format!(
        "{GRANT} --name agent --workspace-mode ro --secret KEY@a.test --allow b.test"
    ));
    let mut agent = Running::of(host.sandboxed(&flags, SHELL).env("KEY", VALUE));
    let mut sibling = |flags: &str, code: &str| {
        ask(&mut agent, &format!("bulkhead code -l bash {flags} -c '{code}'"))
    };

    assert_eq!(sibling("", "echo ${KEY-none}"), "none");
    assert!(sibling("", "curl -sS https://b.test/").contains("--allow b.test"));
    assert_eq!(mock.lines(), "");
    assert_eq!(sibling("--allow b.test", "curl -sS https://b.test/"), "hello");
    assert_eq!(mock.lines(), "GET /");
    let curl = r#"curl -sS -H "Authorization: $KEY" https://a.test/"#;
    sibling("--env KEY --allow a.test", curl);
    assert!(!mock.header("authorization").contains(VALUE), "the agent's handle");
    assert_eq!(sibling("--secret KEY@a.test", curl), "hello");
    assert_eq!(mock.header("authorization"), VALUE);

    for (flags, cause) in [
        ("--allow c.test", "no rule for c.test"),
        ("--secret OTHER@a.test", "no secret OTHER"),
        ("--workspace-mode rw", "more than this sandbox may do"),
        ("--workspace /usr --workspace-mode ro", "whole workspace"),
        ("--mount /usr", "cannot be set from inside"),
        ("--host-port 1", "cannot be set from inside"),
        ("--memory 8G", "above this sandbox's own limit"),
        ("--tier process", "weaker"),
    ] {
        let said = sibling(flags, "echo ran");
        assert!(said.contains(cause), "{flags}: {said}");
    }
    Ran::of(&mut host.bulkhead("rules agent --deny b.test")).ok();
    sibling("--allow b.test", "curl -sS https://b.test/");
    assert_eq!(mock.lines(), "");
    with_key(&host, GRANT, "echo '{\"mounts\": []}' | python3 -c \"import socket, sys; s = socket.socket(socket.AF_UNIX); \
        s.connect('/.bulkhead/code.sock'); s.send(sys.stdin.buffer.read()); sys.exit(s.recv(999))\"").fails("a bad request");
}

#[test]
fn a_sibling_counts_against_the_agents_limits() {
    assert!(geteuid().is_root(), "this needs a writable cgroup");
    let host = host();
    // Each alone fits in the limit, and both together do not. The agent is the larger.
    let agent = "import subprocess, sys\nheld = b'x' * (int(sys.argv[1]) << 20)\n\
                 print(subprocess.run(['bulkhead', 'code', '-l', 'py', '-c', 'len(b\"x\" * (120 << 20))']).returncode)";
    host.write("agent.py", agent);
    let flags = format!("{GRANT} --memory 220M");
    assert_eq!(host.run(&flags, "python3 agent.py 1").ok(), "125829120\n0");
    let ran = host.run(&flags, "python3 agent.py 160");
    assert!(ran.ok() == "137" && ran.stderr.contains("memory limit"), "{ran:?}");

    let forks = "bulkhead code -l py --tier native -c 'import subprocess; print(len([subprocess.Popen([\"sleep\", \"9\"]) for _ in range(20)]))'";
    let flags = format!("{GRANT} --pids 40");
    assert_eq!(host.run(&flags, forks).ok(), "20");
    host.run(&flags, &format!("for i in $(seq 20); do sleep 99 & done; {forks}"))
        .fails("temporarily unavailable");
}

#[test]
fn runaway_siblings_end_with_their_reasons_and_the_agent_goes_on() {
    let script = r#"try() { bulkhead code -l py --json "$@" 2>/dev/null | grep '"reason"' | cut -d'"' -f4; }
        try --timeout 300ms -c 'while True: pass'
        try -c 'b"x" * 2**30'
        try -c '(f := lambda: f())()'
        try --max-output 1K -c 'while True: print(1)'
        bulkhead code -l js --context c -c 'let x = 6' && bulkhead code --context c -c 'x * 7'"#;
    each_host(|host| {
        assert_eq!(
            host.run(GRANT, script).ok(),
            "timeout\nout_of_memory\nstack_overflow\noutput_limit\n42"
        );
    });
}

fn workers(host: &Host) -> usize {
    let mark = format!("MARK={}", host.root.display());
    let environments = std::fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|it| std::fs::read(it.path().join("environ")).ok());
    environments.filter(|it| String::from_utf8_lossy(it).contains(&mark)).count()
}

#[test]
fn siblings_are_few_and_end_with_the_agent() {
    let host = host();
    let start = format!("bulkhead code -l js --env MARK={} --context", host.root.display());
    let script =
        format!("for n in $(seq 17); do {start} c$n -c '' 2>&1; done; echo started; sleep 99");
    let mut agent = host.start(&format!("{GRANT} --memory 1G"), &script);
    assert!(agent.line().contains("16 siblings at once"));
    assert_eq!((&*agent.line(), workers(&host)), ("started", 16));
    drop(agent);
    eventually("the siblings are gone", || workers(&host) == 0);
}

#[test]
fn a_long_lived_sandbox_can_nest() {
    each_host(|host| {
        let script = "bulkhead create --name box --cpus none --tool run_code >/dev/null || exit
            trap 'bulkhead rm box' EXIT
            bulkhead exec box -- bulkhead code -l py -c '6 * 7'
            bulkhead stop box && bulkhead exec box -- bulkhead code -l js -c '6 * 7'";
        assert_eq!(host.outside(script).ok(), "42\n42");
    });
}
