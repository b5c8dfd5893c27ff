//! Terminals and job control.

use crate::processes::processes_of;
use crate::support::screen::{PROMPT, Screen};
use crate::support::{Host, each_caller, eventually};

#[test]
fn the_command_has_a_terminal_of_its_own_like_the_callers() {
    each_caller(|host| {
        let mut screen = Screen::new(host);
        screen.enter("stty erase ^H");
        let modes = screen.enter("stty -g");
        let shown = screen.enter(
            "$RUN -- sh -c 'stty -g; stty size; echo $TERM >/dev/tty; ls /dev/pts; stty raw'",
        );
        assert!(shown.ends_with(&format!("{modes}24 80\r\nvt100\r\n0  ptmx\r\n")), "{shown:?}");
        assert_eq!(screen.enter("stty -g"), modes);
    });
}

#[test]
fn a_repl_takes_an_interrupt_a_resize_and_a_suspension() {
    each_caller(|host| {
        let mut screen = Screen::new(host);
        let modes = screen.enter("stty -g");
        screen.after("$RUN -- /usr/bin/python3 -q\n", ">>> ");
        screen.after(
            "import os, signal, time; print(6 * 7); [time.sleep(0.1) for _ in range(3000)]\n",
            "42",
        );
        screen.after("\x03", "KeyboardInterrupt");

        let hold = "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])";
        let on_resize = "signal.sigwait([signal.SIGWINCH]); tuple(os.get_terminal_size())";
        screen.after(&format!("{hold}; print(7 * 7); {on_resize}\n"), "49");
        screen.resize(50, 132);
        screen.expect("(132, 50)");
        screen.after("print(9 * 9)\n", "81");

        screen.after("\x1a", "Stopped");
        screen.expect(PROMPT);
        assert_eq!(screen.enter("stty -g"), modes);
        screen.after("fg\n", "python3 -q\r\n");
        screen.after("print(8 * 8)\n", "64");
        screen.after("exit(3)\n", PROMPT);
        assert_eq!(screen.enter("echo $?; stty -g"), format!("3\r\n{modes}"));
    });
}

#[test]
fn an_interrupt_ends_a_plain_command_and_a_timeout_restores_the_modes() {
    let host = Host::new();
    let mut screen = Screen::new(&host);
    let modes = screen.enter("stty -g");
    for suffix in ["", "| cat", "</dev/null >/dev/tty 2>&1"] {
        screen.after(&format!("$RUN -- sh -c 'echo $((6 * 7)); exec sleep 300' {suffix}\n"), "42");
        screen.after("\x03", PROMPT);
        assert_eq!(screen.enter("echo ${PIPESTATUS[0]}"), "130\r\n", "{suffix}");
    }
    screen.enter("$RUN --timeout 300ms -- sh -c 'stty raw -echo; sleep 300'");
    assert_eq!(screen.enter("stty -g"), modes);
}

#[test]
fn a_shell_inside_controls_its_own_jobs() {
    let host = Host::new();
    let mut screen = Screen::new(&host);
    screen.after("$RUN --env PS1=in: -- bash --norc --noediting\n", "--noediting\r\n");
    screen.expect("in:");
    // Under gVisor, a stop that comes while a program is being started can be lost.
    screen.after("python3 -Suc 'import time; print(6 * 7); time.sleep(300)'\n", "42");
    screen.after("\x1a", "Stopped");
    screen.after("kill -9 %1; wait; echo $((7 * 7)) $(hostname)\n", "49 sandbox");
}

#[test]
fn a_background_run_leaves_the_keyboard_until_it_is_brought_forward() {
    let host = Host::new();
    let mut screen = Screen::new(&host);
    screen.enter("set -b");
    screen.after(
        "$RUN --timeout 100s -- sh -c 'echo $((6 * 7)); read line; echo \"<$line>\"' &\n",
        "42\r\n",
    );
    screen.expect("Stopped");
    screen.after("echo $((7 * 7))\n", "49");
    screen.after("fg\n", "\"<$line>\"'\r\n");
    screen.after("typed\n", "<typed>");
}

#[test]
fn a_pager_keeps_the_keyboard_and_a_prompt_still_gets_it() {
    let host = Host::new();
    let mut screen = Screen::new(&host);
    host.write(
        "pager",
        "#!/bin/bash\nread first; read -sn1 -p \"$first\" key </dev/tty; echo \"<$key>\"",
    );
    screen
        .after("$RUN -- sh -c 'echo $((6 * 7)); while sleep 0.1; do echo; done' | ./pager\n", "42");
    screen.after("q", "<q>");
    screen.expect(PROMPT);

    let prompt = "/usr/bin/python3 -c 'import getpass; print(input(), len(getpass.getpass()))'";
    screen.after(&format!("echo piped | $RUN -- {prompt} | tr a-z A-Z\n"), "Password: ");
    assert!(!screen.after("hidden\n", "PIPED 6").contains("hidden"));
}

#[test]
fn a_program_that_polls_for_input_gets_it_in_a_pipeline() {
    let host = Host::new();
    let mut screen = Screen::new(&host);
    let program = "import select; print(6 * 7, flush=True); select.select([0], [], []); print(input().upper())";
    screen.after(&format!("$RUN -- /usr/bin/python3 -c '{program}' | cat\n"), "42");
    screen.after("typed\n", "TYPED");
}

#[test]
fn the_sandbox_cannot_type_into_a_terminal() {
    let host = Host::new();
    let mut screen = Screen::new(&host);
    let shown = screen.enter(r#"$RUN -- /usr/bin/python3 -c 'import fcntl, termios; fcntl.ioctl(0, termios.TIOCSTI, b" ")'"#);
    assert!(shown.contains("PermissionError"), "{shown}");
}

#[test]
fn much_output_arrives_whole_and_a_closed_window_ends_the_run() {
    let host = Host::new();
    let mut screen = Screen::new(&host);
    let expected: String = (1..=30_000).map(|n| format!("{n}\r\n")).collect();
    assert!(screen.enter("$RUN -- seq 30000") == expected);
    assert!(screen.enter("$RUN -- seq 30000 </dev/null") == expected);

    screen.after("$RUN -- sh -c 'echo $((6 * 7)); sleep 300'\n", "42");
    drop(screen);
    eventually("nothing is left", || processes_of(&host).is_empty());
}
