//! Input and output without a terminal.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use crate::support::{Host, each_caller};

#[test]
fn large_binary_streams_pass_unchanged_through_pipes_and_files() {
    each_caller(|host| {
        let script = "set -e -o pipefail; head -c 20000003 /dev/urandom >~/in
            cat ~/in | $RUN -- cat | cmp - ~/in
            $RUN -- cat <~/in >~/out; cmp ~/out ~/in
            cat ~/in | $RUN -- sh -c 'cat /dev/stdin >/dev/stderr' 2>&1 | tail -c 20000003 | (sleep 0.2; cmp - ~/in)
            $RUN -- head -c 5 </dev/zero | wc -c";
        assert_eq!(host.outside(script).clean(), "5");
    });
}

#[test]
fn sockets_serve_as_streams() {
    let host = Host::new();
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    let mut command = host.sandboxed("", "cat");
    command.stdin(OwnedFd::from(theirs.try_clone().unwrap())).stdout(OwnedFd::from(theirs));
    let mut child = command.spawn().unwrap();
    drop(command);
    let sent: Vec<u8> = (0..3_000_000_u32).map(|n| (n % 251) as u8).collect();
    let (mut writer, mut got) = (ours.try_clone().unwrap(), Vec::new());
    std::thread::scope(|scope| {
        scope.spawn(|| writer.write_all(&sent).and_then(|()| writer.shutdown(Shutdown::Write)));
        ours.read_to_end(&mut got).unwrap();
    });
    assert!(got == sent && child.wait().unwrap().success());
}

#[test]
fn output_and_errors_stay_apart_or_keep_their_order() {
    let host = Host::new();
    let script = "echo a; echo b >&2; echo c; echo d >&2";
    let apart = host.run("", script);
    assert_eq!((apart.ok(), &*apart.stderr), ("a\nc", "b\nd\n"));
    assert_eq!(host.outside(&format!("$RUN -- sh -c '{script}' 2>&1")).clean(), "a\nb\nc\nd");
}

#[test]
fn input_that_the_command_does_not_read_is_left_for_the_caller() {
    let host = Host::new();
    host.write("lines", "1\n2\n3\n4\n");
    let rest = "{ $RUN -- sleep 0.1; $RUN -- sh -c 'read x; echo got $x'; cat; }";
    for script in [format!("{rest} <lines"), format!("cat lines | {rest}")] {
        assert_eq!(host.outside(&script).clean(), "got 1\n2\n3\n4", "{script}");
    }
}

#[test]
fn a_conversation_goes_line_by_line() {
    let host = Host::new();
    let mut running = host.start("", "while read line; do echo \"<$line>\"; done");
    for word in ["one", "two", &"x".repeat(10_000), "four"] {
        running.send(word);
        assert_eq!(running.line(), format!("<{word}>"));
    }
}

#[test]
fn a_reader_that_leaves_ends_the_writer() {
    let ran = Host::new().outside("$RUN -- yes | head -n 1; echo ${PIPESTATUS[0]}");
    assert_eq!(ran.clean(), "y\n141");
}

#[test]
fn closed_streams_and_pipes_are_no_terminals() {
    let host = Host::new();
    host.outside("$RUN -- sh -c 'cat && echo lost && echo fine >file' <&- >&- 2>&-").ok();
    assert_eq!(host.read("file"), "fine\n");
    host.run("", "! test -t 0 && ! test -t 1 && ! test -t 2 && : </dev/tty").fails("/dev/tty");
}

#[test]
fn output_that_cannot_be_stored_is_an_error() {
    let ran = Host::new().outside("$RUN -- echo lost >/dev/full");
    assert_eq!(ran.code, 125);
    ran.fails("No space left");
}
