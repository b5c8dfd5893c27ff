//! Snapshots and forks of a microVM hold its running processes.

use crate::support::lab::{Lab, each_lab};
use crate::support::{Host, eventually};

/// Answers each line in a pipe with what it remembers, its own handle, and fresh random bytes. It
/// keeps a file open, and writes to its standard output too.
const SERVER: &str = r#"mkfifo /dev/shm/ask /dev/shm/answer; exec 3>>~/log; count=0
(while read word </dev/shm/ask; do
    count=$((count + 1)); echo $word >&3; echo still here
    echo $count $(head -c 8 /dev/urandom | od -An -tx8) $(date +%s) >/dev/shm/answer
done) </dev/null &"#;

fn ask(lab: &Lab, name: &str, word: &str) -> Vec<String> {
    let script = format!("echo {word} >/dev/shm/ask; cat /dev/shm/answer ~/log; echo $KEY");
    lab.sh(&format!("{name} --timeout 50s"), &script)
        .clean()
        .split_whitespace()
        .map(String::from)
        .collect()
}

#[test]
fn a_fork_and_a_restore_resume_processes_with_fresh_entropy_time_and_handles() {
    each_lab(|lab| {
        let tier = lab.prepare("microvm-warm");
        lab.outside("echo made-up-value-0123456789 | bulkhead secret set KEY").ok();
        lab.create("a", &format!("{tier} --secret KEY@api.test"));
        lab.sh("a", SERVER).clean();
        assert_eq!(ask(lab, "a", "first")[0], "1");
        lab.ask("snapshot a early").clean();
        lab.ask("fork a b").clean();

        let (a, b) = (ask(lab, "a", "left"), ask(lab, "b", "right"));
        assert_eq!((&*a[0], &a[3..5]), ("2", &["first", "left"].map(String::from)[..]));
        assert_eq!((&*b[0], &b[3..5]), ("2", &["first", "right"].map(String::from)[..]));
        assert!(a[1] != b[1] && a[5] != b[5], "{a:?} and {b:?}");

        let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
        eventually("the snapshot's clock is well behind", || {
            now() > a[2].parse::<u64>().unwrap() + 2
        });
        lab.ask("restore a early").clean();
        let (before, again) = (now(), ask(lab, "a", "again"));
        assert_eq!((&*again[0], &again[3..5]), ("2", &["first", "again"].map(String::from)[..]));
        assert!(again[1] != a[1] && again[2].parse::<u64>().unwrap() + 1 >= before, "{again:?}");

        lab.ask("rm a b --force").clean();
        lab.ask("snapshots rm early").clean();
        assert_eq!(lab.stored("layers"), 0);
    });
}

#[test]
fn an_apply_restarts_only_a_guest_that_has_nothing_to_lose() {
    for variant in ["gvisor", "microvm-warm"] {
        let host = Host::new();
        let (lab, tier) = (Lab(&host), host.prepare(variant));
        lab.create("a", &format!("{tier} --workspace-mode review"));
        let after_apply = |before: &str, after: &str| {
            lab.sh("a", &format!("echo $$ >>file; {before}")).clean();
            lab.ask("apply a").clean();
            lab.sh("a", after).clean().to_owned()
        };
        assert_eq!(after_apply("touch /dev/shm/kept", "ls /dev/shm; rm /dev/shm/kept"), "kept");
        after_apply(
            "sleep 300 >/dev/null 2>&1 & echo $! >~/pid",
            "kill $(cat ~/pid); while [ -e /proc/$(cat ~/pid) ]; do sleep 0.1; done",
        );
        after_apply("", "true");
        lab.write("file", "the host's");
        assert_eq!(lab.sh("a", "cat file").clean(), "the host's", "{variant}");
    }
}

#[test]
fn memory_is_resumed_once_and_only_under_the_same_plan() {
    let host = Host::new();
    let (lab, tier) = (Lab(&host), host.prepare("microvm-warm"));
    lab.create("a", &tier);
    lab.sh("a", "echo file >~/kept; touch /dev/shm/in-memory").clean();
    lab.ask("snapshot a first").clean();
    let look = |name| lab.sh(name, "cat ~/kept; ls /dev/shm").clean().to_owned();

    lab.create("same", &format!("{tier} --from first"));
    assert_eq!(look("same"), "file\nin-memory");
    lab.ask("stop same").clean();
    assert_eq!(look("same"), "file");

    for (name, flags) in [("tracing", format!("{tier} --allow-tracing")), ("native", String::new())]
    {
        let made = lab.ask(&format!("create --name {name} --cpus none --from first {flags}"));
        assert!(made.code == 0 && made.stderr.contains("processes were left out"), "{made:?}");
        assert_eq!(look(name), "file");
    }
    assert!(lab.ask("restore native first").stderr.contains("processes were left out"));
}
