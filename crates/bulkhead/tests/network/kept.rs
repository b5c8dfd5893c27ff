//! Handles, rules and ports over the life of a long-lived sandbox.

use crate::servers::{Mock, VALUE, free_port, policy};
use crate::support::lab::{Lab, each_lab};
use crate::support::{Host, Ran, eventually};

const CALL: &str = r#"curl -sS -H "Authorization: Bearer $KEY" https://a.test/"#;

#[test]
fn a_handle_lasts_through_snapshots_and_a_fork_has_its_own() {
    let mock = Mock::new();
    each_lab(|lab| {
        Ran::of(lab.creating("a", &mock.and("--secret KEY@a.test")).env("KEY", VALUE)).clean();
        let handle = lab.sh("a", "echo $KEY | tee ~/saved").stdout;
        lab.outside("bulkhead snapshot a s; bulkhead fork a b; bulkhead restore a s").clean();
        for (name, script, sent) in [
            ("a", format!("KEY=$(cat ~/saved); {CALL}"), VALUE),
            ("b", format!("KEY=$(cat ~/saved); {CALL}"), handle.trim()),
            ("b", CALL.into(), VALUE),
        ] {
            lab.sh(name, &script).clean();
            assert_eq!(mock.header("authorization"), format!("Bearer {sent}"));
        }
        let log = |name| lab.ask(&format!("audit show {name}")).stdout;
        assert!(
            log("a").contains("snapshot s")
                && log("a").contains("a.test")
                && !log("b").contains("snapshot s")
        );

        lab.sh("a", &format!("echo {VALUE}")).refused("an argument would carry the value");
        lab.sh(&format!("a -e OTHER={VALUE}"), "true").refused("$OTHER would carry the value");
        assert_eq!(lab.outside(&format!("grep -rls {VALUE} ../state")).stdout, "");
        lab.ask("stop a").clean();
        lab.sh("a", "true").refused("the secret KEY has no value");
        Ran::of(lab.executing("a", CALL).env("KEY", VALUE)).clean();
        assert_eq!(mock.header("authorization"), format!("Bearer {VALUE}"));
    });
}

#[test]
fn a_restore_does_not_refill_a_budget() {
    let (mock, host) = (Mock::new(), Host::new());
    let lab = Lab(&host);
    let file = policy(&host, "[secrets.KEY]\nhosts = ['a.test']\nrequests = 1");
    Ran::of(lab.creating("a", &mock.and(&file)).env("KEY", VALUE)).clean();
    lab.ask("snapshot a s").clean();
    assert_eq!(lab.sh("a", CALL).clean(), "hello");
    lab.ask("restore a s").clean();
    assert_ne!(lab.sh("a", CALL).stdout, "hello\n");
}

#[test]
fn changed_rules_and_a_visit_to_a_private_host_follow_the_files() {
    let mock = Mock::new();
    each_lab(|lab| {
        let flags = mock.and("--private a.test --allow b.test");
        let reaches = |name: &str| lab.sh(name, "curl -s https://b.test/").stdout == "hello\n";
        lab.create("ruled", &flags);
        assert!(reaches("ruled"));
        lab.ask("rules ruled --deny b.test").ok();
        assert!(!reaches("ruled"));
        lab.crash("ruled");
        assert!(!reaches("ruled"));

        lab.create("a", &flags);
        lab.ask("fork a before").clean();
        lab.sh("a", "curl -s https://a.test/ >~/private").clean();
        lab.outside("bulkhead fork a after; bulkhead snapshot a s; bulkhead stop a").clean();
        lab.create("from", &format!("{flags} --from s"));
        assert_eq!(["before", "a", "after", "from"].map(reaches), [true, false, false, false]);
        lab.ask("restore before s").clean();
        assert!(!reaches("before"));
    });
}

#[test]
fn a_connection_wakes_an_idle_sandbox_and_a_fork_has_its_own_port() {
    each_lab(|lab| {
        let (first, second) = (free_port(), free_port());
        let get = |port| lab.outside(&format!("curl -s http://127.0.0.1:{port}/name")).stdout;
        lab.create("a", &format!("--publish {first}:8000 --idle 300ms"));
        lab.ask(&format!("fork a b --publish {second}:8000")).clean();
        assert!(lab.ask("fork a c").stderr.contains("c publishes no port"));
        for (name, port) in [("a", first), ("b", second)] {
            lab.sh(
                &format!("{name} -d"),
                &format!("cd; printf {name} >name; exec /usr/bin/python3 -m http.server"),
            )
            .clean();
            eventually("it serves", || get(port) == name);
        }
        eventually("it is idle", || lab.state("a") == "idle");
        assert_eq!(get(first), "a");
    });
}
