//! `snapshot`, `restore`, `fork` and archives.

use crate::review::TREE;
use crate::support::Host;
use crate::support::lab::{Lab, each_lab};

const REVIEW: &str = "--workspace-mode review";

/// Every file that a snapshot covers.
fn all(lab: &Lab, name: &str) -> String {
    lab.sh(name, &format!("{TREE}; cd ~; {TREE}; cd /tmp; {TREE}")).clean().into()
}

#[test]
fn a_restore_and_a_fork_have_the_files_of_their_moment() {
    each_lab(|lab| {
        lab.outside("echo old >edited; echo old >removed").clean();
        lab.create("a", REVIEW);
        lab.sh("a", "mkdir ~/folder; echo 1 | tee edited ~/folder/f /tmp/f; rm removed").clean();
        let first = all(lab, "a");
        lab.ask("snapshot a first").clean();
        lab.ask("snapshot a first").refused("there is a snapshot first already");
        lab.py("a", "import os; os.rename('/home/user/folder', '/home/user/moved')").clean();
        lab.sh("a", "echo 2 | tee -a edited added ~/moved/f; rm /tmp/f").clean();
        let second = all(lab, "a");

        lab.ask("fork a b").clean();
        lab.ask("fork a b").refused("there is a sandbox b already");
        lab.ask("restore a first").clean();
        assert_eq!((all(lab, "a"), all(lab, "b")), (first.clone(), second));
        lab.sh("b", "echo 3 >>edited").clean();
        assert_eq!(all(lab, "a"), first);
        assert_eq!(lab.ask("diff a --name-status").clean(), "M\tedited\nD\tremoved");

        lab.ask("rm a --force").clean();
        lab.ask("create --name c --from first").refused("--workspace-mode review");
        lab.create("c", &format!("{REVIEW} --from first"));
        lab.ask("snapshots rm first").clean();
        lab.ask("restore c first").refused("there is no snapshot first");
        lab.ask("stop c").clean();
        assert_eq!(all(lab, "c"), first);
        lab.ask("apply b").clean();
        assert_eq!(lab.read("edited"), "1\n2\n3\n");
        lab.ask("rm b c --force").clean();
        assert_eq!(lab.stored("layers"), 0);
    });
}

/// Random edits, each followed by a snapshot. Prints nothing.
const MUTATE: &str = r#"
import os, random, shutil, sys
random.seed(int(os.environ["SEED"]))
for top in ["/home/user", os.getcwd()]:
    for step in range(12):
        name = lambda: os.path.join(top, *random.choices("abc", k=random.randint(1, 3)))
        path, other, act = name(), name(), random.randrange(8)
        if any(os.path.islink(os.path.join(top, *os.path.relpath(p, top).split("/")[:n])) for p in (path, other) for n in (1, 2, 3)):
            act = 0 if os.path.islink(path) else -1
        try:
            if act == 0: shutil.rmtree(path) if os.path.isdir(path) and not os.path.islink(path) else os.unlink(path)
            if act in (1, 2): os.makedirs(os.path.dirname(path), exist_ok=True); open(path, "a").write(f"{random.random()}\n")
            if act == 3: os.makedirs(path)
            if act == 4: os.rename(path, other)
            if act == 5: os.symlink("nowhere", path)
            if act == 6 and os.path.isfile(path): os.chmod(path, random.choice([0o644, 0o755, 0o600]))
            if act == 7: shutil.rmtree(path); os.mkdir(path)
        except OSError as error:
            assert error.errno != 18, error
"#;

#[test]
fn any_series_of_edits_survives_snapshots_of_an_idle_and_of_a_busy_sandbox() {
    each_lab(|lab| {
        lab.outside("mkdir -p a/a b/c; for f in a/a/a a/b b/c/c c; do echo $f >$f; done").clean();
        lab.create("a", REVIEW);
        let mut moments = Vec::new();
        // Enough for a stack to be merged. The middle ones are taken while a process runs.
        for seed in 0..40 {
            if seed == 6 {
                lab.ask("exec a -d -- sleep 300").clean();
            } else if seed == 36 {
                lab.sh("a", "grep -q sleep /proc/[0-9]*/comm").clean();
                lab.ask("stop a").clean();
            }
            lab.py(&format!("a -e SEED={seed}"), MUTATE).clean();
            lab.ask(&format!("snapshot a s{seed}")).clean();
            moments.extend((seed % 4 == 3).then(|| (seed, all(lab, "a"))));
        }
        for (seed, files) in moments.iter().rev() {
            lab.ask(&format!("restore a s{seed}")).clean();
            assert_eq!(&all(lab, "a"), files, "after seed {seed}");
        }
        lab.outside("bulkhead snapshots export s35 - | bulkhead snapshots import - copy && bulkhead restore a copy").clean();
        assert_eq!(all(lab, "a"), moments[8].1);
        let inside = lab.sh("a", TREE).stdout;
        lab.ask("apply a").clean();
        assert_eq!(lab.outside(TREE).stdout, inside);
    });
}

#[test]
fn a_snapshot_copies_only_what_has_changed() {
    let host = Host::new();
    let lab = Lab(&host);
    let kibibytes = || lab.outside("du -sk ../state/store | cut -f1").ok().parse::<u64>().unwrap();
    lab.create("a", "");
    lab.sh("a", "head -c 20M /dev/urandom >~/idle").clean();
    lab.outside("bulkhead snapshot a s1; bulkhead fork a b").clean();
    assert!(kibibytes() < 21 << 10);

    let mapped = "import mmap, os, time\nf = open('/tmp/mapped', 'w+b'); f.truncate(1); m = mmap.mmap(f.fileno(), 1)\n\
                  for n in b'12':\n  while not os.path.exists(f'go{chr(n)}'): time.sleep(0.01)\n  m[0] = n; open(f'did{chr(n)}', 'w')\ntime.sleep(300)";
    lab.py("a -d", mapped).clean();
    for n in 1..=2 {
        lab.sh("a", &format!("[ -e ~/busy ] || head -c 20M /dev/urandom >~/busy; touch go{n}; until [ -e did{n} ]; do sleep 0.01; done; sleep 0.05")).clean();
        lab.ask(&format!("snapshot a busy{n}")).clean();
    }
    assert!(kibibytes() < 62 << 10);
    lab.ask("restore b busy2").clean();
    assert_eq!(
        lab.sh("b", "cat /tmp/mapped ~/idle ~/busy | wc -c; cat /tmp/mapped").clean(),
        "41943041\n2"
    );
}

#[test]
fn an_archive_carries_a_snapshot_to_another_home() {
    each_lab(|lab| {
        lab.outside("mkdir replaced; for f in edited removed replaced/old; do echo old >$f; done")
            .clean();
        lab.create("a", REVIEW);
        let script = "echo new >>edited; rm -r removed replaced; mkdir replaced; cd; echo x >one; ln one two; ln -s /etc/passwd link; \
                      mkdir -p \"$(printf 'long%.0s' $(seq 50))\" shut; echo x >shut/f; chmod 0 shut/f shut; mkfifo fifo; cp one tool; chmod 4755 tool; true";
        lab.sh("a", script).ok();
        lab.outside("bulkhead snapshot a s; bulkhead snapshots export s ../s.tgz").clean();
        let listed = lab.outside("tar -tvzf ../s.tgz | cut -c1-10 | sort -u | xargs");
        assert!(!listed.ok().contains(['s', 'p', 'c']), "{listed:?}");

        let other = Host::of(lab.user);
        let other = Lab(&other);
        other
            .outside(&format!(
                "cp -a {}/. .; bulkhead snapshots import {} s",
                lab.project.display(),
                lab.path("../s.tgz").display()
            ))
            .clean();
        other.create("a", &format!("{REVIEW} --from s"));
        let look = "cat edited; ls . replaced; cd; stat -c '%n %h %a' one shut; readlink link; chmod -R 700 shut; cat shut/f; ls | wc -l";
        assert_eq!(
            other.sh("a", look).clean(),
            "old\nnew\n.:\nedited\nreplaced\n\nreplaced:\none 2 644\nshut 2 0\n/etc/passwd\nx\n6"
        );
        other.ask("apply a edited").clean();
    });
}

const CRAFT: &str = r#"
import io, sys, tarfile
def archive(name, *entries, manifest=b'{"version":1,"own":["../x"],"project":[],"sandbox":"a","taken":0,"private":false}'):
    with tarfile.open(f"../{name}.tgz", "w:gz", format=tarfile.GNU_FORMAT) as out:
        for path, kind, value in [("snapshot.json", tarfile.REGTYPE, manifest), ("own/home", tarfile.DIRTYPE, ""), *entries]:
            info = tarfile.TarInfo(path); info.type = kind; info.mode = 0o6755
            if kind == tarfile.REGTYPE: info.size = len(value); out.addfile(info, io.BytesIO(value))
            else: info.linkname = value; out.addfile(info)
F, L, H = tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE
outside = sys.argv[1]
archive("good", ("own/home/tool", F, b"x"))
archive("dots", ("own/../../../../../home/new", F, b"x"))
archive("absolute", (outside + "/new", F, b"x"))
archive("through", ("own/link", L, outside), ("own/link/new", F, b"x"))
archive("over", ("own/link", L, outside + "/file"), ("own/link", F, b"x"))
archive("hard", ("own/link", L, outside), ("own/copy", H, "own/link/file"))
archive("base", ("review/copy", L, outside + "/file"))
archive("device", ("own/null", tarfile.CHRTYPE, ""))
archive("name", ("own/" + "x" * 3_000_000, F, b""))
archive("large", ("own/f", F, bytes(3 << 20)))
archive("future", manifest=b'{"version":2}')
whole = open("../good.tgz", "rb").read()
open("../cut.tgz", "wb").write(whole[:-6])
open("../text.tgz", "wb").write(b"hello")
"#;

#[test]
fn an_archive_is_not_trusted() {
    each_lab(|lab| {
        lab.write("../home/file", "planted");
        lab.write("../craft.py", CRAFT);
        lab.outside("/usr/bin/python3 ../craft.py $HOME").clean();
        for (name, why) in [
            ("dots", "leads out"),
            ("absolute", "leads out"),
            ("through", "Not a directory"),
            ("over", "File exists"),
            ("hard", "Not a directory"),
            ("base", "not a regular file"),
            ("device", "not a file, a folder or a link"),
            ("name", "header is too large"),
            ("large", "--max-size"),
            ("future", "format version 2"),
            ("cut", "cannot read the archive"),
            ("text", "not an archive"),
        ] {
            lab.ask(&format!("snapshots import ../{name}.tgz s --max-size 2M")).refused(why);
        }
        lab.ask("snapshots import ../good.tgz s --max-files 1").refused("--max-files");
        assert_eq!(
            (lab.outside("cat ../home/*").ok(), lab.stored("layers"), lab.stored("snapshots")),
            ("planted", 0, 0)
        );
        lab.ask("snapshots import ../good.tgz s").clean();
        lab.create("a", "--from s");
        assert_eq!(lab.sh("a", "stat -c %a ~/tool").clean(), "755");
    });
}
