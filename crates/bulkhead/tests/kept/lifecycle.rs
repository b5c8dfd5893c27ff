//! `create`, `ls`, `stats`, `pause`, `resume`, `stop` and `rm`.

use std::path::Path;
use std::thread::{self, sleep};
use std::time::Duration;

use bulkhead_plan::{Plan, Profile};
use bulkhead_runtime::kept::{Kept, State};
use bulkhead_runtime::{Command, Home, Launcher, Options};

use crate::support::lab::{Lab, each_lab};
use crate::support::{Host, Ran, eventually, tier};

const TICK: &str = "while :; do echo x >>ticks; sleep 0.01; done";

fn ticks(lab: &Lab) -> usize {
    std::fs::read(lab.path("ticks")).map_or(0, |it| it.len())
}

#[test]
fn files_outlast_commands_the_shell_and_a_reboot() {
    each_lab(|lab| {
        let tools = lab.write("../tools/bin/own-tool", "#!/bin/sh\necho tool").with_file_name("");
        let script =
            format!("PATH={}:$PATH bulkhead create --name a | cat; kill -HUP 0", tools.display());
        Ran::of(lab.command("setsid").args(["-w", "sh", "-c", &script]));
        assert_eq!(lab.state("a"), "running");
        lab.sh("a", "echo 1 >~/f; echo 2 >/tmp/f; echo 3 >/var/tmp/f; echo 4 >/dev/shm/f").clean();
        let read = "cat ~/f /tmp/f /var/tmp/f; ls /dev/shm; own-tool";
        assert_eq!(lab.sh("a", read).clean(), "1\n2\n3\nf\ntool");
        lab.crash("a");
        assert_eq!(lab.sh("a", read).clean(), "1\n2\n3\ntool");
        lab.ask("stop a").clean();
        assert_eq!(
            (&*lab.state("a"), lab.json("stats a")["disk_bytes"].as_u64() > Some(0)),
            ("stopped", true)
        );
        assert_eq!(lab.sh("a", read).clean(), "1\n2\n3\ntool");
        assert!(lab.ask("audit verify").ok().ends_with("3 of 3 logs are intact"));
    });
}

#[test]
fn two_sandboxes_share_nothing() {
    each_lab(|lab| {
        lab.create("a", "--workspace-mode none");
        lab.create("b", &format!("--mount {}", lab.root.display()));
        lab.sh(
            "a -d",
            "echo x >~/own; echo x >/tmp/own; exec /usr/bin/python3 -m http.server 8000",
        )
        .clean();
        let look = "ls ~ /tmp | grep -c own; grep -l http.serve[r] /proc/[0-9]*/cmdline | wc -l; curl -s localhost:8000 | grep -c own";
        eventually("it sees its own", || lab.sh("a", look).stdout == "2\n1\n1\n");
        assert_eq!(lab.sh("b", look).stdout, "0\n0\n0\n");
        // To a guest, the system's folders are no other device.
        let search = "find / -xdev -path /usr -prune -o -path /opt -prune -o -name own -print; find /dev .. -name own -o -name socket";
        assert_eq!(lab.sh("b", search).stdout, "");
        assert_ne!(lab.outside("find .. -name own").ok(), "");
    });
}

#[test]
fn a_pause_holds_until_resume() {
    each_lab(|lab| {
        lab.create("a", "");
        lab.sh("a -d", TICK).clean();
        eventually("it runs", || ticks(lab) > 0);
        lab.ask("pause a").clean();
        let before = ticks(lab);
        lab.sh("a", "true").refused("a is paused; `bulkhead resume a`");
        lab.ask("cp a:ticks ../copied").clean();
        lab.ask("snapshot a s").clean();
        sleep(Duration::from_millis(200));
        assert_eq!((&*lab.state("a"), ticks(lab)), ("paused", before));
        lab.ask("resume a").clean();
        eventually("it runs again", || ticks(lab) > before);
    });
}

#[test]
fn a_keeper_that_is_killed_during_a_pause_leaves_nothing_frozen() {
    each_lab(|lab| {
        lab.create("a", "");
        lab.sh("a -d", TICK).clean();
        lab.ask("pause a").clean();
        let remains = lab.running("a")["remains"].clone();
        lab.crash("a");
        assert_eq!(lab.sh("a", "echo again").clean(), "again");
        let mut cgroups = remains["cgroups"].as_array().unwrap().iter();
        assert!(!cgroups.any(|it| Path::new(it.as_str().unwrap()).exists()));
        let init = std::fs::read_to_string(format!("/proc/{}/stat", remains["init"][0]));
        assert!(init.is_err() || init.unwrap().contains(") Z "));
    });
}

#[test]
fn an_idle_sandbox_pauses_and_a_busy_one_does_not() {
    each_lab(|lab| {
        lab.create("idle", "--idle 200ms -- sleep 300");
        lab.create("busy", "--idle 1s");
        lab.sh("busy -d", "while :; do :; done").clean();
        eventually("it pauses", || lab.state("idle") == "idle");
        lab.sh("idle", "sleep 1.5; grep -q sleep /proc/[0-9]*/comm").clean();
        assert_eq!(lab.state("busy"), "running");
        let stats = lab.json("stats busy");
        assert!(
            stats["cpu_ms"].as_u64() > Some(0) && stats["memory_bytes"].as_u64() > Some(0),
            "{stats}"
        );
        assert_eq!(stats["jobs"][0]["command"], "sh -c while :; do :; done");
    });
}

#[test]
fn a_lifetime_ends_a_sandbox_but_not_its_unapplied_work() {
    each_lab(|lab| {
        // It counts from before a machine's boot.
        let lifetime = if tier::name() == "microvm" { "--lifetime 30s" } else { "--lifetime 2s" };
        lab.create("plain", lifetime);
        lab.create("work", &format!("{lifetime} --workspace-mode review"));
        lab.sh("work", "echo new >file; sleep 300").fails("lifetime is over");
        eventually("it is gone", || {
            lab.state("plain").is_empty() && lab.state("work") == "expired"
        });
        lab.sh("work", "true").refused("the lifetime of work is over");
        lab.ask("apply work").clean();
        assert_eq!(lab.read("file"), "new\n");
    });
}

#[test]
fn one_of_several_makers_gets_a_name_and_a_failed_one_leaves_nothing() {
    each_lab(|lab| {
        let made = lab.outside(
            "for i in 1 2 3 4 5 6; do (bulkhead create --name a && echo made) & done; wait",
        );
        assert_eq!(
            (made.ok(), made.stderr.matches("there is a sandbox a already").count()),
            ("made", 5)
        );
        lab.ask("create --name b --mount /absent").refused("/absent");
        assert_eq!(lab.ask("create --name b -- absent").code, 127);
        lab.ask("create").refused("--name");
        lab.ask("rm b a").refused("there is no sandbox b");
        lab.ask("rm -f a").clean();
        assert_eq!(["sandboxes", "layers", "trash"].map(|it| lab.stored(it)), [0; 3]);
    });
}

#[test]
fn a_removal_ends_its_commands_and_leaves_nothing() {
    each_lab(|lab| {
        lab.create("a", "");
        let running = lab.running("a");
        let locked = "mkdir -p ~/a/b; touch ~/a/b/c; chmod 0 ~/a/b ~/a ~; cd /tmp; \
                      /usr/bin/python3 -c 'import os\nfor _ in range(200): os.mkdir(\"d\" * 99); os.chdir(\"d\" * 99)'";
        lab.sh("a", locked).clean();
        thread::scope(|scope| {
            scope.spawn(|| {
                lab.sh("a", "(sleep 0.1; echo x >.envrc) & sleep 300").fails("ended its processes")
            });
            eventually("it has written", || lab.path(".envrc").exists());
            assert!(lab.ask("rm a").stderr.contains("review them: .envrc"));
        });
        assert_eq!(["sandboxes", "layers", "trash"].map(|it| lab.stored(it)), [0; 3]);
        let mut cgroups = running["remains"]["cgroups"].as_array().unwrap().iter();
        assert!(!cgroups.any(|it| Path::new(it.as_str().unwrap()).exists()));
        let keeper = format!("/proc/{}/cmdline", running["pid"]);
        eventually("the keeper is gone", || std::fs::read(&keeper).unwrap_or_default().is_empty());
    });
}

#[test]
fn a_link_cannot_move_a_mount_to_the_next_start() {
    each_lab(|lab| {
        lab.write(".env", "planted");
        let data = lab.write("../data/file", "granted").with_file_name("");
        lab.create("a", &format!("--hide .env --mount {}:/tmp/in/data", data.display()));
        let up = lab.root.display();
        lab.sh("a", &format!("mv /tmp/in /tmp/was; ln -s /usr /tmp/in; cd /; mv {up} /var/tmp/was; ln -s /tmp {up}")).clean();
        lab.ask("stop a").clean();
        let look = "cat /tmp/in/data/file .env; test ! -L /tmp/in; find /tmp /var/tmp -name .env | xargs cat";
        assert_eq!(lab.sh("a", look).clean(), "granted");
    });
}

#[test]
fn a_sandbox_that_a_thread_made_outlives_it() {
    let host = Host::new();
    let lab = Lab(&host);
    let mut options = Options::default();
    (options.launcher, options.home) =
        (Launcher::Binary(host.binary.clone()), Some(Home::at(host.path("../state"))));
    let mut plan = Plan::new(Profile::Dev);
    plan.name = Some("a".into());
    let (kept, _) =
        thread::spawn(move || Kept::create(&plan, None, &options)).join().unwrap().unwrap();
    let report = kept.run(Command::new(["sh", "-c", "echo 42 >~/answer; exit 3"])).unwrap();
    assert_eq!((report.exit.code, kept.info().unwrap().state), (3, State::Running));
    kept.fork("b", &[]).unwrap();
    assert_eq!(lab.sh("b", "cat answer").clean(), "42");
}

#[test]
fn commands_of_every_kind_can_use_one_name_at_once() {
    let host = Host::new();
    let lab = Lab(&host);
    lab.write("../copied", "x");
    lab.create("a", "--workspace-mode review");
    let script = r#"
        each() { for i in 1 2 3 4 5 6; do eval "bulkhead $1" >/dev/null || echo "failed: $1"; done; }
        each 'exec a -- sh -c "echo x >>~/lines; echo x >one$i"' &
        each 'exec a -- sh -c "echo x >>~/lines; echo x >two$i"' &
        each 'cp ../copied a:/tmp/$i' &
        each 'snapshot a s$i' &
        each 'fork a f$i && bulkhead rm -f f$i' &
        each 'apply a' &
        each 'stats a' &
        wait; bulkhead apply a; ls | wc -l"#;
    assert_eq!(lab.outside(script).clean(), "12");
    assert_eq!(lab.sh("a", "wc -l <~/lines; ls /tmp | wc -l").clean(), "12\n6");
}
