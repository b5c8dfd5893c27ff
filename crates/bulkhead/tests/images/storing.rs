//! The store: sharing, collection, kills and a full disk.

use std::thread;
use std::time::Instant;

use bulkhead_runtime::Home;

use crate::shop::{IS_APP, Shop, stock};
use crate::support::lab::each_lab;
use crate::support::{Host, Running, each_caller};

#[test]
fn layers_are_stored_once_and_go_with_their_last_image() {
    let shop = Shop::with("");
    each_caller(|host| {
        assert!(shop.listed(host).is_empty());
        let (app, base) = (shop.import(host, "app"), shop.import(host, "base"));
        shop.sh(host, "bulkhead image import $SHOP/oci second --select app").clean();
        assert_eq!(stock(host), [2, 3, 0, 0]);
        let copies = "stat -c %i ../state/images/images/*/root/bin/busybox | uniq -c | wc -l";
        assert_eq!(host.outside(copies).clean(), "1");
        let listed = shop.listed(host);
        let column =
            |key: &str| listed.iter().map(|it| it[key].as_str().unwrap()).collect::<Vec<_>>();
        assert_eq!(column("name"), ["app:latest", "base:latest", "second:latest"]);
        assert_eq!(column("id"), [&app, &base, &app]);
        assert!(shop.sh(host, "bulkhead image ls").clean().contains(&base[7..19]));

        shop.sh(host, &format!("bulkhead image rm base app && $RUN --image second {IS_APP}"))
            .clean();
        assert_eq!(stock(host), [1, 3, 0, 0]);
        shop.sh(host, "bulkhead image rm app").refused("no image is named `app`");
        shop.sh(host, &format!("bulkhead image rm {app}")).clean();
        assert_eq!(stock(host), [0; 4]);
        shop.sh(host, &format!("$RUN --image {app}")).refused("no stored image has the id");
    });
}

#[test]
fn a_running_sandbox_keeps_its_image() {
    let shop = Shop::with("");
    each_caller(|host| {
        shop.import(host, "app");
        let run = "exec $RUN --image app --entrypoint sh -- -c 'echo up; read go; cat b; ls /opt/old' 2>../log";
        let mut running = Running::of(&mut shop.command(host, run));
        assert_eq!(running.line(), "up");
        shop.sh(host, "bulkhead image rm app && bulkhead image prune").clean();
        running.send("go");
        assert_eq!([running.line(), running.line()], ["one", "b"]);
        assert_eq!(running.wait(), Some(0));
        shop.sh(host, "bulkhead image prune").clean();
        assert_eq!(stock(host), [0; 4]);
    });
}

#[test]
fn a_hold_keeps_an_image_until_it_is_released() {
    let (shop, host) = (Shop::with(""), Host::new());
    let (id, store) = (shop.import(&host, "app"), Home::at(host.path("../state")).images());
    store.hold("box", &store.find("app").unwrap().unwrap()).unwrap();
    shop.sh(&host, "bulkhead image import $SHOP/oci app --select base && bulkhead image prune")
        .clean();
    shop.sh(&host, &format!("$RUN --image {id} {IS_APP}")).clean();
    let held = shop.listed(&host).pop().unwrap();
    assert!(held["name"].is_null() && held["id"] == *id && held["held_by"][0] == "box", "{held}");
    store.release("box").unwrap();
    // Another test's fork may have had a copy of our lock for a moment.
    shop.sh(&host, "bulkhead image prune").clean();
    assert_eq!(stock(&host), [1, 1, 0, 0]);
}

#[test]
fn long_lived_sandboxes_and_their_forks_keep_their_image() {
    let shop = Shop::serving("");
    each_lab(|lab| {
        lab.write("notes", "old\n");
        let create = "bulkhead create --name one --cpus none --workspace-mode review";
        shop.sh(lab, &format!("{create} --image $REGISTRY/app")).ok();
        let first = format!(
            "echo kept > ~/a; echo kept > /var/tmp/a; echo new > {}; tool $PWD",
            lab.path("notes").display()
        );
        assert_eq!(lab.sh("one", &first).clean(), "tool /app", "exec has no entry point");
        lab.sh("one", "touch /app/new").fails("Read-only file system");
        assert!(lab.ask("diff one").ok().contains("+new"));

        shop.sh(lab, "bulkhead image rm $REGISTRY/app").clean();
        lab.ask("fork one two").ok();
        assert_eq!(shop.listed(lab)[0]["held_by"], serde_json::json!(["one", "two"]));
        lab.ask("discard one").ok();
        lab.ask("rm one").ok();
        lab.ask("stop two").ok();
        lab.ask("image prune").clean();
        assert_eq!(lab.sh("two", "cat ~/a /var/tmp/a b").clean(), "kept\nkept\none");
        lab.ask("discard two").ok();
        lab.ask("rm two").ok();
        assert_eq!(stock(lab), [0; 4]);
    });
}

#[test]
fn a_kill_at_any_moment_loses_nothing_stored() {
    let shop = Shop::serving("");
    shop.run(
        "edit app many 'mkdir many; cd many; seq 1500 | xargs touch; seq 300000 > large'
         skopeo copy -q oci:oci:many docker-archive:many.tar",
    );
    shop.push("oci:oci:many", "many");
    let fill = "mkdir /many; cd /many; seq 1500 | xargs touch; seq 300000 > large";
    let import = "bulkhead image import $SHOP/many.tar $REGISTRY/many";
    let remove = "bulkhead image rm $REGISTRY/many";
    let build = format!("bulkhead image build $REGISTRY/many --from app --run '{fill}'");
    let whole = "$RUN --image $REGISTRY/many --entrypoint sh -- -c \
        'echo $(ls /many | wc -l) $(tail -1 /many/large)'";
    each_caller(|host| {
        let mut seed = 0x2545_f491 ^ host.uid();
        shop.import(host, "app");
        for action in ["bulkhead image pull $REGISTRY/many", import, &build, remove] {
            let prepare = || shop.sh(host, if action == remove { import } else { remove });
            prepare();
            let began = Instant::now();
            shop.sh(host, action).ok();
            let length = began.elapsed();
            for fifth in 0..5 {
                prepare();
                seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
                let doomed = Running::of(&mut shop.command(host, &format!("exec {action} 2>&1")));
                thread::sleep(
                    length.mul_f64((f64::from(fifth) + f64::from(seed) / 2f64.powi(32)) / 5.0),
                );
                drop(doomed);
                shop.sh(host, &format!("$RUN --image app {IS_APP}")).clean();
                if shop.listed(host).len() == 2 {
                    assert_eq!(shop.sh(host, whole).clean(), "1501 300000", "{action}");
                }
            }
            prepare();
            shop.sh(host, action).ok();
        }
        shop.sh(host, "bulkhead image prune").clean();
        assert_eq!(stock(host), [1, 3, 0, 0]);
    });
}

#[test]
fn a_full_disk_is_named_and_harms_nothing() {
    let shop = Shop::serving("");
    shop.run(
        "edit base noisy 'head -c 9M /dev/urandom > large'; edit base plain 'head -c 9M /dev/zero > large'",
    );
    shop.push("oci:oci:noisy", "noisy");
    shop.push("oci:oci:plain", "plain");
    each_caller(|host| {
        let script = format!(
            r#"mkdir ../state; mount -t tmpfs -o size=7M small ../state
            bulkhead image pull $REGISTRY/app >/dev/null 2>&1
            full() {{ bulkhead image "$@" 2>&1 | grep -c 'the disk is full.*image prune'; }}
            full pull $REGISTRY/noisy; full pull $REGISTRY/plain; full import $SHOP/oci a:noisy
            full build a --from $REGISTRY/app --run 'head -c 2000000 /dev/zero > /large'
            ls ../state/images/downloads ../state/images/tmp | grep -vc -e : -e '^$'
            cat /dev/zero > ../state/filler 2>/dev/null
            full import $SHOP/oci a:base; $RUN --image $REGISTRY/app {IS_APP} && echo whole
            bulkhead image rm $REGISTRY/app && bulkhead image import $SHOP/oci a:base | cut -c-6"#
        );
        host.write("../script", script);
        let flags = if host.uid() == 0 { "-m" } else { "-Urm" };
        let ran = shop.sh(host, &format!("unshare {flags} bash ../script"));
        assert_eq!(ran.ok().replace('\n', " "), "1 1 1 1 0 1 whole sha256", "{}", ran.stderr);
    });
}

#[test]
fn the_stored_format_keeps_opening_and_a_newer_one_is_refused() {
    let (shop, host) = (Shop::empty(), Host::new());
    let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/images-v1");
    shop.sh(&host, &format!("mkdir ../state; cp -r {stored} ../state/images")).clean();
    let busybox = "--mount /bin/busybox:/sh -- /sh -c";
    let read = |name: &str| shop.sh(&host, &format!("$RUN --image {name} {busybox} 'cat /a/*'"));
    assert_eq!(read("old").clean(), "two\ntwo\ntwo");
    // A build makes its tree anew, from the layers.
    shop.sh(&host, &format!("bulkhead image build new --from old {busybox} 'echo 3 > /a/z'"))
        .clean();
    assert_eq!(read("new").clean(), "two\ntwo\ntwo\n3");
    assert_eq!(shop.listed(&host)[1]["held_by"][0], "box");

    host.write("../state/images/version", "2\n");
    for words in ["image ls", "image rm old", "image prune", "run --image old -- true"] {
        shop.sh(&host, &format!("bulkhead {words}")).refused("of format `2`");
    }
}
