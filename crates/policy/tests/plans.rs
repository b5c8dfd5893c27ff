//! What accepted files and flags mean.

mod common;

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use bulkhead_plan::limits::Controller;
use bulkhead_plan::network::Publish;
use bulkhead_plan::{Access, Layer, Limits, Mount, Plan, Profile, Tier, Workspace, WorkspaceMode};
use bulkhead_policy::{Caller, Flags, Preset};
use common::{plan, resolve};

const MIB: u64 = 1 << 20;

fn texts<T: ToString>(items: &[T]) -> Vec<String> {
    items.iter().map(T::to_string).collect()
}

#[test]
fn no_input_grants_only_the_current_folder() {
    let caller = Caller::new("/here", &|name| panic!("{name} was read"));
    let mut expected = Plan::new(Profile::Agent);
    expected.workspace = Some(Workspace::new("/here", WorkspaceMode::ReadWrite));
    assert_eq!(bulkhead_policy::resolve(None, &Flags::default(), &caller).unwrap().plan, expected);
}

#[test]
fn every_key_reaches_the_plan() {
    let plan = plan(
        r#"
        version = 1
        profile = "browser"
        name = "a.b_c-1"
        tier = "gvisor"
        require = ["landlock", "cgroups"]
        workspace = { path = "app", mode = "review", allow_broad = true }
        files = { hide = [".env*"], mounts = ["/data"], toolchains = false }
        env = { pass = ["TOKEN"], set = { CI = "1" } }
        process.tracing = true
        [limits]
        memory = "1G"
        memory_soft = "512M"
        cpus = 0.5
        cpu_weight = 20
        pids = 1_000
        io_read = "10M/s"
        io_write = 0x100000
        timeout = 1.5
        tmpfs = "64M"
        reveal = true
        [network]
        allow = ["*.a.test"]
        deny = ["x.a.test"]
        resolve = ["y.a.test:443=[::ffff:127.0.0.1]:8443"]
        ca = ["ca.pem"]
        publish = [3000, "8080:80"]
        host_ports = [5432]
        "#,
        "",
    );
    assert_eq!((plan.profile, plan.tier), (Profile::Browser, Tier::Gvisor));
    assert_eq!(plan.name.as_deref(), Some("a.b_c-1"));
    assert_eq!(plan.require, [Layer::Landlock, Layer::Cgroups].into());
    let mut workspace = Workspace::new("/p/app", WorkspaceMode::Review);
    workspace.allow_broad = true;
    assert_eq!(plan.workspace, Some(workspace));
    assert_eq!(plan.hide, [".env*"]);
    assert_eq!(plan.mounts, [Mount::new("/data", "/data", Access::ReadOnly)]);
    assert_eq!(plan.policy_files, [Path::new("/p/bulkhead.toml")]);
    assert!(plan.tracing && !plan.toolchains);
    assert_eq!([&plan.env["CI"], &plan.env["TOKEN"]], ["1", "made-up-value"]);

    let limits = &plan.limits;
    let sizes = [limits.memory, limits.memory_soft, limits.io_read, limits.io_write, limits.tmpfs];
    assert_eq!(sizes, [1024, 512, 10, 1, 64].map(|mib| Some(mib * MIB)));
    assert_eq!((limits.millicpus, limits.cpu_weight, limits.pids), (Some(500), 20, Some(1000)));
    assert_eq!((limits.timeout, limits.reveal), (Some(Duration::from_millis(1500)), true));
    assert_eq!(limits.required.len(), 4);

    let network = &plan.network;
    assert_eq!([texts(&network.allow), texts(&network.deny)], [["*.a.test"], ["x.a.test"]]);
    let pin = &network.resolve[0];
    assert_eq!(format!("{} {} {}", pin.host, pin.port, pin.address), "y.a.test 443 127.0.0.1:8443");
    assert_eq!(network.ca, [Path::new("/p/ca.pem")]);
    assert_eq!(network.publish, [Publish::new(3000, 3000), Publish::new(8080, 80)]);
    assert_eq!(network.host_ports, [5432]);
}

#[test]
fn flags_replace_scalars_and_add_to_lists() {
    let file = "profile = 'dev'\nlimits = { memory = '1G', pids = 9 }\nnetwork.allow = ['a.test']";
    let plan = plan(file, "profile=agent pids=20 pids=30 allow=b.test,A.test,c.test:22");
    assert_eq!((plan.limits.memory, plan.limits.pids), (Some(1024 * MIB), Some(30)));
    assert_eq!((plan.limits.millicpus, plan.limits.reveal), (Some(150), false));
    assert_eq!(texts(&plan.network.allow), ["a.test", "b.test", "c.test:22"]);
}

#[test]
fn only_limits_that_are_set_need_their_controller() {
    for (file, flags, required) in [
        ("profile = 'dev'", "timeout=1 tmpfs-size=1M", &[][..]),
        ("", "memory=1G", &[Controller::Memory]),
        ("limits.memory_soft = '64M'", "memory=none", &[Controller::Memory]),
        ("limits.memory = '1G'", "memory=none", &[]),
        ("", "cpus=none cpu-weight=10 io-write=1M", &[Controller::Cpu, Controller::Io]),
        ("", "pids=64", &[Controller::Pids]),
    ] {
        let required: BTreeSet<_> = required.iter().copied().collect();
        assert_eq!(plan(file, flags).limits.required, required, "{file} {flags}");
    }
}

#[test]
fn every_limit_can_be_lifted() {
    let file = "limits = { io_read = '1M', io_write = '1M', timeout = 1, memory_soft = 'max' }";
    let mut lifted = Limits::of(Profile::Agent);
    (lifted.memory, lifted.millicpus, lifted.pids) = (None, None, None);
    (lifted.cpu_weight, lifted.tmpfs) = (100, Some(1 << 50));
    for word in ["none", "Unlimited", "MAX"] {
        let flags = "memory cpus cpu-weight pids io-read io-write timeout tmpfs-size ";
        assert_eq!(plan(file, &flags.replace(' ', &format!("={word} "))).limits, lifted);
    }
}

#[test]
fn units_are_read_as_people_write_them() {
    let limits = |key: &str, text: &str| plan(format!("limits.{key} = '{text}'"), "").limits;
    for text in ["384M", "384MiB", "384m", "384MB", "384 MiB", "384Mi", ".375g", "402653184"] {
        assert_eq!(limits("memory", text).memory, Some(384 * MIB), "{text}");
    }
    for (text, ms) in [
        ("30", 30_000),
        ("500ms", 500),
        ("1m30s", 90_000),
        ("1.5 Hours", 5_400_000),
        ("1m 1s", 61_000),
    ] {
        assert_eq!(limits("timeout", text).timeout, Some(Duration::from_millis(ms)), "{text}");
    }
    for (text, millicpus) in
        [("0.15", 150), ("0.01", 10), ("0.29", 290), ("2", 2000), ("500m", 500)]
    {
        assert_eq!(limits("cpus", text).millicpus, Some(millicpus), "{text}");
    }
}

#[test]
fn mounts_are_made_absolute() {
    use Access::{ReadOnly, ReadWrite};
    for (text, source, target, access) in [
        ("data", "/p/sub/data", "/p/sub/data", ReadOnly),
        ("./../../x/:RW", "/x", "/x", ReadWrite),
        ("/a//b/./c:/in/./side/:ro", "/a/b/c", "/in/side", ReadOnly),
        ("link/../x:/x", "/p/sub/link/../x", "/x", ReadOnly),
        ("~/.cache:rw", "/home/u/.cache", "/home/u/.cache", ReadWrite),
        ("$SSH_AUTH_SOCK", "/run/a:b/agent", "/run/a:b/agent", ReadOnly),
        ("${HOME}/x:/x", "/home/u/x", "/x", ReadOnly),
        ("rw", "/p/sub/rw", "/p/sub/rw", ReadOnly),
    ] {
        let mounts = plan("", &format!("mount={text} mount={text}")).mounts;
        assert_eq!(mounts, [Mount::new(source, target, access)], "{text}");
    }
    assert_eq!(plan("files.mounts = 'data'", "").mounts[0].source, Path::new("/p/data"));
    assert_eq!(plan("", "mount=/p:rw").mounts, []);
}

#[test]
fn a_passed_variable_that_is_unset_stays_unset() {
    let file = "env.set = { ABSENT = 'x', TOKEN = 'x' }";
    let resolved = resolve(file, "env=ABSENT env=TOKEN env=A=b=c env=EMPTY=").unwrap();
    let env: Vec<_> =
        resolved.plan.env.iter().map(|(k, v)| format!("{k}={}", v.display())).collect();
    assert_eq!(env, ["A=b=c", "EMPTY=", "TOKEN=made-up-value"]);
    assert_eq!(resolved.passed, ["ABSENT".into(), "TOKEN".into()].into());
}

#[test]
fn flags_may_take_back_what_the_file_grants() {
    let file = "files.hide = '.env'\nnetwork.allow = 'a.test'";
    let plan = plan(file, "workspace-mode=none deny=a.test");
    assert_eq!((plan.workspace, plan.hide), (None, vec![]));
    assert_eq!(texts(&plan.network.deny), ["a.test"]);
}

#[test]
fn a_deny_may_cut_into_an_allow() {
    for flags in [
        "allow=@github deny=github.com:22",
        "allow=a.test deny=a.test:80",
        "allow=a.test deny=*.a.test",
        "allow=a.test:10-20 deny=a.test:10-14,a.test:16-20",
        "allow=10.0.0.0/8 deny=10.1.0.0/16",
    ] {
        assert!(resolve("", flags).is_ok(), "{flags}");
    }
}

#[test]
fn hidden_files_stay_hidden_when_the_workspace_moves() {
    for (glob, workspace, expected) in [
        ("./sub//key", "/p", &["/sub/key"][..]),
        ("*.pem", "/p/sub", &["*.pem"]),
        ("sub/key", "/p/sub", &["/key"]),
        ("/s*/keys/", "/p/sub", &["/keys/"]),
        ("other/key", "/p/sub", &[]),
        ("**/sub/key", "/p/sub", &["/**/sub/key", "/key"]),
        ("sub/key", "/", &["/p/sub/key"]),
        ("sub/key", "/elsewhere", &["sub/key"]),
    ] {
        let plan = plan(format!("files.hide = '{glob}'"), &format!("workspace={workspace}"));
        assert_eq!(plan.hide, expected, "{glob} in {workspace}");
    }
}

#[test]
fn every_preset_expands_to_rules_in_normal_form() {
    for preset in Preset::ALL {
        let plan = plan("", &format!("allow=@{}", preset.name.to_uppercase()));
        assert_eq!(texts(&plan.network.allow), preset.rules);
    }
}

#[test]
fn files_as_people_save_them_read_like_clean_ones() {
    let clean = "profile = 'dev'\n[limits]\ncpu_weight = 7\n[network]\nallow = ['bücher.test']\n";
    let utf16 = |bytes: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{clean}").encode_utf16().flat_map(bytes).collect::<Vec<_>>()
    };
    for variant in [
        format!("\u{feff}{clean}").into_bytes(),
        clean.replace('\n', "\r\n").into(),
        clean.replace('\n', " \t\n\n").into(),
        clean.to_uppercase().into(),
        clean.replace('_', "-").into(),
        clean.replace("['bücher.test']", "' bücher.test '").into(),
        format!("version = 1\n{}", clean.trim_end()).into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ] {
        assert_eq!(plan(&variant, ""), plan(clean, ""), "{}", String::from_utf8_lossy(&variant));
    }
}
