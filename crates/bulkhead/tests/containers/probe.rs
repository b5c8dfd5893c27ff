//! `bulkhead probe`, in Bulkhead, in other sandboxes and in none.

use serde_json::{Value, json};

use crate::Findings;
use crate::export::runc;
use crate::support::{Host, Ran, each_caller};

fn in_bulkhead(host: &Host, flags: &str) -> Findings {
    Findings::of(&host.run(
        &format!("--mount {}:/bulkhead {flags}", host.binary.display()),
        "/bulkhead probe --json",
    ))
}

#[test]
fn nothing_fails_in_a_default_sandbox_and_much_does_outside() {
    each_caller(|host| {
        let inside = in_bulkhead(host, "");
        assert_eq!(inside.failed(), [""; 0]);
        inside.expect("", "non-root=pass cap-drop=pass no-new-privileges=pass read-only-root=pass seccomp=pass docker-socket=pass egress=pass host-namespaces=pass limits=unknown");
        assert_eq!(
            in_bulkhead(host, "--allow example.com").expect("", "egress=pass").failed(),
            [""; 0]
        );

        let outside = Ran::of(&mut host.bulkhead("probe --json"));
        Findings::of(&outside).expect("", "cap-drop=fail read-only-root=fail seccomp=fail");
        assert_eq!(outside.code, 1);
    });
}

#[test]
fn it_sees_what_a_sandbox_was_granted() {
    let host = Host::new();
    let traced = in_bulkhead(&host, "--allow-tracing");
    assert_eq!(traced.worst("", "seccomp")["message"], "the filter allows ptrace");

    let engine = std::os::unix::net::UnixListener::bind(host.path("../home/docker.sock")).unwrap();
    let script = "bwrap --ro-bind ../bin /bin --proc /proc --bind ../home/docker.sock /engine /bin/bulkhead probe --json";
    Findings::of(&host.outside(script)).expect("", "docker-socket=fail");
    engine.set_nonblocking(true).unwrap();
    assert!(engine.accept().is_err(), "it dialled the socket");
}

#[test]
fn bubblewrap_has_no_filter_and_keeps_its_callers_identity() {
    each_caller(|host| {
        let script = "bwrap --unshare-all --cap-drop ALL --uid 1000 --gid 1000 --ro-bind ../bin /bin --proc /proc --dev /dev /bin/bulkhead probe --json";
        let identity = if host.uid() == 0 { "non-root=fail" } else { "non-root=pass" };
        Findings::of(&host.outside(script))
            .expect(
                "",
                "cap-drop=pass no-new-privileges=pass egress=pass seccomp=fail read-only-root=fail",
            )
            .expect("", identity);
    });
}

#[test]
fn stock_runc_is_as_its_bundle_says_and_a_killing_filter_is_survived() {
    let host = Host::new();
    host.outside("runc spec && mkdir rootfs && cp ../bin/bulkhead rootfs/").clean();
    let mut config: Value = serde_json::from_str(&host.read("config.json")).unwrap();
    config["process"]["args"] = json!(["/bulkhead", "probe", "--json"]);
    config["process"]["terminal"] = false.into();
    host.write("config.json", config.to_string());
    Findings::of(&runc(&host))
        .expect("", "non-root=fail cap-drop=pass read-only-root=pass seccomp=fail egress=pass");

    config["linux"]["seccomp"] = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["ptrace", "keyctl", "pivot_root"], "action": "SCMP_ACT_KILL"}]});
    host.write("config.json", config.to_string());
    assert_eq!(
        Findings::of(&runc(&host)).worst("", "seccomp")["message"],
        "the filter allows add_key, unshare, mount, chroot and new user namespaces"
    );
}
