//! `exec`.

use std::thread;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::lab::{Lab, each_lab};
use crate::support::screen::{PROMPT, Screen};
use crate::support::{Host, Ran, Running, eventually, tier};

const COUNT_SLEEPS: &str = "cat /proc/[0-9]*/comm 2>/dev/null | grep -c '^sleep$' || true";

fn report(lab: &Lab, words: &str, script: &str) -> (Ran, Value) {
    let ran = lab.sh(&format!("{words} --report ../report.json"), script);
    (ran, serde_json::from_str(&lab.read("../report.json")).unwrap())
}

#[test]
fn a_command_has_its_own_input_status_variables_and_folder() {
    each_lab(|lab| {
        lab.folder("sub");
        lab.create("a", "--env FIXED=1");
        assert_eq!(lab.outside("echo hello | bulkhead exec a -- cat").clean(), "hello");
        assert_eq!(lab.sh("a", "exit 7").code, 7);
        assert_eq!(lab.sh("a", "kill -TERM $$").code, 143);
        assert_eq!(lab.ask("exec a -- absent").code, 127);
        let mut with =
            lab.executing("a -e OWN=2 --env PASSED -w sub", "echo $FIXED$OWN$PASSED$KEPT_OUT; pwd");
        let ran = Ran::of(with.env("PASSED", "3").env("KEPT_OUT", "4"));
        assert_eq!(ran.clean(), format!("123\n{}", lab.path("sub").display()));
        assert_eq!(
            lab.sh("a", "echo $FIXED$OWN; pwd").clean(),
            format!("1\n{}", lab.project.display())
        );
        lab.sh("a -w absent", "true").refused("cannot enter the working directory");
        lab.sh("a --timeout soon", "true").refused("is not a duration");
        lab.sh("absent", "true").refused("there is no sandbox absent");
        lab.sh("../a", "true").refused("is not a name");
    });
}

#[test]
fn a_command_gets_every_layer_that_a_run_gets() {
    each_lab(|lab| {
        let (secret, flags) = (lab.write("../home/key", "planted"), "--hide .env");
        lab.write(".env", "planted");
        lab.create("a", flags);
        let script = format!(
            "grep -E '^(Uid|Cap|NoNewPrivs|Seccomp:)' /proc/self/status; env | sort; cat .env {}; \
             unshare -U true; touch /usr/x; ls -A /dev; cat /proc/1/environ; echo done",
            secret.display()
        );
        let ((kept, its_report), (run, runs_report)) =
            (report(lab, "a", &script), lab.report(flags, &script));
        assert_eq!((kept.ok(), &kept.stderr), (run.ok(), &run.stderr));
        assert!(!kept.stdout.contains("planted") && kept.stdout.contains("NoNewPrivs:\t1"));
        assert_eq!(its_report["layers"], runs_report["layers"]);
        lab.sh("a", "strace true").fails("--allow-tracing");
        lab.sh("a", "curl -s http://unlisted.test").fails("--allow unlisted.test");
        assert_eq!(lab.sh("a", "true").clean(), "", "a denial is told once");
        assert!(lab.sh("a", "echo x >.envrc").stderr.contains("review them: .envrc"));
    });
}

#[test]
fn a_timeout_kills_every_descendant_and_nothing_else() {
    each_lab(|lab| {
        lab.create("a", "");
        lab.ask("exec a -d -- sleep 300").clean();
        let seconds = if tier::name() == "native" { 2 } else { 20 };
        let script = "(setsid sh -c 'sleep 300 & exec sleep 300' &); sleep 300 & \
                      until [ $(cat /proc/[0-9]*/comm 2>/dev/null | grep -c '^sleep$') = 4 ]; do :; done; \
                      echo so far; kill -STOP $PPID; exec sleep 300";
        let (ran, report) = report(lab, &format!("a --timeout {seconds}s"), script);
        assert_eq!((ran.code, &*ran.stdout), (124, "so far\n"));
        ran.fails(&format!("the time limit of {seconds}s"));
        assert_eq!(report["exit"]["reason"], "timeout");
        assert_eq!(lab.sh("a", COUNT_SLEEPS).clean(), "1");
    });
}

#[test]
fn the_timeout_of_create_is_each_commands() {
    let host = Host::new();
    let lab = Lab(&host);
    lab.create("a", "--timeout 300ms");
    assert_eq!(lab.sh("a", "sleep 300").code, 124);
    lab.sh("a --timeout none", "sleep 0.5").clean();
}

#[test]
fn a_command_that_runs_out_of_memory_ends_alone() {
    let host = Host::new();
    let lab = Lab(&host);
    lab.create("a", "--memory 64M");
    lab.ask("exec a -d -- sleep 300").clean();
    let (ran, report) = report(&lab, "a", "exec /usr/bin/python3 -c 'x = b\"x\" * (400 << 20)'");
    ran.fails("the memory limit of 64 MiB killed the command");
    assert_eq!((ran.code, &report["exit"]["reason"]), (137, &"out_of_memory".into()));
    assert_eq!(lab.sh("a", COUNT_SLEEPS).clean(), "1");
}

#[test]
fn what_a_command_leaves_running_goes_on_and_its_output_is_kept() {
    each_lab(|lab| {
        lab.create("a", "-- echo from create");
        eventually("it has ended", || lab.json("stats a")["jobs"][0]["exit"]["code"] == 0);
        let script = "(until [ -e go ]; do sleep 0.01; done; printf 'late\\033[2J\\n'; exec sleep 300) & echo done";
        assert_eq!(lab.sh("a", script).clean(), "done");
        assert_eq!(lab.sh("a -d", "echo out; echo error >&2; exit 3").clean(), "3");
        eventually("the job has ended", || lab.json("stats a")["jobs"][1]["exit"]["code"] == 3);
        let mut follower = Running::of(&mut lab.bulkhead("logs a -f -n 1"));
        assert_eq!(follower.line(), "error");
        lab.write("go", "");
        assert_eq!(follower.line(), r"late\u{1b}[2J");
        assert_eq!(lab.ask("logs a --raw").clean(), "from create\nout\nerror\nlate\x1b[2J");
        assert_eq!(lab.ask("exec a -d -- absent").code, 127);
        lab.ask("stop a").clean();
        assert_eq!(follower.wait(), Some(0));
    });
}

#[test]
fn background_output_is_bounded() {
    let host = Host::new();
    let lab = Lab(&host);
    lab.create("a", "");
    lab.sh("a -d", "yes 123456789 | head -c 20000000; echo end").clean();
    eventually("it has written all", || lab.ask("logs a -n 1 --raw").ok() == "end");
    assert!((4 << 20..9 << 20).contains(&lab.ask("logs a --raw").stdout.len()));
}

#[test]
fn signals_reach_the_command_and_a_killed_caller_takes_it_along() {
    each_lab(|lab| {
        lab.create("a", "");
        let mut trapping = Running::of(
            &mut lab.executing("a", "trap 'exit 5' TERM; echo ready; while :; do :; done"),
        );
        assert_eq!(trapping.line(), "ready");
        trapping.signal(Signal::TERM);
        assert_eq!(trapping.wait(), Some(5));

        let doomed = Running::of(&mut lab.executing("a", "setsid sleep 300 & sleep 300"));
        eventually("both sleep", || lab.sh("a", COUNT_SLEEPS).ok() == "2");
        drop(doomed);
        eventually("both are gone", || lab.sh("a", COUNT_SLEEPS).ok() == "0");
        assert_eq!(lab.outside("bulkhead exec a -- yes | head -1").clean(), "y");
    });
}

#[test]
fn a_terminal_is_the_commands_own() {
    each_lab(|lab| {
        lab.create("a", "");
        let mut screen = Screen::new(lab);
        let modes = screen.enter("stty -g");
        assert!(
            screen
                .enter("bulkhead exec a -- sh -c 'stty size; echo $TERM; stty raw'")
                .ends_with("24 80\r\nvt100\r\n")
        );
        screen.after("bulkhead exec -it a /usr/bin/python3 -q\n", ">>> ");
        screen.after("import time; print(6 * 7); [time.sleep(0.1) for _ in range(3000)]\n", "42");
        screen.after("\x03", "KeyboardInterrupt");
        screen.after("print(9 * 9)\n", "81");
        screen.after("\x1a", "Stopped");
        screen.expect(PROMPT);
        screen.after("fg\n", "python3 -q\r\n");
        screen.after("print(8 * 8)\n", "64");
        screen.after("exit(3)\n", PROMPT);
        assert_eq!(screen.enter("echo $?"), "3\r\n");
        assert_eq!(screen.enter("stty -g"), modes);
    });
}

#[test]
fn many_commands_run_at_once_also_on_a_stopped_sandbox() {
    each_lab(|lab| {
        lab.create("a", "");
        lab.ask("stop a").clean();
        // None ends until all have begun, so they share one keeper.
        let script = |n| {
            format!(
                "touch /tmp/{n}; until [ $(ls /tmp | wc -l) = 12 ]; do sleep 0.05; done; echo {n}"
            )
        };
        thread::scope(|scope| {
            for n in 0..12 {
                scope.spawn(move || assert_eq!(lab.sh("a", &script(n)).clean(), n.to_string()));
            }
        });
    });
}
