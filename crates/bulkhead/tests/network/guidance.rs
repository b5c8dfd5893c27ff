//! Making a policy without guessing: `why`, `learn`, `--ask` and `rules`.

use serde_json::Value;

use crate::servers::{Mock, SHELL, VALUE, ask, policy};
use crate::support::screen::{PROMPT, Screen};
use crate::support::{Host, Ran, STRANGER, each_caller};

#[test]
fn why_gives_the_rule_or_the_flag_and_agrees_with_a_run() {
    let (mock, host) = (Mock::new(), Host::new());
    let why = |words: &str| Ran::of(&mut host.bulkhead(&format!("why {words}")));
    for (flags, explanation, reached) in [
        ("--allow *.test", "a.test:443 is allowed by the rule *.test", true),
        ("--allow *.test --deny a.test", "a.test:443 is denied by the rule a.test", false),
        (
            "--allow a.test:22",
            "a.test:443 is denied, as no rule covers it; add --allow a.test",
            false,
        ),
    ] {
        let flags = mock.and(flags);
        assert!(
            why(&format!("https://me@A.test/x?y {flags}")).clean().starts_with(explanation),
            "{flags}"
        );
        assert_eq!(host.run(&flags, "curl -s https://a.test/").code == 0, reached);
    }
    let found: Value =
        serde_json::from_str(why("a.test --secret KEY@a.test:443 --json").clean()).unwrap();
    assert!(found["ports"][0]["allowed"] == false && found["ports"][1]["secrets"][0] == "KEY");
    why("*.test").refused("give one host");
}

#[test]
fn learn_writes_an_untrusted_policy_that_suffices_and_no_more() {
    let mock = Mock::new();
    each_caller(|host| {
        let job = "curl -s https://a.test/ && curl -s http://b.test/ && getent hosts only-looked-up.test >/dev/null; true";
        let ran = Ran::of(host.bulkhead(&format!("learn {} -- sh -c", mock.and(""))).arg(job));
        assert!(
            ran.ok().matches("hello").count() == 2
                && ran.stderr.contains("EVERY PUBLIC HOST IS OPEN"),
            "{ran:?}"
        );
        assert!(
            host.read("bulkhead.toml")
                .contains("allow = [\n    \"a.test:443\",\n    \"b.test:80\",\n]")
        );

        host.run("", job).refused("not trusted");
        host.outside("bulkhead trust").ok();
        assert_eq!(host.run("", job).ok(), ran.ok());
        host.run("", "curl -s http://a.test/").fails("a.test:80");
    });
}

#[test]
fn learn_gives_no_secret_keeps_denials_and_replaces_no_policy() {
    let (mock, host) = (Mock::new(), Host::new());
    let text =
        "env.pass = ['PASSED']\nnetwork.deny = ['b.test']\n[secrets.KEY]\nhosts = ['a.test']\n";
    host.write("bulkhead.toml", text);
    host.outside("bulkhead trust").ok();
    let mut learn = host.bulkhead(&format!("learn {} -- sh -c", mock.and("--env MINE")));
    learn.arg("echo $KEY$PASSED$MINE; curl -s https://b.test/; exit 4");
    let ran = Ran::of(learn.env("KEY", VALUE).env("PASSED", "passed").env("MINE", "mine"));
    assert_eq!((ran.code, &*ran.stdout), (4, "mine\n"));
    assert_eq!(host.read("bulkhead.toml"), text);
    assert!(!host.read("bulkhead.learned.toml").contains("allow"));
}

/// Answers the next prompt, given its number, and returns what `curl` then exits with.
fn answer(screen: &mut Screen, keys: impl Fn(&str) -> String) -> String {
    screen.expect("wants to connect to a.test:443\r\n  ");
    let code = screen.expect(" allows it once");
    screen.expect("this time: ");
    screen.after(&(keys(&code) + "\n"), "status=");
    screen.expect("\r\n")
}

#[test]
fn a_held_connection_is_allowed_once_always_or_never() {
    let (mock, host) = (Mock::new(), Host::new());
    host.write("job", "#!/bin/sh\nfor n in $(seq $1); do curl -so /dev/null https://a.test/; echo status=$?; sleep 0.2; done");
    let mut screen = Screen::new(&host);
    screen.after(&format!("$RUN --ask {} -- ./job 4\n", mock.and("")), "./job 4");
    assert_eq!(answer(&mut screen, |code| code.into()), "0");
    assert_ne!(answer(&mut screen, |_| "y".into()), "0");
    assert_eq!(answer(&mut screen, |code| format!("{code}a")), "0");
    let rest = screen.expect(PROMPT);
    assert!(rest.starts_with("status=0") && rest.contains("in later runs"), "{rest}");
    assert_eq!(mock.seen().len(), 3);

    screen.after(&format!("$RUN --ask {} -- ./job 2\n", mock.and("")), "./job 2");
    assert_ne!(answer(&mut screen, |_| "n".into()), "0");
    assert!(!screen.expect(PROMPT).contains("wants to connect"));
    assert_eq!(mock.seen().len(), 0);
}

#[test]
fn the_sandbox_can_neither_answer_the_prompt_nor_draw_over_it() {
    let (mock, host) = (Mock::new(), Host::new());
    // It prints every possible answer, before the question and while it is open.
    let job = "#!/bin/sh\n(while :; do seq 100 999; touch printed; sleep 0.05; done) &\nsleep 0.2; curl -so /dev/null https://a.test/; echo status=$?";
    host.write("job", job);
    let mut screen = Screen::new(&host);
    screen.after(&format!("$RUN --ask {} -- ./job\n", mock.and("")), "this time: ");
    std::thread::sleep(std::time::Duration::from_millis(300));
    assert_eq!(screen.after("\n", "refused"), "\r\n  ");
    screen.expect("status=");
    assert!(!screen.expect(PROMPT).starts_with('0') && mock.seen().is_empty());

    let detached = format!("setsid $RUN --ask {} -- echo ran", mock.and(""));
    host.outside(&detached).refused("--ask needs a terminal");
}

#[test]
fn rules_of_a_running_sandbox_change_from_outside() {
    let mock = Mock::new();
    each_caller(|host| {
        let mut shell =
            host.start(&format!("{} {}", policy(host, ""), mock.and("--name job")), SHELL);
        let rules = |words: &str| Ran::of(&mut host.bulkhead(&format!("rules job {words}")));
        let mut fetch = || ask(&mut shell, "curl -s https://a.test/");
        assert_eq!(fetch(), "");
        assert_eq!(rules("--allow *.test").clean(), "allow       *.test");
        assert_eq!(fetch(), "hello");
        rules("--deny a.test").clean();
        assert_eq!(fetch(), "");
        rules("--remove-deny a.test").clean();
        assert_eq!(fetch(), "hello");
        rules("--remove-allow b.test").refused("no such rule");
        assert_eq!(host.outside("bulkhead audit show job --kind change | wc -l").clean(), "3");
        drop(shell);
        rules("").refused("job is not running");
    });
}

#[test]
fn neither_the_sandbox_nor_another_user_can_change_its_rules() {
    let host = Host::new();
    let mut shell = host.start("--name job", SHELL);
    ask(&mut shell, "true");
    let listed: Value =
        serde_json::from_str(host.outside("bulkhead audit ls --json").clean()).unwrap();
    let id = listed["logs"][0]["id"].as_str().unwrap();
    let call = format!(
        "/usr/bin/python3 -c \"import socket; s = socket.socket(socket.AF_UNIX); s.connect('\\0bulkhead/rules/1/{id}'); \
         s.send(b'[]'); s.shutdown(1); print(s.recv(99))\""
    );
    assert!(host.outside(&call).clean().contains("allow"));
    assert!(ask(&mut shell, &call).contains("ConnectionRefusedError"));
    if host.uid() == 0 {
        assert!(!Host::of(Some(STRANGER)).outside(&call).stdout.contains("allow"));
    }
}
