//! A kill at any moment loses nothing stored.

use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::review::TREE;
use crate::support::lab::Lab;
use crate::support::{Host, tier};

const FILES: &str =
    "mkdir -p a b; for i in $(seq 60); do echo $0 $i | tee a/$i b/$i >/dev/null; done";

/// Calls `round` with a function that runs `bulkhead`: to its end at first, and then killed at
/// moments that are spread over the time which that took.
fn at_each_moment(lab: &Lab, mut round: impl FnMut(u32, &mut dyn FnMut(&str))) {
    // A round takes many seconds on an emulated machine.
    let moments = if tier::name() == "microvm" { 3 } else { 12 };
    let mut whole = Duration::ZERO;
    for moment in 0..=moments {
        round(moment, &mut |words| {
            let mut command: Command = lab.bulkhead(words);
            let (began, mut child) =
                (Instant::now(), command.stderr(Stdio::null()).spawn().unwrap());
            if moment > 0 {
                sleep(whole * moment / moments);
                child.kill().unwrap();
            }
            let status = child.wait().unwrap();
            if moment == 0 {
                assert!(status.success(), "{words}");
                whole = began.elapsed();
            }
        });
    }
}

fn fill(lab: &Lab, name: &str, place: &str, round: u32) -> String {
    let script = format!("cd {place}; sh -c '{FILES}' {round}; {TREE}");
    lab.sh(name, &script).clean().into()
}

fn ends_empty(lab: &Lab) {
    lab.outside("bulkhead ls -q | xargs -r bulkhead rm -f; bulkhead snapshots ls | awk 'NR > 1 { print $1 }' | xargs -r bulkhead snapshots rm").clean();
    lab.outside("bulkhead create --name last && bulkhead rm last").clean();
    assert_eq!(["sandboxes", "layers", "trash"].map(|it| lab.stored(it)), [0; 3]);
}

#[test]
fn a_killed_snapshot_is_whole_or_absent() {
    for busy in ["", "-- sleep 300"] {
        let host = Host::new();
        let lab = Lab(&host);
        lab.create("a", busy);
        lab.create("reader", "");
        at_each_moment(&lab, |round, run| {
            let files = fill(&lab, "a", "~", round);
            run(&format!("snapshot a s{round}"));
            assert_eq!(lab.sh("a", &format!("cd; {TREE}")).clean(), files);
            match lab.ask(&format!("restore reader s{round}")) {
                restored if restored.code != 0 => restored.refused("there is no snapshot"),
                _ => assert_eq!(lab.sh("reader", &format!("cd; {TREE}")).clean(), files),
            }
        });
        ends_empty(&lab);
    }
}

#[test]
fn a_killed_restore_leaves_the_old_files_or_the_new() {
    let host = Host::new();
    let lab = Lab(&host);
    lab.create("a", "");
    let saved = fill(&lab, "a", "~", 100);
    lab.ask("snapshot a s").clean();
    at_each_moment(&lab, |round, run| {
        let later = fill(&lab, "a", "~", round);
        run("restore a s");
        assert!([&*saved, &*later].contains(&lab.sh("a", &format!("cd; {TREE}")).clean()));
    });
    ends_empty(&lab);
}

#[test]
fn a_killed_apply_leaves_whole_files_and_can_be_run_again() {
    let host = Host::new();
    let lab = Lab(&host);
    lab.outside(&format!("sh -c '{FILES}' first; echo x >flips")).clean();
    lab.create("a", "--workspace-mode review");
    at_each_moment(&lab, |round, run| {
        lab.sh("a", "if [ -d flips ]; then rm -r flips; echo x >flips; else rm flips; mkdir flips; echo x >flips/f; fi").clean();
        let files = fill(&lab, "a", ".", round);
        run("apply a");
        assert_eq!(lab.outside("cat a/* b/* | wc -l").ok(), "120");
        // The file that was being written may be left under its spare name, until the next apply.
        assert_eq!(lab.sh("a", &format!("({TREE}) | grep -v /.bulkhead-")).clean(), files);
        lab.ask("apply a").clean();
        assert_eq!(lab.outside(TREE).ok(), files);
    });
    ends_empty(&lab);
}

#[test]
fn what_a_killed_apply_had_written_is_no_conflict_for_later_work() {
    let host = Host::new();
    let lab = Lab(&host);
    lab.outside("echo old | tee edited removed flips").clean();
    lab.create("a", "--workspace-mode review");
    // While a process runs, an apply cannot empty the private layer.
    lab.sh("a -d", "sleep 300").clean();
    let change = "echo first | tee edited added; rm removed flips; mkdir flips; echo x >flips/f";
    lab.sh("a", change).clean();
    lab.ask("diff a").ok();
    lab.outside(change).clean();
    lab.ask("apply a").ok();
    lab.sh("a", "echo second | tee edited added removed; rm -r flips; echo old >flips").clean();
    lab.ask("apply a").clean();
    assert_eq!(
        lab.outside("echo $(cat edited added removed flips)").ok(),
        "second second second old"
    );
}

#[test]
fn a_file_that_a_killed_apply_removed_with_its_folder_can_come_back() {
    let host = Host::new();
    let lab = Lab(&host);
    lab.create("a", "--workspace-mode review");
    lab.sh("a -d", "sleep 300").clean();
    let (make, remove) =
        ("rm -f flips; mkdir flips; echo x >flips/f", "rm -r flips; echo x >flips");
    lab.sh("a", make).clean();
    lab.ask("apply a").clean();
    lab.sh("a", remove).clean();
    lab.ask("diff a").ok();
    lab.outside(remove).clean();
    lab.ask("apply a").ok();
    lab.sh("a", make).clean();
    lab.ask("apply a").clean();
    assert_eq!(lab.read("flips/f"), "x\n");
}

#[test]
fn a_killed_removal_or_fork_harms_no_other_sandbox() {
    let host = Host::new();
    let lab = Lab(&host);
    lab.create("a", "");
    let files = fill(&lab, "a", "~", 0);
    let is_whole_or_absent = |name: &str| {
        assert!(
            lab.state(name).is_empty() || lab.sh(name, &format!("cd; {TREE}")).clean() == files
        );
    };
    at_each_moment(&lab, |round, run| {
        run(&format!("fork a f{round}"));
        is_whole_or_absent(&format!("f{round}"));
    });
    at_each_moment(&lab, |round, run| {
        lab.ask(&format!("fork a r{round}")).clean();
        run(&format!("rm r{round}"));
        is_whole_or_absent(&format!("r{round}"));
    });
    assert_eq!(lab.sh("a", &format!("cd; {TREE}")).clean(), files);
    ends_empty(&lab);
}
