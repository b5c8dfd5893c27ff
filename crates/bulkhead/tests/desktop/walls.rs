//! What a desktop needs, and what it is kept from.

use std::process::Stdio;

use bulkhead_tools::Error;
use bulkhead_tools::toolbox::Cancel;
use rustix::process::Signal;
use serde_json::json;

use crate::rig::{Desk, TOOLS};
use crate::support::{Host, Ran, Running, eventually};

const PASTE: &str = "xclip -o -selection clipboard";

#[test]
fn the_hosts_display_and_clipboard_are_out_of_reach() {
    let host = Host::new();
    let mut server =
        Running::of(host.command("Xvfb").args(["-displayfd", "1", "-nolisten", "tcp", "-noreset"]));
    let number = server.line();
    let (display, socket) = (format!(":{number}"), format!("/tmp/.X11-unix/X{number}"));
    host.write("copied", "the host's");
    let mut copy = host.command("xclip");
    copy.stderr(Stdio::null());
    let _owner = Running::of(copy.args([
        "-quiet",
        "-selection",
        "clipboard",
        "-display",
        &display,
        "copied",
    ]));
    let on_host =
        || Ran::of(host.command("sh").env("DISPLAY", &display).args(["-c", PASTE])).stdout;
    eventually("the host has copied", || on_host() == "the host's");

    let granted = format!("--mount {socket}:{socket}:rw --env DISPLAY={display}");
    assert_eq!(host.run(&granted, PASTE).clean(), "the host's");
    let refusal =
        Desk::new(&format!("{TOOLS} {granted}")).call("computer", json!({"action": "screenshot"}));
    assert!(refusal.is_error && refusal.text().contains("never shared"), "{refusal:?}");

    let desk = Desk::new(&format!("{TOOLS} --env DISPLAY={display}"));
    assert!(desk.bash(&format!("{PASTE}; DISPLAY={display} {PASTE}")).starts_with("Error: "));
    desk.bash("printf inside | xclip -selection clipboard >/dev/null 2>&1");
    eventually("the sandbox has copied", || desk.bash(PASTE) == "inside");
    assert!(!desk.bash(&format!("DISPLAY={display} {PASTE}")).contains("host's"));
    assert_eq!(on_host(), "the host's");
    assert_ne!(Desk::new(TOOLS).bash(PASTE), "inside");
    server.signal(Signal::TERM);
    server.wait();
}

#[test]
fn it_needs_its_grant_and_its_programs() {
    let (shot, cancel) = (json!({"action": "screenshot"}), Cancel::new());
    let desk = Desk::new("--tool bash");
    assert!(matches!(
        desk.tools.call("computer", shot.clone(), &cancel),
        Err(Error::NotGranted(..))
    ));
    assert!(matches!(desk.tools.screen(), Err(Error::NotGranted(..))));
    assert_eq!(desk.bash("echo ${DISPLAY-none}"), "none");

    let refusal = Desk::new(&format!("{TOOLS} --env PATH=/nowhere")).call("computer", shot);
    assert!(refusal.is_error && refusal.text().contains("apt-get install xvfb jwm"), "{refusal:?}");
}

#[test]
fn it_starts_on_first_use_and_again_after_it_has_ended() {
    let desk = Desk::new("--screen 320x240 --timeout 1h");
    assert!(desk.kept.stats().unwrap().jobs.is_empty());
    assert_eq!(desk.screenshot().size, [320, 240]);

    let manager = desk.bash("pgrep -x jwm");
    desk.bash(&format!("kill {manager}"));
    eventually("there is a new window manager", || {
        desk.bash("pgrep -x jwm").parse::<u32>().is_ok_and(|pid| pid.to_string() != manager)
    });
    desk.bash("kill -KILL $(pgrep -x Xvfb)");
    eventually("the session has ended", || {
        desk.kept.stats().unwrap().jobs.iter().any(|it| it.exit.is_some())
    });
    assert_eq!(desk.screenshot().size, [320, 240]);
    desk.kept.stop().unwrap();
    assert_eq!(desk.screenshot().size, [320, 240]);
}
