//! The walls: namespaces, identity, the filter, and what a command inherits.

use std::collections::BTreeMap;

use serde_json::json;

use crate::support::{Host, Ran, descendants, each_caller, tier};

fn status_field<'a>(status: &'a str, name: &str) -> &'a str {
    status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(":\t")).unwrap()
}

#[test]
fn every_namespace_is_the_sandboxs_own() {
    each_caller(|host| {
        let script = "cd /proc/self/ns && readlink pid net mnt uts ipc user cgroup";
        let (inside, outside) = (host.run("", script), host.outside(script));
        assert_eq!(inside.clean().lines().count(), 7);
        assert!(inside.ok().lines().zip(outside.ok().lines()).all(|(ours, theirs)| ours != theirs));
        assert_eq!(host.run("", "hostname; echo /proc/[0-9]*").clean(), "sandbox\n/proc/1 /proc/2");
    });
}

#[test]
fn the_command_and_init_have_no_privilege() {
    each_caller(|host| {
        for process in ["self", "1"] {
            let status = host.run("", &format!("cat /proc/{process}/status"));
            let field = |name| status_field(status.clean(), name);
            for set in ["CapInh", "CapPrm", "CapEff", "CapBnd"] {
                assert_eq!(field(set), "0000000000000000", "{set} of {process}");
            }
            assert_eq!((field("Seccomp"), field("Uid")), ("2", "1000\t1000\t1000\t1000"));
            // gVisor does not show these.
            if tier::name() != "gvisor" {
                assert_eq!((field("NoNewPrivs"), field("CapAmb")), ("1", "0000000000000000"));
            }
        }
    });
}

#[test]
fn it_is_never_root_on_the_host_and_its_files_are_the_callers() {
    use std::os::unix::fs::MetadataExt;
    each_caller(|host| {
        let mut running = host.start("", "mkdir made; touch made/file; echo ready; read line");
        running.line();
        let others = descendants(running.child.id()).into_iter();
        let others = others.flat_map(|pid| std::fs::read_to_string(format!("/proc/{pid}/status")));
        let others: Vec<_> = others.filter(|status| !status.contains("(zombie)")).collect();
        assert!(others.len() >= 2);
        for status in others {
            for ids in ["Uid", "Gid", "Groups"] {
                assert!(
                    status_field(&status, ids).split_whitespace().all(|id| id != "0"),
                    "{status}"
                );
            }
        }
        assert_eq!(host.path("made/file").metadata().unwrap().uid(), host.uid());
    });
}

#[test]
fn the_user_has_a_name_and_a_home_whoever_the_caller_is() {
    each_caller(|host| {
        let program = "import os, pwd, subprocess
me = pwd.getpwuid(os.getuid())
print(me.pw_name == subprocess.getoutput('whoami'), me.pw_dir == os.environ['HOME'], os.listdir(me.pw_dir))
open(me.pw_dir + '/file', 'w')";
        assert_eq!(host.python("", program).clean(), "True True []");
    });
}

#[test]
fn only_the_scratch_folders_and_the_workspace_are_writable() {
    each_caller(|host| {
        let script = "for at in / /usr /etc /dev /home /var /sys /proc/sys/kernel .. . ~ /tmp /var/tmp /run /dev/shm
            do touch $at/probe 2>/dev/null && echo $at; done; echo x >/proc/sys/kernel/hostname";
        let ran = host.run("", script);
        // The workspace's parent is only a path in the sandbox's own /var/tmp.
        assert_eq!(ran.stdout, "..\n.\n/home/user\n/tmp\n/var/tmp\n/run\n/dev/shm\n");
        ran.fails(if tier::name() == "gvisor" {
            "Permission denied"
        } else {
            "Read-only file system"
        });
        assert!(!host.path("../probe").exists());
    });
}

#[test]
fn dev_is_minimal_and_proc_is_masked() {
    each_caller(|host| {
        let devices = "fd full null ptmx pts random shm stderr stdin stdout tty urandom zero";
        assert_eq!(host.run("", "echo $(ls /dev)").clean(), devices);
        let masked = "/proc/cmdline /proc/kallsyms /proc/interrupts";
        assert_eq!(host.run("", &format!("cat {masked} /proc/keys /proc/timer_list")).clean(), "");
        assert_eq!(host.outside(&format!("grep -l . {masked}")).ok().lines().count(), 3);
        // The devices are the host's, and an unprivileged caller's command has no say over them.
        host.run("", "chmod 600 /dev/null").fails("");
    });
}

#[test]
fn a_server_binds_a_port_below_1024() {
    each_caller(|host| {
        let program = "import socket
server = socket.create_server(('127.0.0.1', 80))
socket.create_connection(('localhost', 80)).send(b'hi')
print(server.accept()[0].recv(2).decode())";
        assert_eq!(host.python("", program).clean(), "hi");
    });
}

/// Makes each call with arguments that do nothing, and prints its `errno`.
const PROBE: &str = r#"
#define _GNU_SOURCE
#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <signal.h>
#include <unistd.h>
#define AS(label, name, ...) printf(label " %s\n", syscall(SYS_##name, __VA_ARGS__) < 0 ? strerrorname_np(errno) : "ok")
#define TRY(name, ...) AS(#name, name, __VA_ARGS__)
int main(void) {
    TRY(ptrace, 16, -1, 0, 0);
    TRY(process_vm_readv, getpid(), 0, 0, 0, 0, 0);
    TRY(keyctl, -1, 0, 0, 0, 0);
    TRY(add_key, 0, 0, 0, 0, 0);
    TRY(request_key, 0, 0, 0, 0);
    TRY(unshare, 0);
    TRY(setns, -1, 0);
    TRY(mount, 0, 0, 0, 0, 0);
    TRY(umount2, 0, -1);
    TRY(open_tree, -1, "", 0);
    TRY(fsconfig, -1, 0, 0, 0, 0);
    TRY(mount_setattr, -1, 0, -1, 0, 0);
    TRY(chroot, 0);
    TRY(clone, CLONE_NEWUSER | CLONE_FS, 0, 0, 0, 0);
    TRY(clone3, 0, 0);
    TRY(bpf, -1, 0, 0);
    TRY(io_uring_setup, 0, 0);
    TRY(userfaultfd, -1);
    TRY(perf_event_open, 0, 0, -1, -1, -1);
    AS("tiocsti", ioctl, -1, TIOCSTI, 0);
    AS("tiocsti-wide", ioctl, -1, TIOCSTI | 1UL << 32, 0);
    AS("tioclinux", ioctl, -1, TIOCLINUX, 0);
    AS("vsock", socket, AF_VSOCK, -1, 0);
    AS("alg", socket, AF_ALG, -1, 0);
    AS("packet", socket, AF_PACKET, -1, 0);
#ifdef __x86_64__
    // getpid by the 32-bit gate, in a child because the answer may be a signal.
    fflush(stdout);
    if (!fork()) { long got = 20; __asm__ volatile("int $0x80" : "+a"(got)); _exit(got != getpid()); }
    int status;
    wait(&status);
    printf("i386 %s\n", status ? "EPERM" : "ok");
#endif
}
"#;

#[test]
fn the_filter_refuses_calls_that_the_kernel_would_take() {
    each_caller(|host| {
        host.write("probe.c", PROBE);
        host.outside("cc -o probe probe.c").clean();
        let answers = |ran: Ran| -> BTreeMap<String, String> {
            let pairs = ran.ok().lines().map(|line| line.split_once(' ').unwrap());
            pairs.map(|(call, answer)| (call.into(), answer.into())).collect()
        };
        let (inside, outside) =
            (answers(host.run("", "./probe")), answers(host.outside("./probe")));
        assert!(inside.len() >= 25);
        for (call, answer) in &inside {
            let expected = if call == "clone3" { "ENOSYS" } else { "EPERM" };
            assert_eq!(answer, expected, "{call}");
        }
        // A host may refuse a few of these by itself, such as `bpf` and the 32-bit gate.
        let alike: Vec<_> = inside.keys().filter(|call| inside[*call] == outside[*call]).collect();
        assert!(alike.len() <= 4, "refused outside too: {alike:?}");
    });
}

#[test]
fn tracing_is_refused_with_a_hint_until_it_is_allowed() {
    each_caller(|host| {
        let gdb = "gdb -q -nx -batch -ex run -ex 'quit $_exitcode' /bin/true";
        for script in ["strace -o /dev/null true", gdb] {
            host.run("", script).fails("--allow-tracing");
            host.run("--allow-tracing", script).ok();
        }
        tier::needs_own_pid_1();
        host.run("--allow-tracing", "strace -p 1").fails("Operation not permitted");
    });
}

#[test]
fn no_descriptor_variable_or_folder_is_inherited() {
    each_caller(|host| {
        host.write("../home/key", "planted");
        let leaky = "cd ~; export TOKEN=planted; exec 7<key 8<. 9</; $RUN --workspace ../project";
        let look = "-- sh -c 'pwd; ls /proc/$$/fd; env | grep planted; true'";
        let expected = format!("{}\n0\n1\n2", host.project.display());
        assert_eq!(host.outside(&format!("{leaky} {look}")).clean(), expected);
        assert!(
            host.outside(&format!("{leaky} --env TOKEN {look}")).ok().ends_with("TOKEN=planted")
        );
    });
}

#[test]
fn a_standard_stream_is_no_way_to_the_host() {
    each_caller(|host| {
        host.write("../home/key", "planted");
        host.outside("$RUN -- cat /dev/stdin/key <~").fails("Not a directory");
        host.outside("cat /dev/stdin/key <~").ok();
        host.outside("$RUN -- sh -c 'echo changed >/dev/stdin' <~/key").ok();
        assert_eq!(host.read("../home/key"), "planted");
        host.outside("$RUN -- sh -c 'echo new >/dev/stdout' >>~/key").ok();
        assert_eq!(host.read("../home/key"), "plantednew\n");
    });
}

#[test]
fn init_shows_neither_its_memory_nor_our_binary_nor_the_policy() {
    tier::needs_own_pid_1();
    each_caller(|host| {
        for entry in ["exe", "environ", "mem", "maps", "fd/3", "root/etc/passwd", "cwd/."] {
            host.run("--allow-tracing", &format!("head -c1 /proc/1/{entry}"))
                .fails("Permission denied");
        }
        host.run("", "head -c1 /proc/self/exe /proc/self/environ /proc/self/maps").ok();
        assert_eq!(host.run("--allow secret.test", r"tr -d '\0' </proc/1/cmdline").clean(), "init");

        // A script can name its own starter as its interpreter, which would then be Bulkhead.
        host.write("script", "#!/proc/self/exe --version\n");
        let ran = Ran::of(&mut host.bulkhead("run -- ./script"));
        assert_eq!((ran.code, &*ran.stdout), (126, ""));
    });
}

#[test]
fn landlock_stands_behind_the_mounts() {
    each_caller(|host| {
        // A read-only mount does not stop a write to a FIFO, so only Landlock refuses this.
        host.outside("mkdir ~/shared; mkfifo -m 666 ~/shared/fifo").ok();
        let open = "exec 3<>/shared/fifo";
        host.run("--mount ../home/shared:/shared", open).fails("Permission denied");
        host.run("--mount ../home/shared:/shared:rw", open).clean();
    });
}

#[test]
fn the_report_names_each_layer() {
    let (_, report) = Host::new().report("--name first", "head -c 20M /dev/zero >/tmp/file");
    assert_eq!((&report["name"], &report["tier"]), (&json!("first"), &json!(tier::name())));
    assert_eq!(report["exit"], json!({"code": 0, "reason": "exited"}));
    for layer in ["namespaces", "seccomp", "capabilities", "no_new_privs", "landlock", "cgroups"] {
        let lacking = layer == "landlock" && tier::name() == "gvisor";
        assert_eq!(
            report["layers"][layer],
            if lacking { "unavailable" } else { "enforced" },
            "{layer}"
        );
    }
    assert!(report["usage"]["peak_memory_bytes"].as_u64().unwrap() > 20 << 20);
}

#[test]
fn what_cannot_be_enforced_is_refused_and_reported() {
    let host = Host::new();
    host.write("../strict.toml", "require = ['apparmor']\nworkspace.path = 'project'");
    for (flags, words) in [("--policy ../strict.toml", "apparmor"), ("--memory lots", "lots")] {
        let (ran, report) = host.report(flags, "touch ran");
        ran.refused(words);
        assert_eq!(report["exit"], json!({"code": 125, "reason": "setup_failed"}));
    }
    assert!(!host.path("ran").exists());
    host.write("../strict.toml", "require = ['landlock', 'cgroups']\nworkspace.path = 'project'");
    host.run("--policy ../strict.toml", "true").clean();
}

#[test]
fn a_report_in_the_workspace_cannot_be_redirected_or_forged() {
    each_caller(|host| {
        let victim = host.write("../home/victim", "untouched");
        host.run("--report out.json", &format!("ln -s {} out.json", victim.display())).clean();
        assert_eq!(host.read("../home/victim"), "untouched");
        assert!(host.read("out.json").contains(r#""reason": "exited""#));

        host.folder("logs");
        let forge = "mv logs old; mkdir logs; echo forged >logs/out.json";
        host.run("--report logs/out.json", forge).refused("was replaced");
        host.run("--report missing/out.json", "echo ran").refused("cannot write the report");
        assert!(host.outside("$RUN --report /dev/stdout -- true | cat").ok().contains("layers"));
    });
}

#[test]
fn without_user_namespaces_the_command_does_not_run() {
    each_caller(|host| {
        // The limit is that of a namespace of the test's own.
        let limited = "unshare -Ur sh -c \"echo $1 >/proc/sys/user/max_user_namespaces; \
                       exec unshare -U --map-user=7 --map-group=7 $RUN -- echo ran\"";
        host.outside(&format!("set 1; {limited}")).refused("limit on namespaces");
        assert_eq!(host.outside(&format!("set 9; {limited}")).ok(), "ran");
        // Inside a sandbox a filter forbids them, as stock Docker's does.
        let nested = host.run("--mount ../bin/bulkhead:/bulkhead", "/bulkhead run -- echo ran");
        nested.refused("a seccomp filter around Bulkhead forbids user namespaces");
    });
}

#[test]
fn a_root_callers_sandbox_cannot_leave_a_set_id_file() {
    each_caller(|host| {
        let ran = host.run("", "cp /bin/true tool && chmod 4755 tool");
        match host.uid() {
            0 => ran.fails("Operation not permitted"),
            _ => _ = ran.clean(),
        }
    });
}
