//! `stored/home-v1` is the rest of what an earlier release kept for its user. It is never rewritten.

use bulkhead_plan::Plan;
use serde_json::Value;

use crate::support::Host;
use crate::support::lab::Lab;

const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/home-v1");
const TIED: &str = "mcp-eqir3efope";

fn installed(host: &Host) -> Lab<'_> {
    // Git keeps no empty folder.
    let layers = "state/store/layers/{37896454ab794a8c,21948ff0338f8e1b}/{files,work}";
    host.outside(&format!("cd ..; cp -r {STORED}/state .; mkdir -p {layers}")).clean();
    Lab(host)
}

/// Whether all of `old` is in `new`, which may have gained fields.
fn is_kept(old: &Value, new: &Value) -> bool {
    match (old, new) {
        (Value::Object(old), _) => old.iter().all(|(name, old)| is_kept(old, &new[name])),
        (Value::Array(old), Value::Array(new)) => {
            old.len() == new.len() && old.iter().zip(new).all(|(old, new)| is_kept(old, new))
        }
        _ => old == new,
    }
}

#[test]
fn a_sandbox_keeps_its_grants_its_log_and_the_mark_of_a_private_host() {
    let host = Host::new();
    let lab = installed(&host);
    // A field that was renamed would fall back to its default in silence.
    for name in ["full", TIED] {
        let record = lab.read(&format!("../state/store/sandboxes/{name}/sandbox.json"));
        let stored = serde_json::from_str::<Value>(&record).unwrap()["plan"].take();
        let plan: Plan = serde_json::from_value(stored.clone()).unwrap();
        assert!(is_kept(&stored, &serde_json::to_value(&plan).unwrap()), "{plan:?}");
    }
    assert_eq!(lab.ask("logs full").clean(), "logged");
    let look = r#"cat ~/file; [ -d /doc ] && [ "$TOKEN" ] && [ "${TOKEN#made-up}" = "$TOKEN" ]"#;
    assert_eq!(lab.sh("full", look).ok(), "kept");
    lab.ask("snapshot full s").ok();
    assert!(lab.read("../state/store/snapshots/s.json").contains(r#""private":true"#));
}

#[test]
fn an_archive_keeps_its_links_and_what_it_deleted() {
    let host = Host::new();
    let lab = Lab(&host);
    ["gone", "folder/old"].iter().for_each(|name| _ = lab.write(name, "old\n"));
    lab.ask(&format!("snapshots import {STORED}/kinds.tgz s")).clean();
    lab.create("a", "--from s --workspace-mode review");
    let look = "find . -type f; cd; ./link; readlink link; stat -c %h twin";
    assert_eq!(lab.sh("a", look).clean(), "./folder/new\nran\ntool\n2");
    let changes = lab.outside("bulkhead diff a --name-status | cut -f1,2");
    assert_eq!(changes.ok(), "A\tfolder/new\nD\tfolder/old\nD\tgone");
}

#[test]
fn an_agent_keeps_its_identity_and_a_later_secret_is_refused() {
    let host = Host::new();
    let lab = installed(&host);
    let json = |text: &str| serde_json::from_str::<Value>(text).unwrap();
    let before = json(&lab.read(&format!("{STORED}/identity-of-agent.json")));
    assert!(is_kept(&before, &json(lab.ask("browser identity agent").clean())));
    lab.outside(r#"sed -i 's/"version":1/"version":2/' ../state/browser/identity.json"#).clean();
    lab.ask("browser identity agent").refused("a newer Bulkhead");
}

#[test]
fn a_policy_stays_trusted_until_it_changes_and_a_later_record_is_refused() {
    let host = Host::new();
    let lab = installed(&host);
    // A record is bound to its policy's path.
    let ask =
        || lab.outside("unshare -rm sh -c 'mount --bind . /mnt; cd /mnt; bulkhead policy show'");
    for (allowed, standing) in [("a.test", "(trusted)"), ("b.test", "(changed")] {
        lab.write("bulkhead.toml", format!("[network]\nallow = [\"{allowed}\"]\n"));
        assert!(ask().ok().contains(standing));
    }
    lab.outside(r#"sed -i 's/"version":1/"version":2/' ../state/trust/*"#).clean();
    ask().refused("a newer Bulkhead");
}

#[test]
fn a_tether_ends_its_sandbox_and_one_of_a_later_version_is_left_alone() {
    let host = Host::new();
    let lab = installed(&host);
    let serve = |from: u8, to: u8| {
        lab.outside(&format!("cd ../state/tethers; mv -T {from} {to}")).clean();
        lab.ask("mcp --cpus none --workspace-mode none").ok();
    };
    serve(1, 2);
    assert_eq!(lab.state(TIED), "stopped");
    serve(2, 1);
    assert_eq!([lab.state(TIED), lab.state("full")], ["", "stopped"]);
}

#[test]
fn a_cache_that_cannot_be_read_is_made_again() {
    let host = Host::new();
    let lab = Lab(&host);
    lab.create("a", "--workspace-mode none");
    // With a process inside, a snapshot is a copy, and notes what it held.
    lab.sh("a", "echo one >~/file").clean();
    lab.ask("exec -d a -- sleep 600").ok();
    lab.ask("snapshot a first").ok();
    let spoil = r"sed -i '1s/^/\xff\xff/' ../state/store/layers/*/last-copy.1";
    lab.outside(spoil).clean();
    lab.sh("a", "echo two >>~/file").clean();
    lab.ask("snapshot a second").ok();
    lab.create("b", "--from second --workspace-mode none");
    assert_eq!(lab.sh("b", "cat ~/file").clean(), "one\ntwo");
}
