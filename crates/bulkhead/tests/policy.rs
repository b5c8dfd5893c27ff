//! `init`, `trust` and `policy`, and how `run` finds its policy, on the real binary.

use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

const POLICY: &str = "files.hide = ['sub/key']\nnetwork.allow = ['a.test']\n";

/// A scratch folder with a state folder and a project, `p`.
struct Scratch {
    _folder: TempDir,
    root: PathBuf,
}

impl Scratch {
    fn new(files: &[(&str, &str)]) -> Self {
        let folder = TempDir::new().unwrap();
        let scratch = Self { root: folder.path().canonicalize().unwrap(), _folder: folder };
        fs::create_dir_all(scratch.root.join("p/sub")).unwrap();
        files.iter().for_each(|(name, text)| scratch.write(name, text));
        scratch
    }

    fn write(&self, name: &str, text: &str) {
        let path = self.root.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn command(&self, folder: &str, args: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_bulkhead"));
        command.args(args.split_whitespace()).current_dir(self.root.join(folder)).env_clear();
        command.env("BULKHEAD_HOME", self.root.join("state")).env("TOKEN", "made-up-value");
        command
    }

    #[track_caller]
    fn ok(&self, folder: &str, args: &str) -> String {
        let output = self.command(folder, args).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    fn refused(&self, folder: &str, args: &str, expected: &str) {
        let output = self.command(folder, args).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!((output.status.code(), &output.stdout[..]), (Some(125), &b""[..]), "{message}");
        assert!(message.starts_with("bulkhead: ") && message.contains(expected), "{message}");
    }

    #[track_caller]
    fn show(&self, folder: &str, flags: &str) -> Value {
        serde_json::from_str(&self.ok(folder, &format!("policy show --json {flags}"))).unwrap()
    }

    fn path(&self, name: &str) -> Value {
        json!(self.root.join(name))
    }
}

#[test]
fn a_policy_is_refused_until_trusted_and_again_when_changed() {
    let scratch = Scratch::new(&[("p/bulkhead.toml", POLICY)]);
    scratch.refused("p", "run -- true", "bulkhead policy show\n  accept it:  bulkhead trust\n");
    scratch.refused("", "run --workspace p -- true", "/p/bulkhead.toml\n");
    assert!(scratch.ok("p", "policy show").contains("(untrusted)"));

    assert!(scratch.ok("p", "trust").contains("a.test"));
    assert_eq!(scratch.show("p", "")["policy"]["trust"], "trusted");
    // A bad flag is only reached once the trust check has passed.
    scratch.refused("p", "run --pids 0 -- true", "--pids");

    scratch.write("p/bulkhead.toml", &POLICY.replace("a.test", "b.test"));
    scratch.refused("p", "run -- true", "has changed since it was trusted");
    assert_eq!(scratch.show("p", "--no-policy")["network"]["allow"], json!([]));
}

#[test]
fn trust_follows_neither_a_copy_nor_a_link() {
    let scratch = Scratch::new(&[("p/bulkhead.toml", POLICY), ("copy/bulkhead.toml", POLICY)]);
    scratch.ok("", "trust p");
    symlink("../bulkhead.toml", scratch.root.join("p/sub/bulkhead.toml")).unwrap();
    scratch.refused("copy", "run -- true", "not trusted");
    scratch.refused("p/sub", "run -- true", "not trusted");

    symlink("p", scratch.root.join("alias")).unwrap();
    assert_eq!(scratch.show("", "--workspace alias")["policy"]["trust"], "trusted");
}

#[test]
fn trust_refuses_a_bad_or_missing_policy() {
    let scratch = Scratch::new(&[("p/bulkhead.toml", "[limits]\nmemory = 384\n")]);
    scratch.refused("p", "trust", "bulkhead.toml:2: `limits.memory`");
    scratch.refused("p/sub", "trust", "bulkhead init");
    assert_eq!(scratch.ok("", "trust --list --json"), "[]\n");
}

#[test]
fn trust_is_listed_and_revoked() {
    let scratch = Scratch::new(&[]);
    for name in ["a", "b", "c"] {
        scratch.write(&format!("{name}/bulkhead.toml"), "");
        scratch.ok(name, "trust");
    }
    scratch.write("b/bulkhead.toml", POLICY);
    fs::remove_dir_all(scratch.root.join("c")).unwrap();
    let list: Value = serde_json::from_str(&scratch.ok("", "trust --list --json")).unwrap();
    assert_eq!([0, 1, 2].map(|row| &list[row]["trust"]), ["trusted", "changed", "missing"]);
    assert_eq!(list[0]["path"], scratch.path("a/bulkhead.toml"));
    let of_nothing = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";
    assert_eq!(list[0]["sha256"], of_nothing);

    scratch.ok("a", "trust --revoke");
    scratch.ok("", "trust --revoke c/bulkhead.toml");
    scratch.refused("a", "trust --revoke", "was not trusted");
    scratch.refused("a", "run -- true", "not trusted");
    assert_eq!(scratch.ok("", "trust --list").lines().count(), 1);
}

#[test]
fn concurrent_trust_loses_no_record() {
    let scratch = Scratch::new(&[]);
    (0..8).for_each(|n| scratch.write(&format!("{n}/bulkhead.toml"), POLICY));
    let start = |n| scratch.command(&format!("{}", n % 8), "trust").stdout(Stdio::null()).spawn();
    for mut child in (0..16).map(|n| start(n).unwrap()).collect::<Vec<_>>() {
        assert!(child.wait().unwrap().success());
    }
    assert_eq!(scratch.ok("", "trust --list").matches("trusted ").count(), 8);
    assert_eq!(fs::read_dir(scratch.root.join("state/trust")).unwrap().count(), 8);
}

#[test]
fn a_damaged_or_newer_record_grants_nothing() {
    let scratch = Scratch::new(&[("p/bulkhead.toml", POLICY)]);
    scratch.ok("p", "trust");
    let record = fs::read_dir(scratch.root.join("state/trust")).unwrap().next().unwrap();
    let record = record.unwrap().path();
    let text = fs::read_to_string(&record).unwrap();
    fs::write(&record, &text[..text.len() / 2]).unwrap();
    scratch.refused("p", "run -- true", "not trusted");
    fs::write(&record, text.replace("\"version\":1", "\"version\":2")).unwrap();
    scratch.refused("p", "run -- true", "newer Bulkhead");
    scratch.ok("p", "trust");
    assert_eq!(fs::read_to_string(&record).unwrap(), text);
}

#[test]
fn a_parent_policy_applies_only_within_its_checkout() {
    let scratch = Scratch::new(&[("p/bulkhead.toml", POLICY)]);
    assert_eq!(scratch.show("p/sub", "")["policy"], Value::Null);

    scratch.write("p/.git/HEAD", "");
    let plan = scratch.show("p/sub", "");
    assert_eq!(plan["workspace"]["path"], scratch.path("p"));
    assert_eq!(plan["files"]["policies"], json!([scratch.path("p/bulkhead.toml")]));
    scratch.refused("p/sub", "run -- true", "not trusted");
    assert_eq!(scratch.show("", "--workspace p/sub")["files"]["hide"], json!(["/key"]));

    scratch.write("p/sub/.git", "gitdir: elsewhere");
    assert_eq!(scratch.show("p/sub", "")["policy"], Value::Null);
}

#[test]
fn a_project_policy_must_be_a_regular_file() {
    let scratch = Scratch::new(&[]);
    let path = scratch.root.join("p/bulkhead.toml");
    assert!(Command::new("mkfifo").arg(&path).status().unwrap().success());
    scratch.refused("p", "run -- true", "not a regular file");
    for (target, expected) in [("/dev/zero", "not a regular file"), ("gone", "cannot read")] {
        fs::remove_file(&path).unwrap();
        symlink(target, &path).unwrap();
        scratch.refused("p", "run -- true", expected);
        scratch.refused("p", "trust", expected);
    }
    scratch.refused("p", "run --policy /dev/zero -- true", "at most 256 KiB");
}

#[test]
fn a_named_policy_needs_no_trust_and_may_be_a_pipe() {
    let text = "network.ca = 'ca.pem'";
    let scratch = Scratch::new(&[("p/bulkhead.toml", "not TOML"), ("conf/x.toml", text)]);
    let plan = scratch.show("p", "--policy ../conf/x.toml");
    assert_eq!(plan["policy"]["trust"], "named");
    assert_eq!(plan["workspace"]["path"], scratch.path("p"));
    assert_eq!(plan["network"]["ca"][0], scratch.path("conf/ca.pem"));

    let (pipe, mut writer) = std::io::pipe().unwrap();
    writer.write_all(text.as_bytes()).unwrap();
    drop(writer);
    let file = fs::File::open(scratch.root.join("conf/x.toml")).unwrap();
    for (stdin, kept_out) in
        [(Stdio::from(pipe), json!([])), (file.into(), json!([scratch.path("conf/x.toml")]))]
    {
        let mut command = scratch.command("p", "policy show --json --policy /dev/stdin");
        let plan: Value =
            serde_json::from_slice(&command.stdin(stdin).output().unwrap().stdout).unwrap();
        assert_eq!(plan["network"]["ca"][0], scratch.path("p/ca.pem"));
        assert_eq!(plan["files"]["policies"], kept_out);
    }
}

#[test]
fn show_prints_no_passed_value_and_no_escape() {
    let policy = "env = { pass = ['TOKEN'], set = { A = \"\\u001b[2J\\u009b\\u202e\\nallow\" } }";
    let scratch = Scratch::new(&[("p/bulkhead.toml", policy)]);
    for args in ["policy show", "policy show --json", "trust", "trust --json"] {
        let shown = scratch.ok("p", args);
        assert!(shown.contains("TOKEN") && !shown.contains("made-up"), "{shown}");
        assert!(!shown.contains(['\x1b', '\u{9b}', '\u{202e}']), "{shown:?}");
    }
    assert_eq!(scratch.show("p", "")["env"]["set"]["A"], "\x1b[2J\u{9b}\u{202e}\nallow");
}

#[test]
fn flags_reach_the_plan() {
    let flags = "--memory 1G --memory=2G --allow-tracing --allow-broad-workspace --timeout 1m \
                 --allow a.test,b.test --allow c.test:22 --cpus none --env A=b";
    let plan = Scratch::new(&[]).show("p", flags);
    assert_eq!(plan["limits"]["memory_bytes"], 2_u64 << 30);
    assert_eq!(
        [&plan["limits"]["timeout_ms"], &plan["limits"]["cpus"]],
        [&json!(60_000), &json!(null)]
    );
    assert_eq!([&plan["process"]["tracing"], &plan["workspace"]["allow_broad"]], [true, true]);
    assert_eq!(plan["network"]["allow"], json!(["a.test", "b.test", "c.test:22"]));
    assert_eq!(plan["env"]["set"], json!({"A": "b"}));
}

#[test]
fn usage_errors_are_125_and_help_is_0() {
    let scratch = Scratch::new(&[]);
    for (args, expected) in [
        ("", "a subcommand is needed"),
        ("policy", "a subcommand is needed"),
        ("trsut", "'trust'"),
        ("run --memry 1G -- true", "'--memory'"),
        ("run --cpus -1 -- true", "negative"),
        ("run --image Debian -- true", "not an image's name"),
        ("run --allow-tracing --allow=a.test --allow @pipy -- ls --help", "`@pypi`"),
        ("run --policy absent -- true", "cannot read the policy absent"),
        ("run --policy x --no-policy -- true", "cannot be used with"),
        ("init --agent vim", "claude"),
    ] {
        scratch.refused("p", args, expected);
    }
    assert!(scratch.ok("p", "--help").contains("init"));
    assert!(scratch.ok("p", "run --help").contains("--allow"));
    assert_eq!(scratch.ok("p", "--version"), format!("bulkhead {}\n", env!("CARGO_PKG_VERSION")));
    let schema: Value = serde_json::from_str(&scratch.ok("p", "policy schema")).unwrap();
    assert_eq!(schema["properties"]["limits"]["additionalProperties"], false);
}

#[test]
fn a_closed_stdout_is_quiet() {
    let scratch = Scratch::new(&[]);
    for args in ["--help", "policy schema", "policy show", "init --print"] {
        let (_, writer) = std::io::pipe().unwrap();
        let output = scratch.command("p", args).stdout(writer).output().unwrap();
        assert_eq!((output.status.code(), output.stderr), (Some(0), vec![]), "{args}");
    }
}

#[test]
fn init_fits_the_project() {
    let remote = |url: &str| format!("[remote \"origin\"]\n\turl = {url}\n");
    for (name, text, profile, host) in [
        ("README.md", "", "agent", None),
        ("Makefile", "", "dev", None),
        ("Cargo.toml", "", "dev", Some("index.crates.io")),
        ("requirements-dev.txt", "--index-url https://b.test", "dev", Some("pypi.org")),
        ("package.json", "", "dev", Some("registry.npmjs.org")),
        ("go.mod", "", "dev", Some("proxy.golang.org")),
        ("build.gradle.kts", "", "dev", Some("plugins.gradle.org")),
        ("Gemfile", "", "dev", Some("rubygems.org")),
        (".git/config", &remote("git@github.com:a/b.git"), "agent", Some("github.com:22")),
        (".git/config", &remote("https://u:p@GitLab.com/a/b"), "agent", Some("gitlab.com")),
        (".git/config", &remote("https://github.com.b.test/@github.com"), "agent", None),
    ] {
        let scratch = Scratch::new(&[(&format!("p/{name}"), text)]);
        scratch.ok("p", "init");
        let plan = scratch.show("p", "");
        assert_eq!([&plan["profile"], &plan["policy"]["trust"]], [profile, "trusted"], "{name}");
        let allow = plan["network"]["allow"].as_array().unwrap();
        assert!(host.map_or(allow.is_empty(), |host| allow.contains(&json!(host))), "{allow:?}");
        assert!(!scratch.ok("p", "init --print").contains("b.test"));
    }
}

#[test]
fn init_finds_the_remote_of_a_linked_worktree() {
    let scratch = Scratch::new(&[
        ("main/.git/config", "[remote \"origin\"]\nurl = ssh://git@codeberg.org:22/a/b"),
        ("main/.git/worktrees/p/commondir", "../..\n"),
        ("p/.git", "gitdir: ../main/.git/worktrees/p\n"),
    ]);
    assert!(scratch.ok("p", "init --print").contains("\"@codeberg\""));
}

#[test]
fn init_hides_credentials_and_spares_samples() {
    for (files, hidden) in [
        (&["p/.env", "p/.env.local", "p/.env.example"][..], json!([".env", ".env.local"])),
        (&["p/.env.local", "p/.env.\"]\nx"], json!([".env.*"])),
        (&["p/.env/pyvenv.cfg"], json!([])),
    ] {
        let scratch = Scratch::new(&files.iter().map(|name| (*name, "")).collect::<Vec<_>>());
        scratch.ok("p", "init");
        assert_eq!(scratch.show("p", "")["files"]["hide"], hidden);
    }
}

#[test]
fn init_has_a_policy_for_each_agent() {
    for (agent, key, host) in [
        ("claude", "ANTHROPIC_API_KEY", "api.anthropic.com:443"),
        ("codex", "OPENAI_API_KEY", "api.openai.com:443"),
        ("gemini", "GEMINI_API_KEY", "generativelanguage.googleapis.com:443"),
        ("aider", "OPENROUTER_API_KEY", "openrouter.ai:443"),
    ] {
        let scratch = Scratch::new(&[]);
        scratch.ok("p", &format!("init --agent {agent}"));
        let plan = scratch.show("p", "");
        assert_eq!(plan["profile"], "dev");
        let secret = plan["secrets"].as_array().unwrap().iter().find(|it| it["name"] == key);
        assert_eq!(secret.unwrap()["hosts"], json!([host]), "{agent}");
        assert_eq!(plan["env"]["pass"], json!([]));
        assert!(plan["network"]["allow"].as_array().unwrap().contains(&json!(host)), "{agent}");
    }
}

#[test]
fn init_replaces_only_with_force_and_never_through_a_link() {
    let scratch = Scratch::new(&[("precious", "mine")]);
    let path = scratch.root.join("p/bulkhead.toml");
    let printed = scratch.ok("p", "init --print");
    assert!(!path.exists() && !scratch.root.join("state").exists());

    symlink("../precious", &path).unwrap();
    scratch.refused("p", "init", "--force");
    scratch.ok("p", "init --force");
    assert_eq!(fs::read_to_string(scratch.root.join("precious")).unwrap(), "mine");
    assert_eq!(fs::read_to_string(path).unwrap(), printed);
    assert_eq!(fs::read_dir(scratch.root.join("p")).unwrap().count(), 2);
}
