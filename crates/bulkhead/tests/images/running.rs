//! What a command finds inside an image.

use serde_json::Value;

use crate::shop::{IS_APP, Shop};
use crate::support::{Host, each_caller};

#[test]
fn the_images_settings_apply_by_dockers_rules() {
    let shop = Shop::with("umoci config --image oci:base --tag made --config.workingdir /srv/new");
    each_caller(|host| {
        let (app, base) = (shop.import(host, "app"), shop.import(host, "base"));
        let run =
            |image: &str, words: &str| shop.sh(host, &format!("$RUN --image {image} {words}"));
        run(&app, IS_APP).clean();
        assert_eq!(run("app", "").clean(), "tool first default");
        assert_eq!(run(&app[7..19], "-- given").clean(), "tool first given");
        assert_eq!(run(&app, "--entrypoint tool").clean(), "tool");
        let sh = |flags: &str, script: &str| {
            run(&app, &format!("{flags} --entrypoint sh -- -c '{script}'"))
        };
        let facts = sh("", "echo $PATH $GREETING $HOME $PWD $(id -u) $(whoami) $(stat -c %Y a)");
        assert_eq!(facts.clean(), "/root/tools:/bin a b=c /home/user /app 1000 user 1500000000");
        assert_eq!(sh("--env GREETING=own", "echo $GREETING").clean(), "own");

        let project = host.project.to_str().unwrap();
        assert_eq!(sh("--workdir .", "pwd").clean(), project);
        assert_eq!(run(&base, "-- pwd").clean(), project);
        assert_eq!(run(&base, "--workspace-mode none -- pwd").clean(), "/home/user");
        let made = shop.import(host, "made");
        assert_eq!(run(&made, "-- sh -c 'touch a && pwd'").clean(), "/srv/new");
        assert_eq!(run(&base, "-- python3").code, 127);

        host.write("../policy.toml", "image = 'app'\n");
        assert_eq!(shop.sh(host, "$RUN --policy ../policy.toml").clean(), "tool first default");
    });
}

#[test]
fn an_image_is_the_same_under_gvisor_and_in_a_microvm() {
    let (shop, host) = (Shop::with(""), Host::new());
    shop.import(&host, "app");
    for tier in ["gvisor", "microvm"].map(|tier| host.prepare(tier)) {
        let run = |words: &str| shop.sh(&host, &format!("$RUN {tier} --image app {words}"));
        run(IS_APP).clean();
        let script = "echo $GREETING $PWD $(id -u) $(cat /etc/os-release); ! echo x >/app/new";
        let facts = run(&format!("--entrypoint sh -- -c '{script}'"));
        assert_eq!(facts.ok(), "a b=c /app 1000 made-up", "{tier}");
    }
}

#[test]
fn the_root_is_the_images_read_only_with_every_layer_on() {
    let shop = Shop::with("");
    each_caller(|host| {
        shop.import(host, "app");
        host.write("../home/.cargo/bin/cargo", "#!/bin/sh\n");
        let sh = |script: &str| {
            let run = "PATH=~/.cargo/bin:$PATH $RUN --report ../report.json --image app";
            shop.sh(host, &format!("{run} --workdir . --entrypoint sh -- -c '{script}'"))
        };
        assert_eq!(
            sh("echo $(ls /)").clean(),
            "app bin dev etc home opt proc root run sys tmp var"
        );
        let etc = "gitconfig group hostname hosts mtab nsswitch.conf os-release passwd resolv.conf";
        assert_eq!(sh("echo $(ls /etc) $(cat /etc/os-release)").clean(), format!("{etc} made-up"));
        assert_eq!(
            sh("echo $(id -u www) $(hostname -i) $(ls -A ..)").clean(),
            "33 127.0.1.1 project"
        );
        for path in ["/new", "/app/a", "/app/new", "/etc/passwd", "/etc/new", "/var/lib/new"] {
            sh(&format!("echo x > {path}")).fails("Read-only file system");
        }
        sh("chmod 777 /app/a").fails("Read-only file system");
        sh("touch made ~/a /tmp/a /var/tmp/a /var/run/a /dev/shm/a").clean();
        assert!(host.path("made").exists());

        let layers = |report: Value| report["layers"].clone();
        let inside = layers(serde_json::from_str(&host.read("../report.json")).unwrap());
        assert_eq!(inside, layers(host.report("", "true").1));
    });
}

#[test]
fn grants_find_room_anywhere_in_an_image() {
    let shop = Shop::with(
        "edit base merged 'mkdir -p usr/lib/a run var/tmp home/user; mv bin usr; ln -s usr/bin bin
           ln -s lib usr/lib64; ln -s ../run var/run; touch home/user/theirs; echo top > file'",
    );
    each_caller(|host| {
        shop.import(host, "merged");
        host.write("../data/f", "granted");
        let run = |flags: &str, script: &str| {
            shop.sh(host, &format!("$RUN --image merged {flags} -- /bin/sh -ec '{script}'"))
        };
        let plain =
            run("", "touch ~/a /var/tmp/a; echo $(readlink /bin) $(cat /file) ~ $(ls /home/user)");
        assert_eq!(plain.clean(), "usr/bin top /run/home theirs");
        for folder in
            ["/opt/old", "/opt/new/deep", "/usr/lib64/new", "/bin/new", "/var/run/new", "/new"]
        {
            let ran = run(
                &format!("--mount ../data:{folder}"),
                &format!("test -d /usr/lib64/a; cat {folder}/f"),
            );
            assert_eq!(ran.clean(), "granted", "{folder}");
        }
        for file in ["/etc/os-release", "/etc/hosts", "/usr/bin/new", "/file"] {
            assert_eq!(
                run(&format!("--mount ../data/f:{file}"), &format!("cat {file}")).clean(),
                "granted"
            );
        }
    });
}

#[test]
fn an_image_of_one_static_program_runs() {
    let (shop, host) = (Shop::empty(), Host::new());
    shop.run(
        "umoci init --layout oci; new bare; edit bare bare 'cp /bin/busybox .'
         umoci config --image oci:bare --config.entrypoint /busybox --config.cmd whoami",
    );
    assert_eq!(
        shop.sh(&host, &format!("$RUN --image {}", shop.import(&host, "bare"))).clean(),
        "user"
    );
}

#[test]
fn code_runs_in_an_image_on_each_tier() {
    let bash = "cp --parents -L /bin/bash $(ldd /bin/bash | grep -o \"/[^ ]*\") .";
    let (shop, host) = (Shop::with(&format!("edit app bash '{bash}'")), Host::new());
    shop.import(&host, "bash");
    host.write("given", "input\n");
    for tier in ["--tier native".into(), host.prepare("gvisor"), host.prepare("microvm-warm")] {
        let code = "cat /etc/os-release; tool; cat given | tee made";
        let flags = format!("{tier} --image bash --cpus none --timeout 5m -i given --out out");
        let script =
            format!("bulkhead code -l bash {flags} -c '{code}' && cat out/made && rm -r out");
        assert_eq!(shop.sh(&host, &script).clean(), "made-up\ntool\ninput\ninput", "{tier}");
    }
}
