//! `bulkhead export`, with runc, Compose and AppArmor's parser as the judges.

use serde_json::{Value, json};

use crate::support::{Host, Ran};
use crate::{Findings, check, docker_compose, run};

const CORE: &str = "non-root=pass cap-drop=pass no-new-privileges=pass read-only-root=pass seccomp=pass docker-socket=pass egress=pass";

/// Runs the bundle in the project folder, in cgroups beneath ours.
pub fn runc(host: &Host) -> Ran {
    assert_eq!(host.uid(), 0, "runc needs root for limits");
    let name = host.root.file_name().unwrap().to_str().unwrap();
    let mut config: Value = serde_json::from_str(&host.read("config.json")).unwrap();
    config["linux"]["cgroupsPath"] = name.into();
    host.write("config.json", config.to_string());
    host.outside(&format!("runc --root ../runc run {name}"))
}

#[test]
fn runc_runs_the_bundle_and_its_protections_hold() {
    let host = Host::new();
    host.write("../policy.toml", "[limits]\nreveal = true\nmemory = '256M'\ncpus = 1\npids = 50");
    let flags = format!("--policy ../policy.toml --mount {}:/bulkhead", host.binary.display());
    run(&host, &format!("export oci --out . {flags} -- /bulkhead probe --json")).ok();
    check(&host, "config.json").expect("", CORE).expect("", "limits=pass");
    let inside = Findings::of(&runc(&host));
    assert_eq!(inside.expect("", CORE).failed(), [""; 0]);
    assert_eq!(
        inside.worst("", "limits")["message"],
        "it is capped at 256 MiB, 1 CPU and 50 processes"
    );
}

#[test]
fn the_seccomp_profile_lets_programs_work_and_refuses_by_argument() {
    const PROGRAM: &str = r#"
import errno, fcntl, os, socket, subprocess, tempfile, termios, threading
def outcome(call):
    try: call(); return "ok"
    except OSError as error: return errno.errorcode[error.errno]
thread = threading.Thread(target=tempfile.mkstemp); thread.start(); thread.join()
open(os.path.expanduser("~/file"), "w").close()
print(subprocess.check_output(["id", "-u"], text=True).strip(), *map(outcome, [
    lambda: socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK),
    lambda: socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 0),
    lambda: socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 15),
    lambda: fcntl.ioctl(os.pipe()[0], termios.FIONREAD, b"0000"),
    lambda: fcntl.ioctl(os.pipe()[0], termios.TIOCSTI, b"0"),
]))"#;
    let host = Host::new();
    Ran::of(host.bulkhead("export oci --out . --cpus none -- python3 -c").arg(PROGRAM)).ok();
    let mut config: Value = serde_json::from_str(&host.read("config.json")).unwrap();
    let profile: Value = serde_json::from_str(run(&host, "export seccomp").ok()).unwrap();
    assert_eq!(config["linux"]["seccomp"], profile);
    assert_eq!(runc(&host).clean(), "1000 ok ok ENOSYS ok EPERM");

    config["linux"]["seccomp"] = Value::Null;
    host.write("config.json", config.to_string());
    assert_eq!(runc(&host).clean(), "1000 ok ok ok ok ENOTTY");

    run(&host, "export compose --allow-tracing --out traced").ok();
    assert_eq!(check(&host, "traced").worst("", "seccomp")["message"], "the filter allows ptrace");
}

#[test]
fn apparmors_parser_accepts_the_profile_whatever_the_paths() {
    let host = Host::new();
    let odd = host.folder("a \"b\" {c,d}*@{X}é");
    let profile = Ran::of(host.bulkhead("export apparmor --allow-tracing --workspace").arg(odd))
        .ok()
        .to_owned();
    let parse = |text: &str| {
        host.write("profile", text);
        host.outside("apparmor_parser --skip-kernel-load --skip-cache --quiet --kernel-features /etc/apparmor.d/abi/3.0 profile")
    };
    parse(&profile).ok();
    assert!(profile.contains(&format!("\"{}/a", host.project.display())), "{profile}");
    parse(&profile.replace("deny mount", "deny mountain")).fails("syntax error");
}

#[test]
fn compose_accepts_its_form_with_the_gateway_as_the_only_way_out() {
    let host = Host::new();
    let mut export = host.bulkhead("export compose --out . --image example/a --allow example.com --env API_KEY --env PRICE=$5 --hide .env -- echo $HOME");
    let exported = Ran::of(export.env("API_KEY", "made-up"));
    assert!(
        exported.code == 0 && exported.stderr.contains("not expressed: hidden files"),
        "{exported:?}"
    );
    assert!(!host.read("compose.yaml").contains("made-up"));
    assert_eq!(
        check(&host, "compose.yaml")
            .expect("service agent", CORE)
            .expect("", "limits=pass")
            .failed(),
        [""; 0]
    );

    let config: Value =
        serde_json::from_str(docker_compose(&host, "config --format json").clean()).unwrap();
    let (agent, gateway) = (&config["services"]["agent"], &config["services"]["agent-gateway"]);
    assert_eq!(
        (&agent["networks"], &config["networks"]["inside"]["internal"]),
        (&json!({"inside": null}), &json!(true))
    );
    assert_eq!(
        (&agent["image"], &agent["command"]),
        (&json!("example/a"), &json!(["echo", "$$HOME"]))
    );
    assert_eq!(agent["environment"]["HTTPS_PROXY"], "http://agent-gateway:3128");
    assert!(gateway["command"].as_array().unwrap().contains(&json!("--allow=example.com")));

    host.write("closed.yaml", run(&host, "export compose").ok());
    let closed = docker_compose(&host, "-f closed.yaml config");
    assert!(closed.clean().contains("network_mode: none") && !closed.stdout.contains("gateway"));
}

#[test]
fn an_export_needs_trust_keeps_the_policy_unreadable_and_replaces_no_file() {
    let host = Host::new();
    host.write("bulkhead.toml", "[limits]\ncpus = 1\n");
    run(&host, "export oci").refused("is not trusted yet");
    run(&host, "trust").ok();
    run(&host, "export oci --out . -- wc -c bulkhead.toml").ok();
    assert_eq!(runc(&host).clean(), "0 bulkhead.toml");
    run(&host, "export oci --out .").refused("config.json exists");

    run(&host, "export compose --workspace ../home").refused("holds your whole home");
    run(&host, "export compose --workspace ../home --allow-broad-workspace").ok();
    run(&host, "export oci --mount /run/docker.sock").refused("container engine's socket");
    run(&host, "export pod --tier microvm").refused("cannot be exported");
    host.write("strict.toml", "require = ['landlock']");
    run(&host, "export pod --policy strict.toml").refused("requires Landlock");
}
