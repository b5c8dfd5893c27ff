//! Pods that are killed, or that stand still for a while.

use std::thread;

use rustix::process::Signal;
use serde_json::json;

use super::start;
use crate::rig::soon;
use crate::support::{Host, Ran};

#[test]
fn a_paused_sandbox_resumes_on_one_other_pod_and_a_running_one_waits_for_its_own() {
    let mut fleet = start("--allow a.test --allow b.test", 3);
    // Every pod has this variable.
    let client = fleet.client("acme --secret AWS_ACCESS_KEY_ID@a.test");
    let wish = json!({"env": {"WORD": "a-variable"}, "metadata": {"k": "v"}, "pids": 99});
    let [paused, unasked, running] =
        [wish, json!({}), json!({})].map(|it| fleet.marked(0, &client, it));
    // It takes several parts, and long enough for two pods to be fetching it at once.
    let sum =
        paused.sh("head -c 17M /dev/urandom >/workspace/big; chmod 751 mark; cksum /workspace/big");
    let pass = paused.get("/ports/80").ok()["token"].clone();
    paused.act("pause");
    unasked.store();
    running.store();
    running.act("resume");

    // Changes to one that is stored are stored too.
    let changes =
        json!({"allow": ["beyond.test"], "deny": ["x.a.test"], "remove_allow": ["b.test"]});
    let rules = paused.by(&fleet.operator(0)).post("/rules", changes).ok();
    paused.post("/timeout", json!({"timeout_ms": 7_200_000})).ok();
    soon("it is stored again", || {
        paused.get("").ok()["stored"] == true
            && fleet.objects(&format!("sandboxes/{}", paused.id())).len() == 2
    });
    for key in fleet.objects("sandboxes/").iter().filter(|it| it.ends_with(".passport")) {
        assert!(!String::from_utf8_lossy(&fleet.object(key)).contains("a-variable"));
    }
    let (before, order) = (paused.get("").ok(), client.listed());
    let used = paused.get("/usage").ok()["wall_seconds"].as_f64().unwrap();

    fleet.bucket().relay.cut();
    fleet.pods[0].kill();
    let ways = [1, 2].map(|at| fleet.via(at, &paused));
    for (at, way) in (1..).zip(&ways) {
        fleet.until(at, 0, "down");
        way.get("").fails(503, "no pod has taken it up");
    }
    fleet.bucket().relay.mend();
    let [first, second] = thread::scope(|scope| {
        ways.each_ref().map(|way| scope.spawn(|| way.get("").ok())).map(|it| it.join().unwrap())
    });
    assert_eq!((&first, &first["state"], &first["moves"]), (&second, &json!("paused"), &json!(1)));
    assert_eq!(fleet.count(1, "adopted", &paused) + fleet.count(2, "adopted", &paused), 1);
    for field in ["id", "tenant", "metadata", "created_ms"] {
        assert_eq!(first[field], before[field]);
    }
    assert_eq!((&first["grants"]["pids"], ways[0].get("/rules").ok()), (&json!(99), rules));
    assert!((ways[0].get("/usage").ok()["wall_seconds"].as_f64().unwrap() - used).abs() < 1e-6);

    let resumed = ways[0].act("resume");
    assert!(
        resumed["expires_ms"].as_i64().unwrap() - before["created_ms"].as_i64().unwrap()
            > 7_200_000
    );
    assert_eq!(
        ways[1].sh("cksum /workspace/big; stat -c %a mark; echo $WORD"),
        format!("{sum}\n751\na-variable")
    );
    let handle = ways[1].sh("echo $AWS_ACCESS_KEY_ID");
    assert!(!handle.is_empty() && handle != fleet.bucket().variables()[0].1);
    assert_eq!(ways[1].get("/ports/80").ok()["token"], pass);

    soon("the list is whole", || fleet.via(1, &client).listed().contains(&unasked.id().into()));
    fleet.via(1, &running).get("").fails(503, "pod_unavailable");
    fleet.via(1, &unasked).delete("").ok();
    soon("its claim and objects are gone", || !fleet.claims().contains(unasked.id()));
    assert_eq!(fleet.objects(&format!("sandboxes/{}", unasked.id())), [""; 0]);

    // The old pod discards both copies, also that of the one which has been removed.
    fleet.pods[0].spawn();
    fleet.settle();
    soon("it has only the one that ran", || {
        !fleet.copies(&paused).contains(&0) && fleet.copies(&unasked).is_empty()
    });
    fleet.via(0, &unasked).get("").fails(404, "no_sandbox");
    fleet.via(1, &running).has_its_mark();
    let rest: Vec<_> = order.into_iter().filter(|it| it != unasked.id()).collect();
    assert_eq!(fleet.via(0, &client).listed(), rest);
}

#[test]
fn a_pod_that_was_frozen_does_not_run_what_another_has_adopted() {
    let fleet = start("", 2);
    let client = fleet.client("acme");
    let [sandbox, woken, removed] =
        [false, true, false].map(|it| fleet.marked(0, &client, json!({"auto_resume": it})));
    [&sandbox, &woken, &removed].iter().for_each(|it| it.store());

    // It will hear of nothing by itself.
    fleet.pods[0].link.relay.cut();
    fleet.pods[0].signal(Signal::STOP);
    fleet.until(1, 0, "down");
    fleet.via(1, &sandbox).act("resume");
    fleet.via(1, &sandbox).sh("echo new >>mark");
    fleet.via(1, &woken).has_its_mark();
    fleet.via(1, &removed).delete("").ok();
    fleet.pods[0].signal(Signal::CONT);

    let e2b = format!("/sandboxes/{}/connect", sandbox.id());
    sandbox.post("/resume", json!({})).fails(503, "another pod may have it");
    client.post(&e2b, json!({})).fails(503, "another pod may have it");
    woken.post("/commands", json!({"command": "true"})).fails(503, "another pod may have it");
    assert_eq!(fleet.copies(&sandbox), [0, 1]);

    fleet.pods[0].link.relay.mend();
    assert_eq!(sandbox.patiently("resume")["pod"], "fleet-1");
    assert!(sandbox.sh("cat mark").ends_with("new"));
    soon("the removed one is gone", || removed.post("/resume", json!({})).status == 404);
    soon("the old copies are gone", || {
        fleet.copies(&woken) == [1] && fleet.copies(&sandbox) == [1]
    });
    assert_eq!(fleet.pods[0].logged("resumed"), Vec::<serde_json::Value>::new());
}

#[test]
fn a_snapshot_and_a_closed_log_outlive_their_pod() {
    let mut fleet = start("", 2);
    let client = fleet.client("acme");
    let sandbox = fleet.marked(0, &client, json!({}));
    sandbox.post("/snapshots", json!({"name": "kept"})).ok();
    let open = fleet.marked(0, &client, json!({}));
    sandbox.delete("").ok();
    soon("its log is stored", || fleet.count(0, "audit_stored", &sandbox) == 1);
    let key = fleet.pods[0].ask("audit key").ok().to_owned();
    fleet.pods[0].kill();

    let made = fleet.via(1, &client).create(json!({"snapshot": "kept"}));
    assert_eq!(made.sh("cat mark"), sandbox.id());

    assert_eq!(fleet.objects(&format!("audit/{}", open.id())), [""; 0]);
    let [log] = &fleet.objects(&format!("audit/{}/{key}/", sandbox.id()))[..] else {
        panic!("no log")
    };
    let (elsewhere, text) = (Host::new(), String::from_utf8(fleet.object(log)).unwrap());
    let verify = |text: &str| {
        let file = elsewhere.write(log.rsplit('/').next().unwrap(), text);
        Ran::of(elsewhere.bulkhead(&format!("audit verify --json --key {key}")).arg(file))
    };
    assert!(verify(&text).ok().contains(r#""closed""#));
    assert_eq!(verify(&text.replace(">mark", ">dark")).code, 1);
}
