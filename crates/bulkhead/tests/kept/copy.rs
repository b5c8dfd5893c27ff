//! `cp`.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::support::lab::each_lab;
use crate::support::{Running, eventually};

#[test]
fn a_file_goes_in_is_changed_and_comes_out_as_the_callers() {
    each_lab(|lab| {
        lab.create("a", "--workspace-mode none");
        lab.write("file", "#!/bin/sh\n");
        lab.ask("cp file a:").clean();
        lab.sh("a", "echo more >>~/file; test -x ~/file -a -O ~/file").clean();
        lab.ask("stop a").clean();
        lab.ask("cp a:~/file back").clean();
        let back = fs::metadata(lab.path("back")).unwrap();
        assert_eq!(
            (&*lab.read("back"), back.uid(), back.mode() & 0o777),
            ("#!/bin/sh\nmore\n", lab.uid(), 0o755)
        );
        assert!(lab.ask("audit show a").ok().contains("copy from ~/file"));
    });
}

#[test]
fn folders_follow_the_rules_of_docker_cp() {
    each_lab(|lab| {
        lab.outside("mkdir -p src/in; echo 1 >src/in/f; ln src/in/f src/same; ln -s in/f src/link; truncate -s 1T src/sparse").clean();
        lab.create("a", "");
        lab.outside("set -e; for pair in 'src a:/tmp' 'src a:/tmp/named' 'src/. a:/tmp/named/in' 'src/in/f a:/tmp/src/link'; do bulkhead cp $pair; done").clean();
        // Unless it stayed sparse, the last file would not fit.
        let listed = lab.sh("a", "cd /tmp; stat -c '%n %F %h' src/link named/link named/same named/in/in/f; stat -c %s named/sparse");
        assert_eq!(
            listed.clean(),
            "src/link regular file 1\nnamed/link symbolic link 1\nnamed/same regular file 2\nnamed/in/in/f regular file 2\n1099511627776"
        );
        lab.ask("cp a:. src/in/copy").clean();
        assert!(
            lab.path("src/in/copy/src/in/f").exists()
                && !lab.path("src/in/copy/src/in/copy").exists()
        );
        lab.ask("cp a:/tmp/absent .").refused("/tmp/absent: No such file");
        lab.ask("cp src/same a:/tmp/absent/").refused("No such file");
        lab.ask("cp src a:/tmp/src/same").refused("a file or a link is in its place");
        lab.ask("cp src ./with:colon").refused("NAME:PATH");
    });
}

#[test]
fn a_copy_has_the_sandboxs_rights_and_makes_nothing_special() {
    each_lab(|lab| {
        lab.write(".env", "planted");
        let data = lab.write("../data/file", "granted").with_file_name("");
        lab.create("a", &format!("--hide .env --mount {}:/data", data.display()));
        lab.ask("cp a:.env ../copy").clean();
        assert_eq!(lab.read("../copy").trim(), "");
        lab.ask("cp .env a:/data/file").refused("Read-only");
        lab.ask("cp a:/data/file ../copy").clean();
        lab.ask("cp a:/proc/1/environ ../copy").refused("/proc");
        lab.ask("cp a:/proc ../proc").refused("/proc");

        lab.outside("mkdir in; echo x >in/tool; chmod 6755 in/tool; bulkhead cp in a:/tmp").clean();
        assert_eq!(
            lab.sh(
                "a",
                "stat -c %a /tmp/in/tool; mkfifo /tmp/in/fifo; chmod u+s /tmp/in/tool; true"
            )
            .ok(),
            "755"
        );
        assert!(lab.ask("cp a:/tmp/in ../out").stderr.contains("not copied: out/fifo"));
        assert!(lab.ask("cp a:/dev/zero ../out").stderr.contains("not copied: zero"));
        assert_eq!(lab.outside("stat -c '%n %a' ../out/*").ok(), "../out/tool 755");
    });
}

#[test]
fn a_link_reaches_nothing_on_the_host() {
    each_lab(|lab| {
        let home = lab.write("../home/file", "planted").with_file_name("");
        lab.write("new", "new");
        lab.create("a", "");
        let up = "../".repeat(20);
        let home = home.display();
        lab.sh("a", &format!("ln -s {home} /tmp/abs; ln -s {up}{home} /tmp/rel; ln -s /proc/self/root{home} /tmp/magic; ln -s {home} out; ln -s {home}/file leaf; mkdir /tmp/d; echo x | tee /tmp/d/file /tmp/f")).ok();
        for link in ["abs", "rel", "magic"] {
            lab.ask(&format!("cp a:/tmp/{link}/file ../copy")).refused("cannot read");
            lab.ask(&format!("cp new a:/tmp/{link}/file")).refused("cannot write");
        }
        // The workspace is the sandbox's too, so a link there is not the user's choice.
        lab.ask("cp a:/tmp/d/. out").refused("a sandbox could have made that link");
        lab.ask("cp out/file a:/tmp").refused("a sandbox could have made that link");
        lab.ask("cp a:/tmp/f leaf").refused("a sandbox could have made that link");
        lab.sh("a", "mkdir /tmp/d/out; echo x | tee /tmp/d/leaf /tmp/d/out/file").ok();
        lab.ask("cp a:/tmp/d/. .").refused("a file or a link is in its place");
        assert_eq!((&*lab.read("leaf"), lab.outside("cat ../home/*").ok()), ("x\n", "planted"));
        lab.ask("cp a:/tmp/d/file ../home").clean();
        assert_eq!(lab.read("../home/file"), "x\n");
    });
}

#[test]
fn a_link_that_is_swapped_in_meanwhile_reaches_nothing_either() {
    each_lab(|lab| {
        let home = lab.write("../home/file", "planted").with_file_name("");
        lab.write("in/swapped/file", "new");
        lab.create("a", "");
        let program = format!(
            "import ctypes, os\nos.makedirs('/tmp/in/swapped'); open('/tmp/in/swapped/file', 'w').write('own')\n\
             os.symlink('{}', '/tmp/link'); open('ready', 'w'); swap = ctypes.CDLL(None).renameat2\n\
             while True: swap(-100, b'/tmp/in/swapped', -100, b'/tmp/link', 2)",
            home.display()
        );
        lab.py("a -d", &program).clean();
        eventually("it swaps", || lab.path("ready").exists());
        let copies = "for i in $(seq 25); do bulkhead cp a:/tmp/in ../out$i; bulkhead cp in a:/tmp; done 2>/dev/null; \
                      find ../out* -type f -exec cat {} +";
        let copied = lab.outside(copies).stdout;
        assert!(!copied.is_empty() && !copied.contains("planted"), "{copied}");
        assert_eq!(lab.outside("cat ../home/*").ok(), "planted");
    });
}

#[test]
fn a_watcher_inside_hears_of_a_copy_and_of_the_hosts_edit() {
    let watch = "import ctypes, os, sys\nc = ctypes.CDLL(None); fd = c.inotify_init()\n\
                 for folder in (b'/tmp', b'.'): c.inotify_add_watch(fd, folder, 0x88)\nprint('ready', flush=True)\n\
                 for name in (b'copied', b'edited'):\n  while name not in os.read(fd, 4096): pass\n  print(name.decode(), flush=True)";
    each_lab(|lab| {
        lab.create("a", "");
        lab.outside("echo x >../copied; bulkhead snapshot a s").clean();
        let mut watcher = Running::of(
            lab.executing("a --timeout 30s", r#"exec /usr/bin/python3 -c "$0""#).arg(watch),
        );
        assert_eq!(watcher.line(), "ready");
        lab.ask("cp ../copied a:/tmp").clean();
        assert_eq!(watcher.line(), "copied");
        lab.write("edited", "x");
        assert_eq!(watcher.line(), "edited");
    });
}
