//! What a sandbox sees of the host's files and sockets.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;

use crate::support::{Host, Ran, Running, each_caller};

#[test]
fn the_callers_home_is_out_of_reach_unless_mounted() {
    each_caller(|host| {
        let key = host.write("../home/.ssh/key", "planted");
        host.link("shortcut", &key);
        for path in [key.to_str().unwrap(), "../home/.ssh/key", "shortcut", "/etc/shadow"] {
            host.run("", &format!("cat {path}")).fails("No such file");
        }
        assert_eq!(host.run("--mount ~/.ssh/key", "cat shortcut").clean(), "planted");
    });
}

#[test]
fn workspace_modes_and_mount_rights_hold() {
    each_caller(|host| {
        host.write("file", "old");
        host.run("--workspace-mode ro", "cat file; echo new >file").fails("Read-only");
        let ran = host.run("--workspace-mode none", &format!("pwd; ls {}", host.project.display()));
        assert_eq!((ran.code, &*ran.stdout), (2, "/home/user\n"));
        host.run("", "echo new >file").clean();
        assert_eq!(host.read("file"), "new\n");

        host.folder("../home/data");
        host.run("--mount ~/data:/data", "touch /data/file").fails("Read-only");
        host.run("--mount ~/data:/data:rw", "touch /data/file").clean();
        assert!(host.path("../home/data/file").exists());
        host.run("--mount ~/missing", "true").refused("No such file");
        host.run("--mount /proc:/host", "true").refused("the host's processes");
    });
}

#[test]
fn a_whole_home_needs_its_flag_and_still_hides_our_state() {
    each_caller(|host| {
        host.write("../home/notes", "mine");
        for folder in ["~", "..", "/"] {
            host.run(&format!("--workspace {folder}"), "true").refused("--allow-broad-workspace");
        }
        host.write("bulkhead.toml", "");
        host.outside("bulkhead trust").ok();
        let broad = "--no-policy --workspace .. --allow-broad-workspace";
        let ran =
            host.run(broad, "cd ..; cat home/notes; ls state; mv state old || mkdir state/trust");
        assert_eq!(ran.stdout, "mine");
        ran.fails("Read-only");
        assert_eq!(host.outside("ls ../state").ok().lines().filter(|it| *it == "trust").count(), 1);
        host.run("--mount ../state/trust", "true").refused("Bulkhead's own state");
    });
}

#[test]
fn a_link_that_a_sandbox_could_have_planted_is_not_mounted() {
    each_caller(|host| {
        host.write("../home/.ssh/key", "planted");
        host.link("data", host.path("../home/.ssh"));
        host.run("--mount data:/data", "cat /data/key")
            .refused("a sandbox could have made that link");
        host.link("../home/data", ".ssh");
        assert_eq!(host.run("--mount ~/data:/data", "cat /data/key").clean(), "planted");
    });
}

#[test]
fn hidden_files_keep_their_contents_under_every_name() {
    each_caller(|host| {
        for name in [".env", "deep/er/.env.local", "keys/a.pem", "vault/x"] {
            host.write(name, "planted");
        }
        fs::hard_link(host.path(".env"), host.path("second-name")).unwrap();
        let hide = "--hide .env* --hide **/*.pem --hide /vault/";
        assert_eq!(host.run(hide, "grep -rl planted . | wc -l").clean(), "0");
        assert_eq!(host.run("", "grep -rl planted . | wc -l").clean(), "5");
        for change in ["echo x >.env", "rm .env", "mv .env other", "ln .env other", "mv vault open"]
        {
            host.run(hide, change).fails("");
        }
        host.run("--hide keys/a.pem", "mv keys elsewhere").fails("busy");
        assert_eq!(host.read(".env"), "planted");
    });
}

#[test]
fn the_policy_in_force_can_be_neither_read_nor_changed() {
    each_caller(|host| {
        let policy = "network.allow = ['planted.test']\n";
        host.write("bulkhead.toml", policy);
        host.run("", "true").refused("bulkhead trust");
        host.outside("bulkhead trust").ok();
        host.run("", "! grep planted bulkhead.toml").clean();
        for change in
            ["echo >>bulkhead.toml", "rm bulkhead.toml", "touch new; mv new bulkhead.toml"]
        {
            host.run("", change).fails("");
        }
        assert_eq!(host.read("bulkhead.toml"), policy);
        host.run("--no-policy", "grep planted bulkhead.toml").ok();
    });
}

fn listen(host: &Host, name: &str) -> UnixListener {
    host.folder(name.rsplit_once('/').map_or("", |(folder, _)| folder));
    let listener = UnixListener::bind(host.path(name)).unwrap();
    fs::set_permissions(host.path(name), fs::Permissions::from_mode(0o777)).unwrap();
    host.own(&host.path(name));
    listener
}

fn connect(path: &str) -> String {
    format!(
        "/usr/bin/python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect(\"{path}\")'"
    )
}

#[test]
fn a_host_socket_is_granted_only_by_its_own_path() {
    each_caller(|host| {
        let _listeners = ["../home/run/app.sock", "sub/app.sock"].map(|name| listen(host, name));
        host.run("", &connect("sub/app.sock")).fails("Error");
        host.run("--mount ~/run:/host:rw", &connect("/host/app.sock")).fails("Error");
        host.run("--mount ~/run/app.sock:/app.sock", &connect("/app.sock")).clean();
        host.run("--mount sub/app.sock", &connect("sub/app.sock")).clean();
    });
}

#[test]
fn an_engines_socket_is_never_reachable() {
    each_caller(|host| {
        for engine in ["docker.sock", "containerd.sock", "podman.sock", "crio.sock"] {
            let _listener = listen(host, &format!("../home/run/{engine}"));
            host.outside(&connect(&format!("../home/run/{engine}"))).clean();
            host.outside(&format!(
                "ln -sf run/{engine} ~/alias; ln -f ~/run/{engine} ~/linked; ln -f ~/linked inner"
            ))
            .clean();
            for source in [&format!("~/run/{engine}"), "~/alias", "~/linked"] {
                host.run(&format!("--mount {source}:/s"), "true").refused("container engine");
            }
            host.run("--mount ~/run:/host:rw", &connect(&format!("/host/{engine}"))).fails("Error");
            host.run("", &connect("inner")).fails("Error");
        }
        // An engine under another name is known by the variable that points to it.
        let _listener = listen(host, "../home/other/api");
        let named = "DOCKER_HOST=unix://$HOME/other/api $RUN";
        host.outside(&format!("{named} --mount ~/other/api -- true")).refused("container engine");
        host.outside(&format!("{named} --mount ~/other -- true")).refused("container engine");
        host.outside("$RUN --mount ~/other/api -- true").clean();
    });
}

#[test]
fn an_ssh_agent_answers_when_granted() {
    each_caller(|host| {
        // `ssh-keygen` refuses a user who has no name.
        let key = host.path("../home/key");
        let mut keygen = std::process::Command::new("ssh-keygen");
        Ran::of(keygen.args(["-qN", "", "-C", "mine", "-t", "ed25519", "-f"]).arg(&key)).clean();
        host.own(&key);
        let agent = host.path("../home/agent");
        let mut server = Running::of(host.command("ssh-agent").arg("-Da").arg(&agent));
        server.line();
        let with = |flags: &str| {
            let list = format!("$RUN --env SSH_AUTH_SOCK {flags} -- ssh-add -l");
            host.outside(&format!("export SSH_AUTH_SOCK=~/agent; ssh-add -q ~/key; {list}"))
        };
        with("").fails("No such file");
        assert!(with("--mount $SSH_AUTH_SOCK").ok().contains("mine"));
    });
}

#[test]
fn a_watcher_inside_sees_a_change_on_the_host() {
    each_caller(|host| {
        let watch = "require('fs').watch('.', (_, name) => { console.log(name); process.exit() }); console.log('ready')";
        host.write("watch.js", watch);
        let mut running = host.start("--timeout 20s", "node watch.js");
        assert_eq!(running.line(), "ready");
        host.write("edited", "text");
        assert_eq!(running.line(), "edited");
    });
}

#[test]
fn toolchains_on_the_path_work_without_their_credentials() {
    each_caller(|host| {
        host.write("../home/.cargo/bin/tool", "#!/bin/sh\necho cargo tool");
        host.write("../home/.cargo/credentials.toml", "planted");
        host.write("../home/conda/bin/other", "#!/bin/sh\ncat $(dirname $0)/../share/word");
        host.write("../home/conda/share/word", "conda tool");
        host.write("../home/conda/.condarc", "planted");
        host.folder("../home/conda/conda-meta");
        host.write("../home/.local/bin/third", "#!/bin/sh\necho ' and local'");
        host.write("../home/.local/share/keyrings/login", "planted");
        let run = |script: &str| {
            host.outside(&format!(
                "PATH=~/.cargo/bin:~/conda/bin:~/.local/bin:~:$PATH $RUN -- sh -c \"{script}\""
            ))
        };
        assert_eq!(
            run("tool; other; third; ! grep -r planted $HOME").clean(),
            "cargo tool\nconda tool and local"
        );
        run("touch $HOME/conda/bin/new").fails("Read-only");
    });
}

#[test]
fn paths_with_odd_bytes_work_and_stay_text() {
    use std::os::unix::ffi::OsStrExt;
    let host = Host::new();
    let folder = host.project.join(std::ffi::OsStr::from_bytes(b"a b\xff\n\x1b[2J"));
    fs::create_dir(&folder).unwrap();
    Ran::of(host.sandboxed("", "touch made").current_dir(&folder)).clean();
    assert!(folder.join("made").exists());
    let ran = host.run("", "cd a*; touch .envrc");
    assert!(ran.stderr.contains(r"\n\u{1b}[2J/.envrc") && !ran.stderr.contains('\x1b'), "{ran:?}");
}
