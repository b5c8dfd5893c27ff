//! `--workspace-mode review`, `diff`, `apply` and `discard`.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::support::lab::{Lab, each_lab};
use crate::support::{Host, Running, eventually};

const REVIEW: &str = "--workspace-mode review";
/// Every path with its kind, mode, target and contents.
pub const TREE: &str = "find . -mindepth 1 -name .git -prune -o -printf '%p %y %m %l\\n' | sort; \
                        find . -name .git -prune -o -type f -exec md5sum {} + | sort";
const FILES: &str = "umask 022; seq 100 >long; seq 50 >moved; seq 200 260 >reworked; echo x >gone; echo x >tool; \
    printf 'a\\0b' >blob; ln -s long link; echo x >becomes-folder; echo x >becomes-link; printf 'a\\r\\nb' >dos; \
    mkdir -p tree/deep becomes-file emptied; echo 1 >tree/deep/f; echo 2 >becomes-file/f; echo 3 >emptied/old";
const EDITS: &str = "umask 022; sed -i 's/^7$/seven/; /^60$/d; $a end' long; mv moved 'new name'; rm gone; chmod +x tool; \
    sed 1d reworked >edited; rm reworked; printf 'c\\0d' >blob; ln -sfn tool link; printf 'a\\r\\nc' >dos; \
    rm becomes-folder; mkdir becomes-folder; echo y >becomes-folder/f; ln -sf long becomes-link; \
    rm -r tree becomes-file emptied; echo z >becomes-file; mkdir emptied; echo 4 >emptied/new; : >empty; \
    printf 'caf\\351\\033[2J\\n' >\"$(printf 'odd\\033\\n\\377')\"";

fn changed(lab: &Lab, name: &str) -> String {
    lab.ask(&format!("diff {name} --name-status")).clean().replace('\t', " ").replace('\n', ", ")
}

#[test]
fn a_diff_is_a_patch_and_apply_gives_the_sandboxs_tree() {
    each_lab(|lab| {
        lab.outside(&format!("{FILES}; cp -a . ../patched")).clean();
        let before = lab.outside(TREE).stdout;
        lab.create("a", REVIEW);
        let inside = lab.sh("a", &format!("{EDITS}; {TREE}")).stdout;
        assert_eq!(lab.outside(TREE).stdout, before);

        let diff = lab.ask("diff a");
        for part in [
            "similarity index 100%\nrename from moved\nrename to new name\n",
            "similarity index 98%\nrename from reworked\nrename to edited\n",
            "diff --git a/tool b/tool\nold mode 100644\nnew mode 100755\n",
            "Binary files a/blob and b/blob differ\n",
            " 120000\n--- a/link\n+++ b/link\n@@ -1 +1 @@\n-long\n\\ No newline at end of file\n+tool\n",
            "@@ -4,7 +4,7 @@\n 4\n 5\n 6\n-7\n+seven\n",
            "+++ \"b/odd\\033\\012\\377\"\n@@ -0,0 +1 @@\n+caf\\xe9\\u{1b}[2J\n",
        ] {
            assert!(diff.clean().contains(part), "{part} is not in {}", diff.stdout);
        }
        let patch = "umask 022; bulkhead diff a --binary >../patch; cd ../patched; git apply --whitespace=nowarn ../patch";
        assert_eq!(lab.outside(&format!("{patch} && {TREE}")).ok(), inside.trim_end());

        lab.ask("apply a").clean();
        assert_eq!(lab.outside(TREE).stdout, inside);
        assert_eq!((&*lab.sh("a", TREE).stdout, lab.ask("diff a").clean()), (&*inside, ""));
        assert_eq!(fs::metadata(lab.path("edited")).unwrap().uid(), lab.uid());
        lab.write("long", "the host's again");
        assert_eq!(lab.sh("a", "cat long").clean(), "the host's again");
    });
}

#[test]
fn a_folder_from_before_the_start_can_be_renamed() {
    each_lab(|lab| {
        lab.outside("mkdir -p old/in/most other kept; echo 1 >old/f; echo 2 >old/in/most/g; chmod 555 old/in; echo 3 >other/h; echo planted >kept/.env").clean();
        lab.create("a", &format!("{REVIEW} --hide .env"));
        let program = "import ctypes, os\nos.rename('old', 'new')\n\
                       print(ctypes.CDLL(None).renameat2(-100, b'new', -100, b'other', 2))\n\
                       print(open('other/in/most/g').read(), oct(os.stat('other/in').st_mode), sorted(os.listdir()))";
        assert_eq!(lab.py("a", program).clean(), "0\n2\n 0o40555 ['kept', 'new', 'other']");
        assert_eq!(
            changed(lab, "a"),
            "R other/h new/h, R old/f other/f, R old/in/most/g other/in/most/g"
        );

        // A hidden file cannot be moved out from under its mask.
        lab.py("a", "import os; os.rename('kept', 'out')").fails("cross-device");
        assert_eq!(
            lab.sh("a", "ls -A . kept; cat kept/.env").clean(),
            ".:\nkept\nnew\nother\n\nkept:\n.env"
        );
        lab.outside("chmod 755 old/in; bulkhead apply a && test ! -e old && chmod 755 other/in")
            .clean();
        assert_eq!(lab.read("other/in/most/g"), "2\n");
    });
}

#[test]
fn the_hosts_own_edits_stay_out_of_the_diff_and_are_never_lost() {
    each_lab(|lab| {
        lab.outside(
            "mkdir folder; for f in both hosts mine removed folder/old; do seq 3 >$f; done",
        )
        .clean();
        lab.create("a", REVIEW);
        lab.sh("a", "echo inside | tee -a both mine created; rm -r removed folder").clean();
        lab.outside("echo outside | tee -a both hosts created removed folder/new").clean();
        let mark = " # CONFLICT: the host has changed this too";
        assert_eq!(
            changed(lab, "a"),
            format!("M both{mark}, A created{mark}, D folder/old, M mine, D removed{mark}")
        );
        assert!(lab.ask("diff a both").clean().ends_with("@@ -1,3 +1,4 @@\n 1\n 2\n 3\n+inside"));

        let before = lab.outside(TREE).stdout;
        let refused = lab.ask("apply a");
        refused.fails("nothing was applied");
        assert!(refused.code == 1 && refused.stderr.ends_with("\n  both\n  created\n  removed\n"));
        assert_eq!(lab.outside(TREE).stdout, before);

        assert_eq!(lab.ask("apply a --skip-conflicts").code, 1);
        assert_eq!(
            lab.outside("tail -qn1 both hosts mine removed folder/*").ok(),
            "outside\noutside\ninside\noutside\noutside"
        );
        assert_eq!(changed(lab, "a"), format!("M both{mark}, A created{mark}, D removed{mark}"));
        lab.ask("apply a both --force").clean();
        assert_eq!(lab.read("both"), "1\n2\n3\ninside\n");
    });
}

#[test]
fn an_edit_that_the_sandbox_may_not_have_seen_is_a_conflict() {
    each_lab(|lab| {
        lab.write("file", "first\n");
        lab.create("a", REVIEW);
        lab.sh("a", "cat file").clean();
        lab.outside("echo second >new; mv new file").clean();
        lab.sh("a", "echo inside >>file").clean();
        lab.ask("apply a").fails("conflict");
        lab.ask("discard a").clean();
        lab.sh("a", "echo inside >>file").clean();
        lab.ask("apply a").clean();
        assert_eq!(lab.read("file"), "second\ninside\n");
    });
}

#[test]
fn some_paths_are_applied_or_discarded_and_the_rest_wait() {
    each_lab(|lab| {
        lab.outside("mkdir sub gone; for f in a b sub/c gone/d gone/e; do echo old $f >$f; done")
            .clean();
        lab.create("a", REVIEW);
        lab.sh("a", "mkdir -p new/in none; for f in a b sub/c new/in/f new/g; do echo new >$f; done; rm -r gone").clean();
        lab.outside("cd sub; bulkhead apply a c ../new/in/f").clean();
        assert_eq!(changed(lab, "a"), "M a, M b, D gone/d, D gone/e, A new/g, A none/");
        lab.ask("discard a b gone/d").clean();
        assert_eq!(changed(lab, "a"), "M a, D gone/e, A new/g, A none/");
        assert_eq!(
            lab.sh("a", "cat a b gone/* sub/c new/in/f").clean(),
            "new\nold b\nold gone/d\nnew\nnew"
        );
        lab.ask("apply a b").refused("nothing has changed at");
        lab.ask("apply a ../home").refused("is not in the workspace");

        // With a process running, the layer stays mounted.
        lab.ask("exec a -d -- sleep 300").clean();
        lab.ask("apply a a gone").clean();
        lab.outside("echo later >a; echo later >gone/e").clean();
        assert_eq!(changed(lab, "a"), "A new/g, A none/");
        lab.sh("a", "grep -q sleep /proc/[0-9]*/comm").clean();
    });
}

#[test]
fn what_the_host_would_run_is_marked_and_git_works() {
    each_lab(|lab| {
        lab.write("../home/.gitconfig", "[user]\nname = A\nemail = a@example.com");
        lab.outside("git init -q; echo 1 >f; git add f; git commit -qm first").clean();
        lab.create("a", REVIEW);
        lab.sh("a", "touch f; git status --short").clean();
        lab.outside("touch f; git status --short").clean();
        assert_eq!(changed(lab, "a"), "");

        lab.sh("a", "echo x >.git/hooks/pre-commit").fails("Read-only");
        lab.sh("a", "echo 2 >f; git commit -qam second; git config core.pager x; mkdir .vscode; echo x | tee .envrc .vscode/tasks.json").clean();
        let mark = " # REVIEW: the host runs this by itself";
        let listed = changed(lab, "a");
        assert!(
            listed.starts_with(&format!(
                "A .envrc{mark}, M .git/config{mark}, A .vscode/tasks.json{mark}, M f, # and "
            )),
            "{listed}"
        );
        assert!(lab.ask("apply a").stderr.contains("review them:\n  .envrc\n  .git/config\n"));
        assert_eq!(
            lab.outside("git fsck 2>&1; git log --format=%s; git status --short -uno").ok(),
            "second\nfirst"
        );
    });
}

#[test]
fn unapplied_work_goes_only_when_asked() {
    each_lab(|lab| {
        lab.run(&format!("{REVIEW} --name once"), "ls").clean();
        assert_eq!(lab.state("once"), "");
        let ran = lab.run(&format!("{REVIEW} --name once"), "echo new >file");
        assert!(ran.stderr.contains("`bulkhead diff once`") && !lab.path("file").exists());
        lab.run(&format!("{REVIEW} --name once"), "true")
            .refused("an earlier run as once is under review");
        lab.ask("rm once").refused("changes that were not applied");
        lab.ask("apply once").clean();
        assert_eq!(
            (&*lab.read("file"), &*lab.state("once"), lab.stored("layers")),
            ("new\n", "", 0)
        );

        let mut killed = lab
            .start(&format!("{REVIEW} --name killed"), "echo more >>file; echo ready; sleep 300");
        assert_eq!(killed.line(), "ready");
        lab.ask("discard killed").refused("a `bulkhead run` has killed");
        drop(killed);
        assert_eq!(changed(lab, "killed"), "M file");
        lab.ask("rm killed --force").clean();

        lab.create("plain", "");
        lab.ask("diff plain").refused("not made with --workspace-mode review");
    });
}

#[test]
fn a_base_is_taken_while_a_run_goes_on() {
    let host = Host::new();
    let lab = Lab(&host);
    lab.write("file", "base\n");
    let mut run: Running =
        lab.start(&format!("{REVIEW} --name a"), "echo inside >>file; read line");
    eventually("the base is taken", || {
        lab.outside("grep -rqx base ../state/store/layers/*/review").code == 0
    });
    lab.write("file", "outside\n");
    run.send("");
    assert_eq!(run.wait(), Some(0));
    assert!(lab.ask("diff a").clean().ends_with(" base\n+inside"));
}

#[test]
fn apply_writes_through_no_link_and_makes_nothing_special() {
    each_lab(|lab| {
        let outside = lab.write("../home/file", "planted");
        lab.write("folder/file", "old");
        lab.link("link", &outside);
        lab.create("a", REVIEW);
        lab.sh("a", "echo new >folder/file; rm link; echo new >link; mkfifo fifo; echo x >tool; chmod 777 tool; chmod u+s tool; echo x >locked; chmod 0 locked").ok();
        lab.outside("rm -r folder; ln -s ../home folder").clean();
        lab.ask("apply a").fails("conflict");
        lab.ask("apply a --force").clean();
        assert_eq!(fs::read_to_string(outside).unwrap(), "planted");
        let listed = lab.outside("stat -c '%n %A' *");
        assert_eq!(
            listed.ok(),
            "folder drwxr-xr-x\nlink -rw-r--r--\nlocked ----------\ntool -rwxrwxr-x"
        );
    });
}

#[test]
fn root_applies_as_the_workspaces_owner() {
    let host = Host::new();
    let lab = Lab(&host);
    lab.outside("echo old >old; chown -R 4321:4321 .").clean();
    lab.create("a", REVIEW);
    lab.sh("a", "echo new >old; mkdir folder; echo new >folder/new; ln -s old link").clean();
    assert_eq!(
        lab.outside("bulkhead apply a; find . -printf '%U:%G\\n' | sort -u").clean(),
        "4321:4321"
    );
}
