//! Tokens, quotas, policy and secrets are the fleet's.

use std::thread;

use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::rig::{Fleet, soon};
use crate::server::Client;
use crate::support::{Host, Ran};

#[test]
fn a_revocation_reaches_every_pod_and_cuts_streams_between_them() {
    let fleet = Fleet::start("");
    let (client, spare) = (fleet.client("one --tenant acme"), fleet.client("two --tenant acme"));
    let sandbox = fleet.create_on(2, &client, json!({}));
    let (_, mut stream) = sandbox.start(json!({"command": "sleep 999"}));
    fleet.pods[1].ask("token create one").refused("there is a token one already");
    let stored = fleet.release.kubectl("get secret fleet-state -o jsonpath={.data.tokens}");
    let stored = crate::server::data(&json!({"data": stored.ok()}));
    assert!(stored.contains("acme") && !stored.contains(&client.key["e2b_".len()..]));

    // The command returns once every pod has confirmed it.
    fleet.pods[1].ask("token revoke one").clean();
    for at in 0..3 {
        fleet.via(at, &client).get("/v1/me").fails(401, "revoked");
        fleet.via(at, &sandbox).get("").fails(401, "revoked");
        fleet.via(at, &sandbox.by(&spare)).get("").ok();
    }
    assert!(stream.is_cut());
    let listed: Value = serde_json::from_str(fleet.pods[2].ask("token ls --json").ok()).unwrap();
    assert_eq!([&listed["tokens"][1]["name"], &listed["tokens"][1]["state"]], ["one", "revoked"]);

    // A pod that cannot reach the API server hears of it from the others.
    fleet.pods[2].link.relay.cut();
    fleet.via(2, &spare).get("/v1/me").ok();
    let revoked = fleet.pods[0].ask("token revoke two");
    assert!(revoked.code == 0 && revoked.stderr.contains("fleet-2 cannot confirm"), "{revoked:?}");
    soon("it is refused", || fleet.via(2, &spare).get("/v1/me").status == 401);
}

#[test]
fn quotas_hold_across_pods_also_for_calls_at_once() {
    let fleet = Fleet::start("--memory none");
    let client = fleet.client("acme --max-sandboxes 4");
    let create = |at: usize| fleet.via(at % 3, &client).post("/v1/sandboxes", json!({}));
    let answers: Vec<_> = thread::scope(|scope| {
        let calls: Vec<_> = (0..12).map(|at| scope.spawn(move || create(at))).collect();
        calls.into_iter().map(|it| it.join().unwrap()).collect()
    });
    let made = answers.iter().filter(|it| it.status == 201).count();
    assert!(made <= 4 && answers.iter().all(|it| matches!(it.status, 201 | 429)), "{answers:?}");
    (made..4).for_each(|at| _ = create(at).ok());
    (0..3).for_each(|at| create(at).fails(429, "may have 4 sandboxes"));
    client.at(&client.get("/v1/sandboxes").ok()["sandboxes"][0]).delete("").ok();
    create(1).ok();

    let spender = fleet.client("spender --max-cpu-time 1s");
    let (busy, idle) =
        (fleet.create_on(1, &spender, json!({})), fleet.create_on(2, &spender, json!({})));
    idle.sh("true");
    busy.sh("python3 -c 'import time\nwhile time.process_time() < 1.2: pass'");
    busy.get("/usage").ok();
    let run = || idle.post("/commands", json!({"command": "true"}));
    soon("the other pod has heard", || run().status == 429);
    run().fails(429, "1 seconds of CPU time");
}

#[test]
fn a_pod_with_another_policy_or_secret_stands_out() {
    let mut fleet = Fleet::of(Cluster::shared(), None, "", &[None]);
    for (host, value) in
        [("a.test", "one"), ("a.test", "one"), ("a.test", "two"), ("b.test", "one")]
    {
        let pod = fleet.add(Host::new(), &format!("--secret KEY@{host}"));
        pod.variables.push(("KEY", format!("value-{value}")));
        pod.spawn();
    }
    fleet.settle();
    let digests = [1, 2, 3, 4].map(|at| fleet.seen(0, at)["policy_digest"].clone());
    assert_eq!(digests.each_ref().map(|it| *it == digests[0]), [true, true, false, false]);
    fleet.client("acme").get("/v1/pods").fails(403, "--operator");
}

#[test]
fn a_stored_secret_opens_and_an_unreadable_one_admits_nobody() {
    let mut fleet = Fleet::of(Cluster::shared(), None, "", &[None]);
    let sample = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/fleet-v1");
    let patch = |fleet: &Fleet, words: &str| {
        _ = fleet.release.kubectl(&format!("patch secret fleet-state --type merge {words}")).ok();
    };
    let unready = |fleet: &Fleet, why: &str| {
        soon(why, || fleet.operator(0).get("/ready").text().contains(why));
        fleet.operator(0).get("/v1/me").fails(503, why);
        fleet.operator(0).get("/health").ok();
    };
    patch(&fleet, &format!("--patch-file {sample}/secret.json"));
    unready(&fleet, "the fleet's key has changed; restart this pod");
    fleet.pods[0].kill();
    fleet.pods[0].spawn();
    let keys = std::fs::read_to_string(format!("{sample}/keys.json")).unwrap();
    let keys: Value = serde_json::from_str(&keys).unwrap();
    let url = &fleet.pods[0].url;
    let client = |name: &str| Client { url: url.clone(), key: keys[name].as_str().unwrap().into() };
    soon("it is ready", || client("live").get("/ready").status == 200);
    let me = client("live").get("/v1/me").ok();
    assert_eq!(json!([me["tenant"], me["quotas"]["sandboxes"]]), json!(["acme", 7]));
    assert_eq!(me["ceiling"]["memory_bytes"], 64 << 20);
    client("revoked").get("/v1/me").fails(401, "revoked");
    // A pass that was signed with that key is still one: only its sandbox is missing.
    let pass = format!("X-Access-Token: {}", keys["pass"].as_str().unwrap());
    let mut read = client("live").curl("GET", "/files?path=a");
    assert!(Ran::of(read.args(["-H", &pass])).ok().contains("the sandbox was not found"));

    patch(&fleet, r#"-p {"stringData":{"version":"2"}}"#);
    unready(&fleet, "is version 2, and this Bulkhead reads version 1");
    fleet.pods[0].ask("token create more").refused("upgrade Bulkhead");
    patch(&fleet, r#"-p {"stringData":{"version":"1"}}"#);
    soon("the token works again", || client("live").get("/v1/me").status == 200);
    fleet.release.kubectl("delete secret fleet-state").ok();
    unready(&fleet, "is gone or empty");
    fleet.pods[0].ask("token ls").refused("the Helm chart makes it");
}

#[test]
fn bad_flags_name_their_fix() {
    let host = Host::new();
    for (words, fix) in [
        ("serve --store s3://a", "need --fleet NAME"),
        ("serve --fleet A_b", "lower-case letters"),
        ("serve --fleet a --pod a --peer-listen 8701", "--peer-listen 8701 is not ADDR:PORT"),
        ("serve --fleet a --pod a --ephemeral", "cannot be in a fleet"),
        ("serve --fleet a --pod a --peer-listen 127.0.0.1:0", "run in a pod, or set KUBECONFIG"),
        ("token ls --fleet a", "run in a pod, or set KUBECONFIG"),
    ] {
        Ran::of(&mut host.bulkhead(words)).refused(fix);
    }
}
