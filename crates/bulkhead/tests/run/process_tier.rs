//! The `process` tier, where nothing but Landlock, the filter and the broker stand around a command.

use std::fs;
use std::io::ErrorKind;
use std::net::{TcpListener, UdpSocket};
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::path::Path;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::screen::Screen;
use crate::support::{Host, Ran, Running, each_caller, eventually};

const RUN: &str = "run --tier process --cpus none";
/// Prints how each of the program's lines ends.
const TRY: &str = "import errno, fcntl, os, resource, socket, sys\nfrom socket import *\nfor line in sys.argv[1].splitlines():\n  \
                   try: exec(line.strip()); print('ok', end=' ')\n  except OSError as error: print(errno.errorcode[error.errno], end=' ')";

fn bare(host: &Host, flags: &str, script: &str) -> Ran {
    Ran::of(host.bulkhead(&format!("{RUN} {flags} -- sh -c")).arg(script))
}

fn tries(host: &Host, flags: &str, lines: &str) -> String {
    Ran::of(host.bulkhead(&format!("{RUN} {flags} -- /usr/bin/python3 -c")).args([TRY, lines]))
        .ok()
        .into()
}

fn is_gone(pid: &str) -> bool {
    !Path::new("/proc").join(pid).exists()
}

#[test]
fn it_runs_where_there_are_no_user_namespaces_and_is_never_chosen_unasked() {
    each_caller(|host| {
        let without = |words: &str| {
            host.outside(&format!("unshare -Ur sh -c 'echo 0 >/proc/sys/user/max_user_namespaces; exec bulkhead {words} -- echo ran'"))
        };
        without("run").refused("user namespaces are switched off");
        let doctor = host.outside(
            "unshare -Ur sh -c 'echo 0 >/proc/sys/user/max_user_namespaces; bulkhead doctor --json'",
        );
        let tiers = &serde_json::from_str::<Value>(&doctor.stdout).unwrap()["tiers"];
        assert_eq!(
            [&tiers[0]["state"], &tiers[1]["state"]],
            ["unavailable", "enforced"],
            "{tiers}"
        );
        assert_eq!(without(&format!("{RUN} --report ../report.json")).clean(), "ran");
        let report: Value = serde_json::from_str(&host.read("../report.json")).unwrap();
        assert_eq!(
            [&report["tier"], &report["layers"]["namespaces"], &report["layers"]["landlock"]],
            ["process", "unavailable", "enforced"]
        );
        let manual = include_str!("../../../../docs/process-tier.md");
        let caveats = report["caveats"].as_array().unwrap();
        assert!(
            caveats.len() > 1
                && caveats.iter().all(|it| manual.contains(&it.as_str().unwrap()[1..])),
            "{caveats:?}"
        );
    });
}

#[test]
fn what_it_cannot_enforce_is_refused_by_name() {
    let host = Host::new();
    host.write(".env", "planted");
    host.write("../data/inner/file", "");
    host.write("../strict.toml", "require = ['namespaces']");
    host.write("named.toml", "");
    for (flags, words) in [
        ("--hide .env", "hiding"),
        ("--policy named.toml", "hiding"),
        ("--mount ../data:rw --mount ../data/inner", "read-only"),
        ("--mount ../data:/data", "--mount at another path"),
        ("--workspace-mode review", "review"),
        ("--volume a:/a", "--volume"),
        ("--publish 8000", "--publish"),
        ("--tmpfs-size 1M", "--tmpfs-size"),
        ("--policy ../strict.toml", "requires namespaces"),
    ] {
        bare(&host, flags, "echo ran").refused(words);
    }
    Ran::of(&mut host.bulkhead("create --name a --tier process")).refused("a long-lived sandbox");
    bare(&host, "--workspace-mode ro --hide .env", "ls -A; cat .env")
        .fails(".env: Permission denied");
}

#[test]
fn it_changes_nothing_but_its_grants() {
    each_caller(|host| {
        let key = host.write("../home/key", "planted");
        let data = host.write("../data/file", "granted");
        host.write("own", "");
        host.link("link", &key);
        let (key, data) = (key.display(), data.display());
        let lines = |path: &str| {
            format!(
                "open('{path}').read()\nopen('{path}', 'a')\nos.chmod('{path}', 0o666)\nos.utime('{path}', (1, 1))\n\
                 os.chown('{path}', os.getuid(), -1)\nos.truncate('{path}', 1)\nos.fchmod(os.open('{path}', os.O_RDONLY), 0o666)\n\
                 os.link('{path}', 'linked')"
            )
        };
        let flags = "--mount ../data";
        assert_eq!(tries(host, flags, &lines("own")), "ok ok ok ok ok ok ok ok");
        assert_eq!(host.outside("stat -c '%a %s' own; rm linked").ok(), "666 1");
        assert_eq!(
            tries(host, flags, &lines(&data.to_string())),
            "ok EACCES EROFS EROFS EROFS EROFS EROFS EXDEV"
        );
        assert_eq!(
            tries(host, flags, &lines(&key.to_string())),
            "EACCES EACCES EROFS EROFS EROFS EROFS EACCES EXDEV"
        );
        assert!(
            tries(host, flags, &lines("link"))
                .starts_with("EACCES EACCES EROFS EROFS EROFS EROFS EACCES")
        );
        let rest = format!(
            "os.setxattr('{data}', 'user.a', b'')\nos.listdir('/tmp')\nos.listdir('../state')\nopen('/dev/ptmx')\nopen('/etc/shadow')"
        );
        assert_eq!(tries(host, flags, &rest), "ENOTSUP EACCES EACCES EACCES EACCES");
        assert_eq!(host.outside(&format!("stat -c '%a %s' {key} {data}")).ok(), "644 7\n644 7");
        bare(host, "", "grep -E '^Cap(Prm|Eff):' /proc/self/status | grep -v '0\\{16\\}'; cat /proc/$PPID/environ").fails("denied");
    });
}

#[test]
fn ordinary_work_gets_done_and_its_home_goes_with_it() {
    each_caller(|host| {
        host.write("../home/.gitconfig", "[user]\nname = A\nemail = a@example.com");
        let script = "set -e; git init -q; /usr/bin/python3 -m venv --without-pip venv; echo x >$(mktemp); mkdir ~/d; \
                      cp -a venv ~/d; tar -cf - venv | tar -xf - -C $TMPDIR; venv/bin/python -c 'import asyncio; asyncio.run(asyncio.to_thread(int))'; \
                      git commit -q --allow-empty -m done; git log --format=%an; chmod 0 ~/d; echo $HOME";
        let ran = bare(host, "", script);
        let (author, home) = ran.clean().split_once('\n').unwrap();
        assert_eq!((author, Path::new(home).parent().unwrap().exists()), ("A", false));
        assert!(
            bare(host, "", "echo x >.git/hooks/pre-commit")
                .stderr
                .contains("review them: .git/hooks/pre-commit")
        );

        let mut screen = Screen::new(host);
        assert!(
            screen
                .enter(&format!("bulkhead {RUN} -- sh -c 'stty size; echo tty >/dev/tty'"))
                .ends_with("24 80\r\ntty\r\n")
        );
    });
}

#[test]
fn it_reaches_no_socket_of_the_hosts() {
    each_caller(|host| {
        let (tcp, udp) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
        let (port, udp_port) = (tcp.local_addr().unwrap().port(), udp.local_addr().unwrap().port());
        let (unix, _datagrams) = (
            UnixListener::bind(host.path("host.sock")).unwrap(),
            UnixDatagram::bind(host.path("d.sock")).unwrap(),
        );
        host.own(&host.path("host.sock"));
        tcp.set_nonblocking(true).and(unix.set_nonblocking(true)).unwrap();
        // The clock of a file's birth is coarse.
        std::thread::sleep(std::time::Duration::from_millis(30));
        let reach = format!(
            "socket().connect(('127.0.0.1', {port}))\nsocket(AF_UNIX).connect('host.sock')"
        );
        let others = format!(
            "socket(AF_INET6).connect(('::ffff:127.0.0.1', {port}))\nsocket().sendto(b'x', MSG_FASTOPEN, ('127.0.0.1', {port}))\n\
             socket(AF_INET, SOCK_DGRAM).sendto(b'x', ('127.0.0.1', {udp_port}))\nsocketpair(AF_UNIX, SOCK_DGRAM)\n\
             s = socket(); s.bind(('127.0.0.1', 0)); s.listen()\ns = socket(AF_UNIX); s.bind('\\0own'); s.listen()\n\
             socket(AF_UNIX).connect('\\0own')\nsocket(AF_NETLINK, SOCK_RAW)"
        );
        assert_eq!(tries(host, "", &reach), "ECONNREFUSED EACCES");
        assert_eq!(
            tries(host, "", &others),
            "ECONNREFUSED ENOTSUP EPERM EACCES EACCES EACCES ECONNREFUSED EPERM"
        );
        assert_eq!(
            [tcp.accept().err(), unix.accept().err()].map(|it| it.map(|it| it.kind())),
            [Some(ErrorKind::WouldBlock); 2]
        );

        assert_eq!(tries(host, &format!("--host-port {port} --mount host.sock"), &reach), "ok ok");
        eventually("both arrive", || tcp.accept().is_ok() && unix.accept().is_ok());
        let own = "s = socket(AF_UNIX); s.bind('own.sock'); s.listen(); c = socket(AF_UNIX); c.connect('own.sock'); s.accept()";
        assert_eq!(tries(host, "", own), "ok");
    });
}

#[test]
fn it_acts_on_no_process_but_its_own() {
    each_caller(|host| {
        let other = Running::of(host.command("sleep").arg("300"));
        let lines = |pid: &str| {
            format!(
                "p = {pid}; os.kill(p, 0)\nos.setpriority(os.PRIO_PROCESS, p, 19)\nresource.prlimit(p, resource.RLIMIT_CORE, (0, 0))\n\
                 os.sched_setaffinity(p, os.sched_getaffinity(0))\nopen(f'/proc/{{p}}/environ').read()"
            )
        };
        assert_eq!(
            tries(host, "", &lines(&other.child.id().to_string())),
            "EPERM EPERM EPERM EPERM EACCES"
        );
        assert_eq!(
            tries(host, "", &lines("os.spawnl(os.P_NOWAIT, '/bin/sleep', 'sleep', '300')")),
            "ok ok ok ok ok"
        );
        bare(host, "", "ipcmk -M 1").fails("not implemented");
    });
}

#[test]
fn nothing_outlives_it_however_it_ends() {
    each_caller(|host| {
        let leave = "(setsid sleep 300 & echo $!)";
        assert!(is_gone(bare(host, "", leave).clean()));
        let timed = bare(host, "--timeout 500ms", &format!("{leave}; kill -STOP $PPID; sleep 300"));
        assert!(timed.code == 124 && is_gone(timed.stdout.trim()), "{timed:?}");
        let orphaned = bare(host, "", &format!("{leave}; kill -KILL $PPID; sleep 0.1"));
        assert!(is_gone(orphaned.stdout.trim()), "{orphaned:?}");

        let mut killed = Running::of(
            host.bulkhead(&format!("{RUN} -- sh -c"))
                .arg(format!("{leave}; echo $TMPDIR; sleep 300")),
        );
        let (sleeper, temporary) = (killed.line(), killed.line());
        killed.signal(Signal::KILL);
        eventually("it is gone", || is_gone(&sleeper));
        killed.wait();
        bare(host, "", "true").clean();
        eventually("its home is gone", || fs::metadata(&temporary).is_err());
    });
}
