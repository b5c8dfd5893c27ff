//! Volumes, the disk limit, and a full disk. No writer here goes on for more than a gibibyte.

use serde_json::Value;

use crate::support::lab::{Lab, each_lab};
use crate::support::{Host, Ran, Running, eventually};

const FULL: &str = "no space is left under the disk limit of 16M";

#[test]
fn a_volume_outlasts_the_sandboxes_that_have_it() {
    each_lab(|lab| {
        lab.run("--volume cache:~/.cache/pip", "echo 1 >~/.cache/pip/f; touch ~/.cache/beside")
            .clean();
        lab.create("a", "--volume cache:/cache --volume other:/other");
        lab.sh("a", "echo 2 >>/cache/f").clean();
        lab.run("--volume cache:/cache:ro", "cat /cache/f; echo 3 >>/cache/f").fails("Read-only");
        lab.run("", "cat /cache/f").fails("No such file");
        assert_eq!(lab.json("volume ls")["volumes"][0]["sandboxes"][0], "a");
        lab.ask("volume rm cache").refused("the sandbox a has the volume cache");
        lab.ask("rm a").clean();
        let mut user = lab.start("--volume cache:/cache", "xargs </cache/f; read line");
        assert_eq!(user.line(), "1 2");
        lab.ask("volume rm cache").refused("a running sandbox uses");
        drop(user);
        lab.ask("volume rm cache other").clean();
        assert_eq!(lab.stored("volumes") + lab.stored("trash"), 0);
        lab.run("--volume ../x:/x", "true").refused("is not a name");
        lab.run("--volume x:relative", "true").refused("/plain/path or ~/path");
    });
}

#[test]
fn the_disk_limit_ends_a_writer_and_then_lets_files_be_removed() {
    each_lab(|lab| {
        lab.create("a", "--disk 16M");
        lab.sh("a", "head -c 12M /dev/zero >~/within; head -c 20M /dev/zero >on-the-host").clean();
        let ran = lab.sh("a --report ../report.json", "head -c 8M /dev/zero >/tmp/beyond");
        ran.fails(FULL);
        let report: Value = serde_json::from_str(&lab.read("../report.json")).unwrap();
        assert_eq!((ran.code, &report["exit"]["reason"]), (137, &"out_of_disk".into()));

        lab.sh("a", "echo x >~/more").fails("commands cannot write");
        lab.sh("a", "rm /tmp/beyond").ok();
        assert_eq!(lab.sh("a", "echo x >~/more; wc -c <~/within").clean(), "12582912");
    });
}

#[test]
fn no_way_of_taking_space_passes_the_limit() {
    let slowly = "for i in $(seq 256); do head -c 4M /dev/zero; sleep 0.02; done";
    let writers = [
        format!("{slowly} >~/f"),
        format!("{slowly} >in-review"),
        format!("{slowly} >/volume/f"),
        format!("exec 3>/tmp/f; rm /tmp/f; {slowly} >&3"),
        format!("mkdir ~/shut; exec 3>~/shut/f; chmod 0 ~/shut; {slowly} >&3"),
        "cd; seq 6000 | xargs touch; sleep 20".into(),
    ];
    each_lab(|lab| {
        for (index, writer) in writers.iter().enumerate() {
            let name = format!("s{index}");
            lab.create(
                &name,
                &format!("--disk 16M --workspace-mode review --volume {name}:/volume"),
            );
            let ran = lab.sh(&name, &format!("{writer}; echo finished"));
            ran.fails(FULL);
            assert_eq!(ran.stdout, "", "{writer}");
        }
        lab.run("--disk 16M --volume v:/volume", &writers[2]).fails(FULL);

        lab.create("a", "--disk 16M");
        lab.sh("a", "fallocate -l 1G ~/f").fails("not supported");
        lab.sh("a", "fallocate -l 1M ~/f").clean();
        // On a busy host the next count may be seconds away.
        let nest = "import os, time\nos.chdir('/tmp')\n\
                    for _ in range(3000): os.mkdir('d'); os.chdir('d')\ntime.sleep(120)";
        lab.py("a", nest).fails("too deep");
        lab.sh("a -d", "rm -r /tmp/d").ok();
        eventually("it may write again", || lab.sh("a", "echo x >~/f").code == 0);
        lab.sh("a -d", &writers[0]).clean();
        eventually("the writer is ended", || {
            lab.json("stats a")["jobs"][1]["exit"]["reason"] == "out_of_disk"
        });

        lab.create("free", "--disk none");
        lab.sh("free", "fallocate -l 200M ~/f").clean();
    });
}

/// Runs a script with the state and a folder `$SMALL` on disks of 24 MiB, which only it sees.
fn on_small_disks(host: &Host, script: &str) -> Ran {
    host.write("../script", script);
    host.outside(
        "export SMALL=$PWD/../small; mkdir $SMALL $BULKHEAD_HOME; \
         for d in $SMALL $BULKHEAD_HOME; do truncate -s 24M $d.img; mkfs.ext4 -q -m 0 $d.img; done; \
         unshare -m bash -c 'for d in $SMALL $BULKHEAD_HOME; do mount -o loop $d.img $d; done; \
                             bash ../script; bulkhead ls -q | xargs -r bulkhead rm -f'",
    )
}

#[test]
fn a_full_disk_gives_a_clear_error_and_loses_nothing() {
    let host = Host::new();
    let script = r#"
        fill() { for size in 64K 1K 1K; do sync -f $full; dd if=/dev/zero bs=$size >>$full/filler 2>/dev/null; done; }
        tried() { fill; bulkhead "$@" 2>&1 | grep -qi 'no space' && echo "$1: no space"; }
        mkdir $SMALL/project; cd $SMALL/project; echo old >file
        bulkhead create --name a --workspace-mode review -- sleep 300
        bulkhead exec a -- sh -c 'seq 400000 | tee file >~/file'
        bulkhead snapshot a first; bulkhead snapshots export first $HOME/first.tgz
        bulkhead exec a -- cp file /tmp/file

        full=$SMALL
        tried apply a; tried cp a:/tmp/file .; tried snapshots export first archive
        ls -A; cat file; rm $SMALL/filler

        full=$BULKHEAD_HOME
        tried snapshot a second; tried fork a b; tried create --name c; tried restore a first
        tried snapshots import $HOME/first.tgz copy
        rm $BULKHEAD_HOME/filler

        bulkhead ls -q; bulkhead exec a -- sh -c 'cat file ~/file /tmp/file | wc -l'
        bulkhead restore a first; bulkhead apply a; wc -l <file
        fill; bulkhead rm a; bulkhead snapshots rm first; ls $BULKHEAD_HOME/store/layers
    "#;
    let expected = "apply: no space\ncp: no space\nsnapshots: no space\nfile\nold\nsnapshot: no space\nfork: no space\n\
                    create: no space\nrestore: no space\nsnapshots: no space\na\n1200000\n400000";
    assert_eq!(on_small_disks(&host, script).clean(), expected);
}

#[test]
fn the_disk_is_not_watched_once_the_last_process_has_gone() {
    let host = Host::new();
    let lab = Lab(&host);
    lab.create("a", "");
    let wakes = || {
        let script = "grep -h ctxt $(grep -lx steward /proc/$0/task/*/comm | sed s/comm/status/)";
        let keeper = lab.running("a")["pid"].to_string();
        Ran::of(host.command("sh").args(["-c", script, &keeper])).clean().to_owned()
    };
    let rests = || {
        let before = wakes();
        std::thread::sleep(std::time::Duration::from_millis(200));
        before == wakes()
    };
    let mut job = Running::of(&mut lab.executing("a", "echo on; read line; sleep 0.05 &"));
    assert_eq!(job.line(), "on");
    eventually("it is watched while a command runs", || !rests());
    job.send("go");
    eventually("it rests", rests);
}
