//! The `bash` tool.

use serde_json::json;

use crate::client::Client;
use crate::support::lab::{Lab, each_lab};
use crate::support::{Host, eventually};

#[test]
fn the_shell_keeps_its_state_whatever_a_command_does() {
    each_lab(|lab| {
        let mut client = Client::stdio(lab, "");
        assert_eq!(client.sh("pwd; id -u").ok(), format!("{}\n1000", lab.project.display()));
        assert_eq!(client.sh("cd /tmp; x=é; f() { echo $x; }").ok(), "[no output]");
        assert_eq!(client.sh("echo 1; echo 2 >&2; printf 3").ok(), "1\n2\n3");
        assert_eq!(client.sh("cat; read -r line; cat <<E\n$x\nE").ok(), "é");
        assert_eq!(client.sh(r"printf 'a\0\377\036b'").ok(), "a\u{fffd}\u{fffd}\u{1e}b");
        client.sh("echo 'unfinished").fails("unexpected EOF");
        client.sh("set -e; break").ok();
        client.sh("echo partly; (exit 3)").fails("partly\n[exit status 3]");
        client.sh("curl -s https://a.test/").fails("--allow a.test");
        client.sh("a\0b").fails("NUL");
        client.call("bash", json!({})).fails("`command`");
        client.call("bash", json!({"command": 1})).fails("schema");
        client.call("bash", json!({"command": "true", "timeout": -1})).fails("above 0");
        assert_eq!(client.sh(&format!("x+={}; echo ${{#x}}", "y".repeat(300_000))).ok(), "300001");

        let long = client.sh("x=é; seq 200000");
        assert!(long.ok().starts_with("1\n2\n") && long.ok().ends_with("\n200000"));
        assert!(long.ok().contains("output cut") && long.ok().len() < 31_000);
        assert_eq!(client.sh("f; pwd").ok(), "é\n/tmp");

        client.sh("echo bye; exit 7").fails("bye\n[the shell exited with status 7");
        assert_eq!(client.sh("pwd; echo ${x-unset}").ok(), "/tmp\nunset");
        client.sh("kill -9 $$").fails("the shell exited");
        assert!(client.sh("exec echo replaced").ok().starts_with("replaced"));
        client.sh("(until [ -e ~/go ]; do sleep 0.05; done; kill -9 $$) &").ok();
        client.call("upload_file", json!({"path": "~/go", "content": ""})).ok();
        eventually("its end is told", || {
            let said = client.sh("true").0.to_string();
            said.contains("shell was killed") || said.contains("shell exited")
        });
        assert_eq!(client.sh("echo alive").ok(), "alive");
    });
}

#[test]
fn a_timeout_or_a_cancellation_stops_the_command_but_no_earlier_job() {
    let host = Host::new();
    let lab = Lab(&host);
    let mut client = Client::stdio(&lab, "");
    // It writes more than a pipe holds between two calls, and would die of any signal.
    let job = "import signal, time; signal.signal(2, signal.SIG_DFL); print('x' * 999999); \
               open('written', 'w'); time.sleep(999)";
    client.sh(&format!("x=kept; python3 -c \"{job}\" & job=$!")).ok();
    eventually("the job has written", || lab.path("written").exists());

    for command in [
        "sleep 999",
        "while :; do :; done",
        "f() { while :; do sleep 1; done; }; f",
        "(trap '' INT; sleep 999)",
    ] {
        let input = json!({"command": format!("{command}; touch after"), "timeout": 0.5});
        client.call("bash", input).fails("timed out");
    }
    client.cancel("bash", json!({"command": "echo yes >/tmp/started; sleep 999; touch after"}));
    let sleepers = "grep -lx sleep /proc/[0-9]*/comm | wc -l";
    assert_eq!(client.sh(&format!("kill -0 $job && echo $x; {sleepers}")).ok(), "kept\n0");
    assert!(!lab.path("after").exists());

    let job = client.sh("echo $job").ok().to_owned();
    assert!(client.call("bash", json!({"restart": true})).ok().contains("restarted"));
    client.sh(&format!("echo ${{x-unset}}; kill -0 {job}")).fails("unset\n");
    let deaf = json!({"command": "trap '' INT; while :; do :; done", "timeout": 3});
    client.call("bash", deaf).fails("have ended");
    assert_eq!(client.sh("echo alive").ok(), "alive");
}

#[test]
fn the_policys_timeout_is_each_calls_and_the_tools_outlast_a_stop() {
    let host = Host::new();
    let lab = Lab(&host);
    let mut client = Client::stdio(&lab, "--name box --timeout 6s");
    client.sh("x=1; echo kept >~/file").ok();
    client.call("bash", json!({"command": "sleep 999", "timeout": 999})).fails("after 6s");
    assert_eq!(client.sh("echo $x").ok(), "1");

    lab.ask("pause box").ok();
    client.sh("true").fails("paused");
    lab.ask("stop box").ok();
    assert!(client.sh("cat ~/file").ok().starts_with("kept\n[the earlier shell had ended"));
}
