//! Exit statuses, signals, and what is left when a run ends.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};

use crate::support::{Host, Ran, Running, cgroups_of, each_caller, eventually, run_words, tier};

/// The host's processes that work in the project, or are a copy of this test's binary.
pub fn processes_of(host: &Host) -> Vec<u32> {
    let is_ours = |pid: &u32| {
        let leads_here = |link| {
            fs::read_link(format!("/proc/{pid}/{link}")).is_ok_and(|it| it.starts_with(&host.root))
        };
        leads_here("cwd") || leads_here("exe")
    };
    let names = fs::read_dir("/proc").unwrap().flatten();
    names.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(is_ours).collect()
}

#[test]
fn the_status_is_the_commands_own() {
    each_caller(|host| {
        assert_eq!(host.run("", "true").clean(), "");
        assert_eq!(host.run("", "exit 7").code, 7);
        let (ran, report) = host.report("", "kill -TERM $$; sleep 300");
        assert_eq!((ran.code, &report["exit"]["reason"]), (143, &"signal".into()));
    });
}

#[test]
fn a_command_that_cannot_start_says_why() {
    each_caller(|host| {
        host.write("plain", "echo from sh");
        host.write("foreign", "#!/opt/no/such/shell\n");
        for (program, code, words) in [
            ("no-such-program", 127, "not found in the sandbox"),
            ("./plain", 126, "Permission denied"),
            ("./foreign", 126, "its interpreter"),
        ] {
            let ran = Ran::of(&mut host.bulkhead(&format!("{} -- {program}", run_words())));
            assert_eq!(ran.code, code, "{program}");
            ran.fails(words);
        }
        assert_eq!(host.outside("chmod +x plain; $RUN -- ./plain").clean(), "from sh");
    });
}

#[test]
fn signals_to_bulkhead_reach_the_command() {
    each_caller(|host| {
        for (signal, name) in [(Signal::TERM, "TERM"), (Signal::INT, "INT"), (Signal::USR1, "USR1")]
        {
            let script = format!("trap 'echo caught; exit 0' {name}; echo ready; sleep 300 & wait");
            // Whatever started the tests may ignore some signals.
            let mut command = host.command("env");
            command
                .args(["--default-signal", "bulkhead"])
                .args(host.sandboxed("", &script).get_args());
            let mut running = Running::of(&mut command);
            assert_eq!(running.line(), "ready");
            running.signal(signal);
            assert_eq!((running.line(), running.wait()), ("caught".into(), Some(0)));
        }
        let mut running = host.start("", "echo ready; exec sleep 300");
        running.line();
        running.signal(Signal::TERM);
        assert_eq!(running.wait(), Some(143));
    });
}

#[test]
fn a_signal_that_the_caller_ignores_is_not_passed_on() {
    let host = Host::new();
    let mut nohup = host.command("nohup");
    nohup.arg("bulkhead").args(host.sandboxed("", "echo ready; read line; echo $line").get_args());
    let mut running = Running::of(&mut nohup);
    running.line();
    running.signal(Signal::HUP);
    running.send("alive");
    assert_eq!((running.line(), running.wait()), ("alive".into(), Some(0)));
}

#[test]
fn a_stop_and_a_continue_reach_the_command_without_a_terminal() {
    let host = Host::new();
    let mut running =
        Running::of(host.sandboxed("", "echo ready; read line; echo $line").process_group(0));
    running.line();
    let stopped =
        |pid: &u32| fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains(") T ");
    let group = Pid::from_child(&running.child);
    kill_process_group(group, Signal::TSTP).unwrap();
    // A guest's processes are not the host's.
    let seen = if ["native", "process"].contains(&&*tier::name()) { 2 } else { 1 };
    eventually("both stop", || processes_of(&host).iter().filter(|it| stopped(it)).count() == seen);
    kill_process_group(group, Signal::CONT).unwrap();
    running.send("again");
    assert_eq!((running.line(), running.wait()), ("again".into(), Some(0)));
}

#[test]
fn a_run_ends_with_its_command_whatever_is_left() {
    each_caller(|host| {
        // Its standard input stays open all the while.
        let mut running = host.start("", "sleep 300 & setsid sleep 300 & echo done");
        assert_eq!((running.line(), running.wait()), ("done".into(), Some(0)));
        assert_eq!(running.line(), "");
        eventually("nothing is left", || processes_of(host).is_empty());
    });
}

#[test]
fn init_reaps_orphans_and_cannot_be_killed() {
    tier::needs_own_pid_1();
    let script = "
        orphan=$(sh -c 'true & echo $!')
        kill -KILL 1; kill -STOP 1; kill -TERM 1
        while [ -e /proc/$orphan ]; do sleep 0.01; done
        echo reaped";
    assert_eq!(Host::new().run("--timeout 100s", script).clean(), "reaped");
}

#[test]
fn a_timeout_kills_all_descendants_frees_the_port_and_keeps_the_output() {
    each_caller(|host| {
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let script = "trap '' TERM; setsid busybox httpd -f -p 8000 & echo so far; wait";
        let (ran, report) = host.report(&format!("--timeout 2s --publish {port}:8000"), script);
        assert_eq!((ran.code, &*ran.stdout), (124, "so far\n"));
        ran.fails("--timeout");
        assert_eq!(report["exit"]["reason"], "timeout");
        std::net::TcpListener::bind(("127.0.0.1", port)).unwrap();
        eventually("nothing is left", || processes_of(host).is_empty());
    });
}

#[test]
fn a_timeout_holds_while_nobody_reads_the_output() {
    assert_eq!(Host::new().start("--timeout 300ms", "yes").wait(), Some(124));
}

#[test]
fn a_kill_at_any_moment_of_the_start_leaves_nothing() {
    each_caller(|host| {
        host.write(".env", "KEY=made-up");
        let mounts = || fs::read_to_string("/proc/self/mountinfo").unwrap();
        let began = std::time::Instant::now();
        host.run("--hide .env", "true").clean();
        let whole = began.elapsed().min(Duration::from_millis(50));

        let mut pids = Vec::new();
        for moment in 0..50 {
            let mut command = host.sandboxed("--hide .env --allow a.test", "sleep 300");
            let mut child = command.stderr(Stdio::null()).spawn().unwrap();
            std::thread::sleep(whole * moment / 40);
            child.kill().unwrap();
            child.wait().unwrap();
            pids.push(child.id());
        }
        eventually("no process is left", || processes_of(host).is_empty());
        eventually("the next run has removed the cgroups", || {
            host.run("", "true").clean();
            cgroups_of(&pids).is_empty()
        });
        assert!(!mounts().contains(host.root.to_str().unwrap()));
        assert_eq!(host.outside("ls -A").ok(), ".env");
    });
}

#[test]
fn a_run_that_ends_removes_its_own_cgroups() {
    let host = Host::new();
    let mut running = host.start("", "echo ready; read line");
    running.line();
    let pids = [running.child.id()];
    let cgroups = || cgroups_of(&pids).len();
    assert!(cgroups() > 0, "this test needs a writable cgroup");
    running.send("");
    assert_eq!(running.wait(), Some(0));
    eventually("they are gone", || cgroups() == 0);
}
