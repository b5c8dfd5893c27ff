//! Registries: formats, logins, TLS, and all that can go wrong on the way.

use std::fs;

use crate::shop::{IS_APP, Shop, stock};
use crate::support::screen::Screen;
use crate::support::{Host, Running, each_caller, eventually};

const LOGIN: &str = "bWU6bWFkZS11cCBwYXNzOndvcmQ=";

#[test]
fn run_pulls_what_is_not_stored_and_only_then() {
    let shop = Shop::serving("faults");
    each_caller(|host| {
        let first = shop.sh(host, "$RUN --image $FAULTS/none/app");
        assert_eq!(first.ok(), "tool first default");
        assert!(first.stderr.contains("fetching 3 layers"), "{}", first.stderr);
        assert_eq!(first.stderr.matches("stored layer").count(), 3);
        shop.seen();
        shop.sh(host, &format!("$RUN --image $FAULTS/none/app:latest {IS_APP}")).clean();
        assert_eq!(shop.seen(), "");

        let shared = shop.sh(host, "bulkhead image pull localhost:${REGISTRY#*:}/base");
        assert!(shared.stderr.contains("every layer is stored already"), "{shared:?}");
        assert_eq!(stock(host), [2, 3, 0, 0]);
        shop.sh(host, "$RUN --image $REGISTRY/app:absent")
            .refused("404 Not Found (manifest unknown)");
    });
}

#[test]
fn dockers_format_zstd_and_indexes_give_the_same_image() {
    let shop = Shop::serving("");
    shop.run(
        r#"umoci config --image oci:base --tag foreign --architecture s390x
        skopeo copy -q --dest-compress-format zstd oci:oci:app oci:zstd:app
        grep -rq tar+zstd zstd/blobs
        python3 - <<END
import hashlib, json
top = json.load(open("oci/index.json"))
by_tag = {it.pop("annotations").popitem()[1]: it for it in json.load(open("oci/index.json"))["manifests"]}
def on(tag, architecture):
    return by_tag[tag] | {"platform": {"os": "linux", "architecture": architecture}}
for tag, images in [("multi", [on("foreign", "s390x"), on("app", "$(dpkg --print-architecture)")]), ("far", [on("foreign", "s390x")])]:
    kind = "application/vnd.oci.image.index.v1+json"
    text = json.dumps({"schemaVersion": 2, "mediaType": kind, "manifests": images}).encode()
    digest = hashlib.sha256(text).hexdigest()
    open("oci/blobs/sha256/" + digest, "wb").write(text)
    top["manifests"].append({"mediaType": kind, "digest": "sha256:" + digest, "size": len(text),
        "annotations": {"org.opencontainers.image.ref.name": tag}})
json.dump(top, open("oci/index.json", "w"))
END"#,
    );
    let forms = [
        ("--format v2s2 oci:oci:app", "docker"),
        ("--preserve-digests oci:zstd:app", "zstd"),
        ("--all oci:oci:multi", "index"),
        ("--all --format v2s2 oci:oci:multi", "list"),
    ];
    for (source, name) in forms {
        shop.push(source, name);
        shop.sh(&Host::new(), &format!("$RUN --image $REGISTRY/{name} {IS_APP}")).ok();
    }
    shop.push("--all oci:oci:far", "far");
    shop.push("oci:oci:foreign", "foreign");
    let host = Host::new();
    shop.sh(&host, "bulkhead image pull $REGISTRY/far").refused("only for [linux/s390x]");
    shop.sh(&host, "bulkhead image pull $REGISTRY/foreign").refused("it is for linux/s390x");
    assert_eq!(shop.import(&host, "multi"), shop.import(&host, "app"));
}

#[test]
fn a_digest_pins_an_image_while_its_tag_moves() {
    let (shop, host) = (Shop::serving("faults"), Host::new());
    let digest =
        shop.run("skopeo inspect --tls-verify=false -f '{{.Digest}}' docker://$REGISTRY/app");
    let old = shop.sh(&host, "bulkhead image pull $REGISTRY/app").ok().to_owned();
    assert_eq!(shop.listed(&host)[0]["digest"], *digest);
    shop.sh(&host, &format!("$RUN --image $REGISTRY/app@{digest} {IS_APP}")).clean();

    shop.push("oci:oci:base", "app");
    assert_ne!(shop.sh(&host, "bulkhead image pull $REGISTRY/app").ok(), old);
    assert_eq!(stock(&host), [1, 1, 0, 0], "the old image is collected");
    let pull = |name: &str| shop.sh(&host, &format!("bulkhead image pull {name}@{digest}"));
    pull("$FAULTS/forged/app").refused("damaged or forged");
    assert_eq!(pull("$REGISTRY/app:latest").ok(), old);
}

#[test]
fn logins_come_from_dockers_configuration_and_helpers() {
    let shop = Shop::serving("token basic");
    let address = |server: &str| shop.run(&format!("echo ${server}"));
    let (token, basic) = (address("TOKEN"), address("BASIC"));
    each_caller(|host| {
        let pull = |name: &str, config: String| {
            host.write("../home/.docker/config.json", config);
            let ran = shop.sh(host, &format!("PATH=$PATH:$HOME/bin bulkhead image pull {name}"));
            assert!(!ran.stderr.contains("made-up") && !ran.stderr.contains(LOGIN), "{ran:?}");
            ran
        };
        let auths = |key: &str, entry: &str| format!(r#"{{"auths": {{"{key}": {{{entry}}}}}}}"#);
        let right = format!(r#""auth": "{LOGIN}""#);
        pull("$TOKEN/base", String::new()).ok();
        for registry in [&token, &basic] {
            let app = format!("{registry}/app");
            pull(&app, auths("other.test", &right)).refused("it needs a login; run `docker login");
            let wrong = r#""username": "me", "password": "made-up""#;
            pull(&app, auths(registry, wrong)).refused("your stored login is not enough");
            pull(&app, auths(registry, &right)).ok();
        }
        pull(
            "$TOKEN/app",
            format!("\u{feff}{}\r\n", auths(&format!("http://{token}/v2/"), &right)),
        )
        .ok();
        pull("$TOKEN/app", auths(&token, r#""identitytoken": "made-up-refresh""#)).ok();
        pull("$TOKEN/app", r#"{"auths": "made-up"}"#.into()).refused("config.json is malformed");

        let helper = format!(
            "#!/bin/sh\n[ \"$1 $(cat)\" = 'get {token}' ] || \
             {{ echo credentials not found in native keychain; exit 1; }}\n\
             echo '{{\"Username\": \"me\", \"Secret\": \"made-up pass:word\"}}'"
        );
        host.write("../home/bin/docker-credential-own", &helper);
        let store = |name: &str| format!(r#"{{"credsStore": "{name}"}}"#);
        pull("$TOKEN/app", store("own")).ok();
        pull("$BASIC/app", store("own")).refused("it needs a login");
        pull(
            "$TOKEN/app",
            format!(r#"{{"credsStore": "no", "credHelpers": {{"{token}": "own"}}}}"#),
        )
        .ok();

        // An earlier sandbox could have written this one.
        host.write("bin/docker-credential-planted", &helper);
        pull("$TOKEN/app", store("planted")).refused("not on your PATH");
        let run = "bulkhead image rm $TOKEN/app; PATH=$PWD/bin:$PATH $RUN --image $TOKEN/app";
        shop.sh(host, run).refused("not on your PATH");
        shop.sh(host, &format!("{run} --workspace-mode none")).ok();
    });
}

#[test]
fn tls_is_verified_directly_and_through_a_proxy() {
    let (shop, host) = (Shop::serving("secure proxy"), Host::new());
    shop.sh(&host, "bulkhead image pull $SECURE/app").refused("no trusted authority");
    shop.sh(&host, "$RUN --ca $SHOP/ca.pem --image $SECURE/app").ok();
    shop.sh(&host, "SSL_CERT_FILE=$SHOP/ca.pem bulkhead image pull $SECURE/app").ok();
    let dockers = "d=~/.config/docker/certs.d/$SECURE; mkdir -p $d; cp $SHOP/ca.pem $d/ca.crt";
    shop.sh(&host, &format!("{dockers}; bulkhead image pull $SECURE/app")).ok();

    let through = |login: &str, name: &str| {
        let pull = format!("bulkhead image pull --ca $SHOP/ca.pem {name}/base");
        shop.sh(&host, &format!("HTTPS_PROXY=http://{login}@$PROXY {pull}"))
    };
    through("me:wrong", "registry.test").refused("407");
    through("me:p%40ss", "other.test").refused("it is for another name");
    through("me:p%40ss", "registry.test").ok();
    assert!(shop.seen().contains("CONNECT registry.test:443"));
}

#[test]
fn a_pull_retries_resumes_and_verifies() {
    let shop = Shop::serving("faults other");
    let pull = |fault: &str| {
        let host = Host::new();
        let config =
            format!(r#"{{"auths": {{"{}": {{"auth": "{LOGIN}"}}}}}}"#, shop.run("echo $FAULTS"));
        host.write("../home/.docker/config.json", config);
        shop.seen();
        (shop.sh(&host, &format!("$RUN --image $FAULTS/{fault}/app {IS_APP}")), stock(&host))
    };
    for fault in ["busy", "whole", "cut"] {
        let (ran, stock) = pull(fault);
        assert!(ran.ok().is_empty() && ran.stderr.contains("trying again"), "{ran:?}");
        assert_eq!(stock, [1, 3, 0, 0]);
    }
    assert_eq!(shop.seen().matches("cut blobs bytes=").count(), 2, "both large layers resume");

    pull("away").0.ok();
    let seen = shop.seen();
    assert!(seen.contains("away blobs - Basic") && seen.contains("cdn blobs - -"), "{seen}");
    assert!(!seen.contains("cdn blobs - Basic"), "the login followed a redirect");

    let (damaged, stock) = pull("damaged");
    damaged.refused("damaged or forged");
    assert_eq!((stock[0], stock[3]), (0, 0));
    pull("loop").0.refused("redirects more than 10 times");
    pull("rude").0.refused(r"(\u{1b}[2Jgone\n)");
}

#[test]
fn the_next_pull_resumes_a_killed_one_even_if_its_part_is_damaged() {
    let shop = Shop::serving("faults");
    for damage in [false, true] {
        let host = Host::new();
        let pull = "exec bulkhead image pull $FAULTS/stall/base 2>&1";
        let stalled = Running::of(&mut shop.command(&host, pull));
        let part = || {
            let entry = fs::read_dir(host.path("../state/images/downloads")).ok()?.next()?.ok()?;
            (entry.metadata().ok()?.len() > 100_000).then(|| entry.path())
        };
        eventually("a part has arrived", || part().is_some());
        drop(stalled);
        if damage {
            fs::write(part().unwrap(), [0; 1000]).unwrap();
        }
        shop.seen();
        assert_eq!(shop.sh(&host, "$RUN --image $FAULTS/none/base -- echo whole").ok(), "whole");
        let seen = shop.seen();
        assert_eq!(seen.matches("blobs bytes=").count(), 1, "{seen}");
        assert_eq!(seen.matches("blobs - ").count(), 1 + usize::from(damage), "{seen}");
    }
}

#[test]
fn pulls_at_once_fetch_each_layer_once() {
    let shop = Shop::serving("faults");
    each_caller(|host| {
        shop.seen();
        let script = "for name in app base app base app app; do \
            $RUN --image $FAULTS/none/$name --entrypoint= -- echo ran & done; wait";
        assert_eq!(shop.sh(host, script).ok().matches("ran").count(), 6);
        let seen = shop.seen();
        let configurations = seen.matches("manifests").count();
        assert_eq!(seen.matches("blobs").count() - configurations, 3, "{seen}");
        assert_eq!(stock(host), [2, 3, 0, 0]);
    });
}

#[test]
fn a_terminal_shows_how_much_has_arrived() {
    let (shop, host) = (Shop::serving(""), Host::new());
    let mut screen = Screen::new(&host);
    let shown = screen.enter(&format!("bulkhead image pull {}/app", shop.run("echo $REGISTRY")));
    assert!(shown.contains("(100%)") && shown.contains("sha256:"), "{shown}");
}
