//! `image build`.

use crate::shop::{Shop, stock};
use crate::support::{each_caller, installed};

/// A package as awkward as real ones: other owners, set-id files, and a script that adds a user.
const MIRROR: &str = r#"
mkdir -p mirror/apt mirror/simple mirror/npm deb/DEBIAN deb/usr/bin deb/var/lib/awkward
printf 'Package: awkward\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: test\n' > deb/DEBIAN/control
printf '#!/bin/sh\necho awkward works\n' > deb/usr/bin/awkward
cat > deb/DEBIAN/postinst <<'END'
#!/bin/sh -e
useradd --system awkward
chown -R awkward:adm /var/lib/awkward
install -o awkward -g adm -m 2750 -d /var/log/awkward
su -s /bin/sh awkward -c 'echo set up > /var/lib/awkward/state'
update-alternatives --install /usr/bin/clumsy clumsy /usr/bin/awkward 1
END
chmod 755 deb/DEBIAN/postinst; chmod 4755 deb/usr/bin/awkward
echo 2.0 > debian-binary; tar -C deb/DEBIAN --owner 0 --group 0 -czf control.tar.gz .
tar -C deb --exclude DEBIAN --owner daemon:1 --group mail:8 -czf data.tar.gz .
ar rc mirror/apt/awkward.deb debian-binary control.tar.gz data.tar.gz
(cd mirror/apt; dpkg-scanpackages . > Packages 2>/dev/null)
mkdir mirror/simple/iniconfig; cp $WHEELS/iniconfig* mirror/simple/iniconfig
mkdir package; echo '{"name": "greet", "version": "1.0.0", "bin": "greet.js",
  "scripts": {"postinstall": "echo npm works > made"}}' > package/package.json
printf '#!/usr/bin/env node\nconsole.log(require("fs").readFileSync(__dirname + "/made", "utf8"))' > package/greet.js
tar -czf mirror/npm/greet.tgz package
echo '{"name": "greet", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": {"name": "greet",
  "version": "1.0.0", "bin": {"greet": "greet.js"}, "hasInstallScript": true,
  "dist": {"tarball": "https://mirror.test/npm/greet.tgz"}}}}' > mirror/npm/greet
ln $ROOTFS/* . 2>/dev/null || cp $ROOTFS/* .
"#;

#[test]
fn apt_pip_and_npm_install_into_debian_through_the_gateway() {
    let shop = Shop::empty().start("mirror");
    let (wheels, rootfs) = (installed("test-wheels"), installed("test-rootfs"));
    shop.run(&format!("WHEELS={}; ROOTFS={}{MIRROR}", wheels.display(), rootfs.display()));
    let network =
        "--allow mirror.test --resolve mirror.test:443=$MIRROR --ca $SHOP/ca.pem --inspect all";
    each_caller(|host| {
        host.write("requirements.txt", "iniconfig\n");
        host.write("sources.list", "deb [trusted=yes] https://mirror.test/apt ./\n");
        let build = format!(
            "bulkhead image import $SHOP/debian.tar debian && \
             bulkhead image build tools --from debian {network} --mount $SHOP/npm.tgz:/npm.tgz \
             --run 'cp sources.list /etc/apt; apt-get update && apt-get install -y awkward' \
             --run 'pip install --break-system-packages -i https://mirror.test/simple -r requirements.txt' \
             --run 'tar -C /opt -xf /npm.tgz; node /opt/package/bin/npm-cli.js install -g greet \
                    --registry https://mirror.test/npm --no-audit --no-update-notifier'"
        );
        let built = shop.sh(host, &build);
        assert!(built.ok().lines().all(|line| line.starts_with("sha256:")), "{built:?}");

        let sh = |flags: &str, script: &str| {
            shop.sh(host, &format!("$RUN --image tools {flags} -- sh -ec '{script}'"))
        };
        let used = "clumsy; cat /var/lib/awkward/state; id awkward >/dev/null; dpkg -V awkward; \
            python3 -c \"import iniconfig\"; id -u; greet";
        assert_eq!(sh("", used).clean(), "awkward works\nset up\n1000\nnpm works");
        sh("", "test ! -u /usr/bin/awkward; test ! -e /npm.tgz; test ! -e /etc/bulkhead").clean();
        sh("", "touch /usr/bin/more").fails("Read-only file system");

        let roots = "grep -c BEGIN /etc/ssl/certs/ca-certificates.crt";
        let count = |flags: &str| sh(flags, roots).clean().parse::<u32>().unwrap();
        assert_eq!(count(network), count("") + 2, "ours are added for a run, and were not saved");
        let fetch = "python3 -c \"import urllib.request as r; print(r.urlopen(\\\"https://mirror.test\\\").status)\"";
        assert_eq!(sh(network, fetch).clean(), "200");
        sh("", fetch).fails("--allow mirror.test");
    });
}

#[test]
fn a_build_saves_every_kind_of_change_as_one_layer() {
    let shop = Shop::with("");
    each_caller(|host| {
        shop.import(host, "app");
        let steps = "--run 'test $(id -u)$PWD$MODE = 0/srvfast; echo two > /app/a; rm /etc/os-release
            mv /opt/old /opt/new; rm -r /var/lib; echo file > /var/lib; touch /tmp/a /gone' \
            --run 'rm /gone; mkdir closed; echo in > closed/f; chmod 444 closed/f; echo on >> closed/f
            ln closed/f hard; ln -s $(printf %0200d 0) soft; mkfifo pipe; chmod 0 closed/f closed
            echo same size > /app/c; touch -r /app/noise /app/c' -- /bin/touch last";
        let build = "bulkhead image build next --from app --set-env MODE=fast --set-workdir /srv";
        let id = shop.sh(host, &format!("{build} {steps}")).clean().to_owned();
        let sh = |image: &str, script: &str| {
            shop.sh(host, &format!("$RUN --image {image} --entrypoint sh -- -ec '{script}'"))
        };
        let facts = "test hard -ef closed/f; test ! -e /etc/os-release; test ! -e /gone; \
            echo $MODE $GREETING $(ls) $(cat /app/b /var/lib hard) $(ls /opt) $(readlink soft | wc -c)";
        assert_eq!(
            sh(&id, facts).clean(),
            "fast a b=c closed hard last soft two file in on new 201"
        );
        assert_eq!(shop.sh(host, "$RUN --image next").clean(), "tool first default");
        assert_eq!(sh("app", "cat /app/b /etc/os-release").clean(), "one\nmade-up");
        assert_eq!(stock(host), [2, 4, 0, 0]);
        let saved =
            "cd ../state/images/images/*/root/srv/..; find tmp var/tmp etc -type f 2>&-; true";
        assert_eq!(host.outside(saved).clean(), "etc/passwd");
    });
}

#[test]
fn a_builds_root_reaches_no_further_than_any_sandbox() {
    let shop = Shop::with("");
    each_caller(|host| {
        shop.import(host, "base");
        let secret = host.write("../home/secret", "made-up");
        let build = |flags: &str, script: &str| {
            shop.sh(
                host,
                &format!("bulkhead image build next --from base {flags} --run '{script}'"),
            )
        };
        for (script, expected) in [
            ("touch new", "Read-only file system"),
            (&format!("cat {}", secret.display()), "No such file"),
            ("mount -t tmpfs none /tmp", "denied"),
            ("mknod /disk b 8 0", "mknod: /disk"),
            ("echo 1 > /proc/sys/kernel/hostname", "Read-only file system"),
            ("touch /dev/new", "Read-only file system"),
            ("cat /proc/1/environ", "Permission denied"),
            ("wget -q http://unlisted.test", "--allow unlisted.test"),
            (
                "mkdir /a; cd /a; for n in $(seq 1100); do mkdir a; cd a; done; chmod 0 /a; exit 7",
                "ended with status",
            ),
        ] {
            let ran = build("", script);
            ran.fails(expected);
            ran.fails("nothing was saved");
        }
        build("--workspace-mode none", "test $PWD = /; exit 3").fails("status 3");
        build("--disk 16M", "head -c 64000000 /dev/zero > /large").fails("raise it with --disk");
        build("--max-size 5M", "truncate -s 1G /large").refused("--max-size");
        build("--mount ../home:/data:rw", "true").refused("writes only to its image");
        assert_eq!(stock(host), [1, 1, 0, 0]);
        let facts = "cat /proc/self/uid_map /data/secret; grep -E \"CapEff|Seccomp:|NoNew\" /proc/self/status";
        let facts = build("--mount ../home:/data", facts).stderr;
        let words: Vec<_> = facts.split_whitespace().collect();
        assert!(words[0] == "0" && words[1] != "0", "{facts}");
        assert_eq!(
            words[2..].join(" "),
            "1 made-upCapEff: 0000000000000002 NoNewPrivs: 1 Seccomp: 2"
        );
    });
}
