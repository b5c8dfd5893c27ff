//! The audit log of real runs.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::servers::{Mock, SHELL, VALUE, ask, policy, with_key};
use crate::support::{Host, Ran, Running, each_caller, tier};

fn events(host: &Host, words: &str) -> Vec<Value> {
    let shown = Ran::of(&mut host.bulkhead(&format!("audit show --json {words}")));
    shown.clean().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn kinds(events: &[Value]) -> String {
    let mut kinds: Vec<_> = events.iter().map(|event| event["kind"].as_str().unwrap()).collect();
    kinds.dedup();
    kinds.join(" ")
}

fn log_path(host: &Host, name: &str) -> String {
    host.outside(&format!("bulkhead audit path {name}")).clean().into()
}

#[test]
fn a_run_is_recorded_from_its_plan_to_its_exit_without_any_value() {
    let mock = Mock::new();
    each_caller(|host| {
        host.write("fetch", "#!/bin/sh\ncurl -4s -H \"x-api-key: $KEY\" -d in-body 'https://a.test/p?q=in-query'\ncurl -4s https://b.test/; exit 3");
        let flags = mock.and("--name job --secret KEY@a.test --env PLAIN=in-variable");
        assert_eq!(with_key(host, &flags, "./fetch").code, 3);

        let all = events(host, "job");
        let of = |kind: &str| {
            all.iter().find(|event| event["kind"] == kind).unwrap_or_else(|| panic!("no {kind}"))
        };
        assert!(
            kinds(&all).starts_with("start command lookup connect")
                && kinds(&all).ends_with("exit")
        );
        assert!(
            all.iter().zip(1..).all(|(event, number)| event["v"] == 1 && event["seq"] == number)
        );
        assert_eq!(of("start")["plan"]["secrets"][0]["name"], "KEY");
        assert_eq!(of("start")["plan"]["limits"]["memory_bytes"], 384 << 20);
        assert_eq!(of("command")["argv"], json!(["sh", "-c", "./fetch"]));
        assert_eq!(
            (&of("request")["method"], &of("secret")["secret"]),
            (&json!("POST"), &json!("KEY"))
        );
        assert!(of("close")["received"].as_u64().unwrap() > 0);
        assert_eq!(of("exit")["exit"], json!({"code": 3, "reason": "exited"}));
        assert_eq!(events(host, "job --denied")[0]["host"], "b.test");

        let text = fs::read_to_string(log_path(host, "job")).unwrap();
        for withheld in [VALUE, "in-query", "in-body", "in-variable"] {
            assert!(!text.contains(withheld), "{withheld}");
        }
        let asked =
            policy(host, "[audit]\nqueries = true\nbodies = true\n[workspace]\npath = 'project'");
        with_key(host, &format!("{asked} {flags}"), "./fetch");
        let text = fs::read_to_string(log_path(host, "job")).unwrap();
        assert!(text.contains("in-query") && text.contains("in-body") && !text.contains(VALUE));
        assert_eq!(kinds(&events(host, "job --kind start,EXIT")), "start exit start exit");
    });
}

#[test]
fn a_value_on_the_command_line_is_refused_and_not_recorded() {
    let host = Host::new();
    let ran = with_key(&host, "--name job --secret KEY@a.test", &format!("echo {VALUE}"));
    ran.refused("an argument would carry the value of the secret KEY");
    assert!(!fs::read_to_string(log_path(&host, "job")).unwrap().contains(VALUE));
    assert_eq!(host.outside("bulkhead audit verify").clean(), "1 of 1 logs are intact");
}

#[test]
fn the_table_is_readable_filtered_and_safe_for_a_terminal() {
    let (mock, host) = (Mock::new(), Host::new());
    host.run(
        &mock.and("--name job --allow a.test"),
        "curl -4s http://a.test/x; curl -4s c.test; : \x1b[2J\u{202e}",
    );
    let table = host.outside("bulkhead audit show job");
    for row in [
        "connect     allow  a.test:80  (allowed by a rule: a.test)",
        "GET /x",
        "lookup      DENY   c.test  A",
        "status 0",
    ] {
        assert!(table.clean().contains(row), "{row}: {}", table.stdout);
    }
    let json = host.outside("bulkhead audit show --json; cat $(bulkhead audit path job)");
    assert!(![table.stdout, json.stdout].concat().contains(['\x1b', '\u{202e}']));
    assert!(
        events(&host, "job --host *.test --kind lookup").len() == 2
            && events(&host, "job --host c.test").len() == 1
    );
    host.outside("bulkhead audit show nobody").refused("`bulkhead audit ls` lists them");
    assert!(host.outside("bulkhead audit ls").clean().ends_with("job"));
}

#[test]
fn following_prints_events_as_they_happen_and_ends_with_the_run() {
    let host = Host::new();
    let mut shell = host.start("--name job", SHELL);
    ask(&mut shell, "true");
    let mut follower =
        Running::of(&mut host.bulkhead("audit show job --follow --kind lookup,exit"));
    ask(&mut shell, "curl -4s live.test");
    assert!(follower.line().contains("live.test"));
    drop(shell.child.stdin.take());
    assert!(follower.line().contains("status 0"));
    assert_eq!(follower.wait(), Some(0));
}

#[test]
fn verify_names_the_first_change_and_tells_a_crash_from_it() {
    let host = Host::new();
    assert_eq!(host.outside("bulkhead audit verify").clean(), "0 of 0 logs are intact");
    host.run("--name whole", "curl -s one.test; true").ok();
    let mut shell = host.start("--name killed", SHELL);
    ask(&mut shell, "curl -s two.test");
    assert!(
        host.outside("bulkhead audit verify killed --json")
            .clean()
            .contains(r#""state": "running""#)
    );
    shell.signal(Signal::KILL);
    shell.wait();
    let sound = host.outside("bulkhead audit verify");
    assert!(
        sound.clean().contains("crashed") && sound.stdout.ends_with("2 of 2 logs are intact\n")
    );

    for (name, edit, finding) in [
        ("whole", "4s/one.test/won.test/", "record 3 (line 4) was edited"),
        ("whole", "3d", "record 2 (line 3) was removed"),
        ("whole", "3{h;d};4G", "record 2 (line 3) was reordered"),
        ("whole", "$d", "was cut"),
        ("killed", "$d", "was cut"),
    ] {
        let path = log_path(&host, name);
        let ran =
            host.outside(&format!("cp {path} copy; sed -i '{edit}' {path}; bulkhead audit verify"));
        assert!(
            ran.code == 1 && ran.stdout.contains(finding) && ran.stdout.contains(name),
            "{ran:?}"
        );
        fs::copy(host.path("copy"), path).unwrap();
    }
    let elsewhere = "key=$(bulkhead audit key); cp $(bulkhead audit path whole) .; \
                     BULKHEAD_HOME=~/other bulkhead audit verify whole@* --key $key";
    assert_eq!(host.outside(elsewhere).clean(), "1 of 1 logs are intact");
}

#[test]
fn a_flood_of_denials_is_counted() {
    let host = Host::new();
    let flood = "import socket
for n in range(3000):
    try: socket.gethostbyname(f'n{n % 500}.test')
    except OSError: pass";
    host.python("--name job", flood).ok();
    let denied = events(&host, "job --denied");
    // Each minute has its own allowance and its own count, and an emulated machine takes several.
    let counts: Vec<_> = denied.iter().filter_map(|it| it["count"].as_u64()).collect();
    let written = (denied.len() - counts.len()) as u64;
    assert!(written <= 1000 * counts.len() as u64, "{written} {counts:?}");
    assert_eq!(counts.iter().sum::<u64>(), 3000 - written);
}

#[test]
fn a_request_that_cannot_be_recorded_does_not_go_out() {
    let (mock, host) = (Mock::new(), Host::new());
    let flags = mock.and("--name job --allow a.test");
    let script = "curl -4s -H Connection:close 'http://a.test/[1-100]' >/dev/null; true";
    host.outside("bulkhead audit limits --each 64K").ok();
    let ran = host.run(&flags, script);
    assert!(
        ran.stderr.contains("the audit log could not be written: it has reached its limit"),
        "{ran:?}"
    );
    // curl repeats a request that it sent as the server closed, and both tries are recorded.
    let mut requests = events(&host, "job --kind request");
    requests.dedup_by_key(|it| it["path"].clone());
    let (seen, recorded) = (mock.seen().len(), requests.len());
    assert!(0 < seen && seen <= recorded && recorded < 100, "{seen} {recorded}");

    host.outside("bulkhead audit limits --each none").ok();
    host.run(&flags, script).clean();
    assert_eq!(mock.seen().len(), 100);
}

#[test]
fn a_full_disk_stops_traffic_and_leaves_a_sound_log() {
    let (mock, host) = (Mock::new(), Host::new());
    let run = format!(
        "$RUN {} -- sh -c 'for n in \\$(seq 100); do curl -4s http://a.test/; done'",
        mock.and("--name job --allow a.test")
    );
    let ran = host.outside(&format!(
        "mkdir ../state; unshare -Urm sh -c \"mount -t tmpfs -o size=48k none ../state; \
         unshare -U --map-user=7 --map-group=7 {run} >/dev/null; \
         bulkhead audit verify >&2 && bulkhead audit show job --kind request | wc -l\""
    ));
    assert!(ran.stderr.contains("No space left"), "{ran:?}");
    let (seen, recorded) = (mock.seen().len(), ran.ok().parse().unwrap());
    assert!(0 < seen && seen <= recorded && recorded < 100, "{seen} {recorded}");
}

#[test]
fn without_a_place_for_the_log_only_a_run_with_no_network_starts() {
    let host = Host::new();
    // A microVM needs the folder for its kernel.
    host.write(if tier::name() == "microvm" { "../state/audit" } else { "../state" }, "a file");
    host.run("--allow a.test", "echo ran").refused("cannot write the audit log");
    let ran = host.run("", "echo ran");
    assert!(ran.ok() == "ran" && ran.stderr.contains("set BULKHEAD_HOME"));
}

#[test]
fn many_first_runs_at_once_share_one_key() {
    let host = Host::new();
    host.outside("for n in $(seq 12); do $RUN --name same -- true & done; wait").clean();
    assert_eq!(host.outside("bulkhead audit verify same").clean(), "12 of 12 logs are intact");
}
