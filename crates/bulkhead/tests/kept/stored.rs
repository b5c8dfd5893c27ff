//! A store and an archive that an earlier release wrote open whole. They are never rewritten.

mod home;

use crate::support::Host;
use crate::support::lab::Lab;

const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/store-v1");

#[test]
fn a_sandbox_its_snapshot_its_volume_and_an_archive_of_version_1_open() {
    let host = Host::new();
    let lab = Lab(&host);
    lab.write("edited", "base\n");
    // Git keeps no empty folder.
    let install = format!(
        "mkdir -p ../state; cp -r {STORED}/store ../state; cd ../state/store; \
         for layer in layers/*; do mkdir $layer/work; done; sed -i \"s|WORKSPACE|$OLDPWD|g\" sandboxes/old/sandbox.json"
    );
    lab.outside(&install).clean();
    let look = "cat ~/file edited /cache/file; ls; echo $FIXED";
    assert_eq!(lab.sh("old", look).clean(), "saved\nlater\nbase\ninside\ncached\nadded\nedited\n1");
    assert_eq!(lab.json("rules old")["deny"][0], "b.test");
    assert_eq!(lab.ask("diff old --name-status").clean(), "A\tadded\nM\tedited");

    lab.ask(&format!("snapshots import {STORED}/first.tgz imported")).clean();
    for snapshot in ["first", "imported"] {
        lab.ask(&format!("restore old {snapshot}")).clean();
        assert_eq!(lab.sh("old", look).clean(), "saved\nbase\ninside\ncached\nedited\n1");
    }
    lab.ask("apply old").clean();
    assert_eq!(lab.read("edited"), "base\ninside\n");
}

#[test]
fn a_record_from_a_later_release_is_refused_and_keeps_its_layers() {
    let host = Host::new();
    let lab = Lab(&host);
    lab.create("a", "");
    lab.sh("a", "echo kept >~/file").clean();
    lab.outside("bulkhead snapshot a s; sed -i 's/\"version\":1/\"version\":2/' ../state/store/snapshots/s.json").clean();
    lab.ask("restore a s").refused("format version 2");
    lab.ask("rm a").clean();
    lab.outside("sed -i 's/\"version\":2/\"version\":1/' ../state/store/snapshots/s.json").clean();
    lab.create("b", "--from s");
    assert_eq!(lab.sh("b", "cat ~/file").clean(), "kept");
}
