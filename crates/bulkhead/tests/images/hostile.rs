//! Images that were made to do harm. The bait is a folder of the test's own.

use std::fs;

use crate::shop::{Shop, stock};
use crate::support::{Host, Ran, each_caller};

/// Makes `image.tar` of BusyBox and what the Python in `body` adds, and imports it as `bad`.
fn import(host: &Host, flags: &str, body: &str) -> Ran {
    let program = format!(
        r#"
import io, tarfile
from tarfile import CHRTYPE, DIRTYPE, FIFOTYPE, LNKTYPE, REGTYPE, SYMTYPE, TarInfo
bait, project = "{}", "{}"
out = tarfile.open("../image.tar", "w:gz", compresslevel=1)
def add(name, kind=REGTYPE, data=b"", **fields):
    entry = TarInfo(name)
    entry.type, entry.size = kind, len(data)
    for field in fields.items():
        setattr(entry, *field)
    out.addfile(entry, io.BytesIO(data))
def link(name, target):
    add(name, SYMTYPE, linkname=target)
out.add("/bin/busybox", "bin/sh")
{body}
out.close()"#,
        host.write("../bait/secret", "made-up").parent().unwrap().display(),
        host.project.display()
    );
    Ran::of(host.command("python3").args(["-c", &program])).clean();
    let ran = Shop::empty().sh(host, &format!("bulkhead image import ../image.tar bad {flags}"));
    is_untouched(host);
    ran
}

fn is_untouched(host: &Host) {
    assert_eq!(fs::read_dir(host.path("../bait")).unwrap().count(), 1);
    assert_eq!(host.read("../bait/secret"), "made-up");
}

fn run(host: &Host, words: &str, script: &str) -> Ran {
    let ran = Shop::empty().sh(host, &format!("bulkhead {words} -- /bin/sh -ec '{script}'"));
    is_untouched(host);
    ran
}

#[test]
fn an_archive_writes_nothing_outside_its_image() {
    each_caller(|host| {
        for (body, expected) in [
            ("add('../' * 9 + bait + '/new')", "could lead out"),
            ("add('a', LNKTYPE, linkname='../' * 9 + bait + '/secret')", "could lead out"),
            ("add('a', LNKTYPE, linkname=bait + '/secret')", "hard link to no file"),
            ("link('a', bait); add('b', LNKTYPE, linkname='a/secret')", "hard link to no file"),
            ("add('b', LNKTYPE, linkname='bin')", "hard link to no file"),
            ("add('bin/.wh...')", "names no file"),
            ("link('.', bait)", "the root must be a folder"),
            ("link('a', 'b'); link('b', 'a'); add('a/c')", "loop"),
            ("add('\\x1b[2J/../a')", r"\u{1b}[2J"),
        ] {
            import(host, "", body).refused(expected);
            assert_eq!(stock(host)[0], 0);
        }
        // These are all taken to mean the image's own paths.
        let body = "add(bait + '/new', data=b'1'); link('a', bait); add('a/.wh.secret'); \
            link('b', '../' * 9 + bait); add('b/more', data=b'2'); \
            link('c', bait + '/secret'); add('c', data=b'3')";
        import(host, "", body).clean();
        let shown = run(host, "run --image bad", "cat /c; test ! -e /a/secret");
        assert_eq!(shown.clean(), "3");
        let stored =
            host.outside("cd ../state/images/images/*/root; cat .${HOME%/*}/bait/{new,more}");
        assert_eq!(stored.clean(), "12");
    });
}

#[test]
fn no_set_id_bit_device_or_attribute_is_stored() {
    each_caller(|host| {
        let body = "add('setuid', mode=0o6755); add('null', CHRTYPE, devmajor=1, devminor=3); \
            add('pipe', FIFOTYPE); add('etc/kept', data=b'kept', mode=0); \
            add('etc', DIRTYPE, mode=0o2000, uid=7, pax_headers={ \
            'SCHILY.xattr.user.overlay.redirect': bait, 'SCHILY.xattr.trusted.overlay.opaque': 'y'})";
        import(host, "", body).clean();
        let odd = r"find ../state/images -perm /6000 -o ! -user $UID -o ! -type f,d,l";
        assert_eq!(host.outside(odd).clean(), "");
        let attributes = "import glob, os; print(*(os.listxattr(it) for it in \
            glob.glob('../state/images/images/*/root/etc')))";
        assert_eq!(Ran::of(host.command("python3").args(["-c", attributes])).clean(), "[]");
        assert_eq!(run(host, "run --image bad", "test -x /setuid; cat /etc/kept").clean(), "kept");
        host.outside("bulkhead image rm bad").clean();
        assert_eq!(stock(host), [0; 4]);
    });
}

#[test]
fn links_where_the_sandbox_has_its_own_lead_nowhere() {
    each_caller(|host| {
        host.outside("git init -q .").ok();
        let all = "['etc', 'tmp', 'proc', 'dev', 'sys', 'home', 'run', 'root', 'var']";
        for body in [
            format!("for name in {all}: link(name, bait)"),
            format!("for name in {all}: link(name, '/bin')"),
            "for name in 'etc/passwd etc/hosts etc/resolv.conf etc/gitconfig etc/bulkhead \
             etc/ssl/certs/ca-certificates.crt'.split(): link(name, bait + '/secret')\n\
             link('var/tmp', '/proc'); link('var/run', bait); link('home/user', bait)"
                .into(),
            "link(project, bait)".into(),
        ] {
            import(host, "", &body).clean();
            let script = "echo x > /tmp/a; echo x > ~/a; echo x > made; test -d /proc/1; \
                test -c /dev/null; ! echo x 2>/dev/null > .git/hooks/a; whoami; \
                cat /etc/passwd /etc/hosts $SSL_CERT_FILE; ! cat /etc/secret /home/secret 2>&1";
            let ran = run(host, "run --image bad --allow a.test --inspect all", script);
            assert!(ran.ok().starts_with("user\n") && !ran.stdout.contains("made-up"), "{ran:?}");
            assert!(!host.path(".git/hooks/a").exists());
            fs::remove_file(host.path("made")).unwrap();

            let build = "image build built --from bad --allow a.test --inspect all";
            run(host, build, "echo x > /etc/new; cat /etc/hosts | grep -q localhost").ok();
        }
    });
}

#[test]
fn bombs_stop_at_the_stated_limits() {
    let host = Host::new();
    let (large, many) = ("add('zeros', data=bytes(30 << 20))", "for n in range(500): add(f'{n}')");
    for (flags, body, expected) in [
        ("--max-size 20M", large, "--max-size"),
        ("--max-files 400", many, "--max-files"),
        ("--max-files 400", "for n in range(9): add(f'{n}/' * 100 + 'a')", "--max-files"),
        ("", "e = TarInfo('a'); e.size = 1 << 50; out.addfile(e)", "--max-size"),
        ("", "add('a/' * 200 + 'a')", "128 deep"),
        ("", "add('a', pax_headers={'comment': 'x' * (9 << 20)})", "exceeds 1 MiB"),
    ] {
        import(&host, flags, body).refused(expected);
        host.outside("bulkhead image prune").clean();
        assert_eq!(stock(&host), [0; 4], "{body}");
    }
    import(&host, "--max-size 40M --max-files 600", &format!("{large}\n{many}")).clean();
}
