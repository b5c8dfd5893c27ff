//! The runtime as a library, in a program that has threads.

use std::io::{Read, pipe};

use bulkhead_plan::report::Reason;
use bulkhead_plan::{Plan, Profile};
use bulkhead_runtime::{Command, Home, Launcher, Options, Sandbox, Stdio};

fn start(change: impl FnOnce(&mut Plan)) -> Sandbox {
    let (mut plan, mut options) = (Plan::new(Profile::Agent), Options::default());
    plan.limits.millicpus = None;
    change(&mut plan);
    options.launcher = Launcher::Binary(env!("CARGO_BIN_EXE_bulkhead").into());
    options.home = Some(Home::at(concat!(env!("CARGO_TARGET_TMPDIR"), "/state")));
    Sandbox::start_with(&plan, &options).unwrap()
}

fn shell(script: &str) -> Command {
    Command::new(["sh", "-c", script]).stdin(Stdio::Null).stdout(Stdio::Null).stderr(Stdio::Null)
}

fn output(sandbox: &mut Sandbox, command: Command) -> String {
    let ((mut reader, writer), mut text) = (pipe().unwrap(), String::new());
    assert_eq!(sandbox.run(command.stdout(writer)).unwrap().code, 0);
    reader.read_to_string(&mut text).unwrap();
    text
}

#[test]
fn a_sandbox_outlives_the_thread_that_made_it() {
    let maker = std::thread::spawn(|| {
        let mut sandbox = start(|_| {});
        output(&mut sandbox, shell("sleep 300 & echo $! >/tmp/pid"));
        sandbox
    });
    let mut sandbox = maker.join().unwrap();
    let command = shell("kill -0 $(cat pid) && echo $WORD").folder("/tmp").env("WORD", "alive");
    assert_eq!(output(&mut sandbox, command), "alive\n");
    assert_eq!(sandbox.finish().unwrap().exit.code, 0);
}

#[test]
fn the_next_command_works_after_one_ran_out_of_memory() {
    let mut sandbox = start(|plan| plan.limits.memory = Some(32 << 20));
    let exit = sandbox.run(shell("exec dd if=/dev/zero of=/dev/null bs=64M count=1")).unwrap();
    assert_eq!(exit.reason, Reason::OutOfMemory);
    assert_eq!(sandbox.run(shell("kill -KILL $$")).unwrap().reason, Reason::Signal);
    assert_eq!(output(&mut sandbox, shell("echo next")), "next\n");
}

#[test]
fn two_sandboxes_share_no_file_or_process() {
    let (mut one, mut other) = (start(|_| {}), start(|_| {}));
    let look = || shell("ls /tmp /dev/shm | grep -c mine; pgrep -c sleep; true");
    output(
        &mut one,
        shell("touch /tmp/mine /dev/shm/mine; sleep 300 & until pgrep sleep; do :; done"),
    );
    assert_eq!(
        (output(&mut one, look()), output(&mut other, look())),
        ("2\n1\n".into(), "0\n0\n".into())
    );
}

#[test]
fn a_threaded_program_without_a_launcher_is_told_what_to_do() {
    let error = Sandbox::start(&Plan::new(Profile::Agent)).unwrap_err().to_string();
    assert!(error.contains("launch_if_asked"), "{error}");
}
