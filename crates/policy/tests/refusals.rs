//! What is refused, and what the message says.

mod common;

use bulkhead_policy::PolicyFile;
use common::{plan, resolve};

#[track_caller]
fn refused(file: impl AsRef<[u8]>, flags: &str, expected: &str) {
    let shown = String::from_utf8_lossy(file.as_ref()).chars().take(80).collect::<String>();
    match resolve(file, flags) {
        Ok(_) => panic!("accepted: {shown} {flags}"),
        Err(error) => assert!(error.to_string().contains(expected), "{error}\nlacks: {expected}"),
    }
}

#[test]
fn an_error_has_its_place_line_and_suggestion() {
    let error = resolve("version = 1\r\n\r\n[limits]\r\n  memroy = '1G'\r\n", "").unwrap_err();
    assert_eq!(error.line(), Some(4));
    assert_eq!(
        error.to_string(),
        "bulkhead.toml:4: unknown key `memroy` under `[limits]`; did you mean `memory`?\n  \
         4 | memroy = '1G'"
    );
    assert_eq!(resolve("network.allow = [\n'a.test',\n'b c',\n]", "").unwrap_err().line(), Some(3));
}

#[test]
fn bad_keys_and_types() {
    for (file, expected) in [
        ("[netwrok]", "did you mean the table `[network]`?"),
        ("memory = '1G'", "did you mean `memory` under `[limits]`?"),
        ("'limits.memory' = '1G'", "did you mean `memory` under `[limits]`?"),
        ("[files]\nallow = []", "did you mean `allow` under `[network]`?"),
        ("[limits]\nprofile = 'dev'", "did you mean `profile`, above the first table?"),
        ("[limits]\ntmpfs_size = '1M'", "did you mean `tmpfs`?"),
        ("[env]\nCI = '1'", "the keys here are pass, set"),
        ("'' = 1", "unknown key"),
        ("[limits]\ncpu_weight = 1\nCPU-weight = 2", ":3: `CPU-weight` is a second spelling"),
        ("[limits]\n[Limits]", ":2: `Limits` is a second spelling"),
        ("name = 'a'\nname = 'b'", ":2: invalid TOML"),
        ("network = false", "put its keys under `[network]`"),
        ("limits.reveal = 'true'", "without quotes"),
        ("limits.memory = ['1G']", "found array"),
        ("files.hide = [1]", "each item of `files.hide` must be a string"),
        ("env.set = ['A=b']", "must be a table"),
        ("env.set.A = 1", "needs quotes"),
        ("env.set.'A=b' = 'c'", "holds a `=`"),
        ("env.set.A = \"\\u0000\"", "NUL"),
        ("env.pass = ['A=b']", "goes in `env.set`"),
        ("limits.memory = 384M", "needs quotes"),
        ("profile = “dev”", "straight quotes"),
        ("require = ['landlok']", "did you mean `landlock`?"),
        ("future = 1\nversion = 2", "upgrade Bulkhead"),
        ("version = 0", "must be 1"),
        ("limits.memory = 384", "did you mean `384M`?"),
        ("limits.cpus = nan", "not a number of cores"),
        ("limits.timeout = inf", "not a duration"),
        ("limits.pids = 1e30", "above the maximum"),
    ] {
        refused(file, "", expected);
    }
}

#[test]
fn bad_values() {
    for (flags, expected) in [
        ("memory=0", "below the minimum of 4M"),
        ("memory=-1G", "negative"),
        ("memory=1,5G", "not a size"),
        ("memory=1GG", "not a size"),
        ("memory=1é", "not a size"),
        ("memory=", "not a size"),
        ("memory=18446744073709551616", "above the maximum"),
        ("memory=999999999999999999999999999999999999999999T", "above the maximum"),
        ("cpus=0.009", "below the minimum of 0.01"),
        ("cpu-weight=10001", "above the maximum of 10000"),
        ("pids=1.5", "not a whole number"),
        ("timeout=0", "below the minimum"),
        ("timeout=1m30", "not a duration"),
        ("timeout=30s1m", "not a duration"),
        ("timeout=366d", "above the maximum"),
        ("profile=deb", "did you mean `dev`?"),
        ("name=../x", "not a name"),
        ("name=-x", "not a name"),
        ("env=AWS_*", "not a variable's name"),
        ("allow=@pipy", "did you mean `@pypi`?"),
        ("allow=@cargo", "did you mean `@crates`?"),
        ("allow=pypi", "did you mean the preset `@pypi`?"),
        ("allow=https://a.test", "is a URL"),
        ("allow=", "not a host name"),
        ("resolve=a.test=127.0.0.1", "HOST:PORT=ADDR:PORT"),
        ("resolve=192.0.2.1:80=127.0.0.1:80", "only a name"),
        ("resolve=a.test:80=0.0.0.0:80", "cannot be dialled"),
        ("publish=0.0.0.0:80:80", "always loopback"),
        ("publish=0", "not a port"),
        ("host-port=65536", "not a port"),
        ("mount=a:b", "absolute path"),
        ("mount=a:/b:rx", "SRC[:DST][:rw|ro]"),
        ("mount=a:/b/../c", "cannot hold `..`"),
        ("mount=link/../c", "cannot hold `..`"),
        ("mount=a:/", "sandbox's `/`"),
        ("mount=:/a", "empty"),
        ("mount=~other/x", "your own home"),
        ("mount=$ABSENT/x", "is not set"),
        ("hide=!keep", "exception"),
        ("hide=../x", "leaves the workspace"),
        ("hide=[a", "not a glob"),
        ("hide=/", "names no file"),
        (r"hide=keys\prod", "write `/`"),
    ] {
        refused("", flags, expected);
    }
    refused("", &format!("name={}", "a".repeat(65)), "not a name");
    refused("limits.memory = 'lots'", "memory=1G", "bulkhead.toml:1");
}

#[test]
fn contradictions() {
    for (file, flags, expected) in [
        ("[network]\nallow = 'a.test'\ndeny = 'A.test'", "", "`network.deny` at bulkhead.toml:3"),
        ("network.deny = '*.a.test'", "allow=*.x.a.test", "--allow: `*.x.a.test` opens nothing"),
        ("", "allow=a.test deny=a.test:80,a.test:443", "opens nothing"),
        ("", "allow=a.test:10-20 deny=a.test:15-30,a.test:1-14", "opens nothing"),
        ("", "allow=10.1.2.3:5432 deny=10.0.0.0/8", "opens nothing"),
        ("", "allow=@pypi deny=*.org", "opens nothing"),
        ("limits.memory_soft = '2G'", "memory=1G", "`1G`, from --memory"),
        ("", "tmpfs-size=1G", "384M, from the profile"),
        ("files.mounts = '/a:/x'", "mount=/b:/x/", "same path inside"),
        ("", "mount=/a mount=/a:rw", "same path inside"),
        ("", "mount=/p", "is the workspace"),
        ("", "publish=80:1 publish=80:2", "same host port"),
        ("", "publish=8080:80 host-port=80", "cannot both"),
        ("", "resolve=a.test:1=127.0.0.1:1 resolve=A.test:1=127.0.0.1:2", "same name and port"),
        ("files.hide = 'x'\nworkspace.mode = 'none'", "", "only workspace files"),
        ("", "hide=x workspace-mode=none", "only workspace files"),
        ("files.hide = 'x'", "workspace-mode=none mount=.", "only workspace files"),
        ("files.hide = 'sub/'", "workspace=.", "hides the whole folder"),
        ("files.hide = 'sub/**'", "workspace=.", "hides the whole folder"),
        ("files.hide = '{sub/a,b}'", "workspace=.", "several globs"),
        ("env = { pass = 'A', set = { A = 'b' } }", "", "also given by `env.pass`"),
    ] {
        refused(file, flags, expected);
    }
}

#[test]
fn a_tool_that_does_not_exist_is_refused_by_name() {
    refused("tools.allow = ['teleport']", "", "`teleport` is not one of run_code");
}

#[test]
fn a_variable_named_as_a_mount_is_not_quoted() {
    let error = resolve("files.mounts = '$TOKEN'", "").unwrap_err().to_string();
    assert!(error.contains("not an absolute path") && !error.contains("made-up"), "{error}");
}

#[test]
fn other_encodings_are_named_as_the_cause() {
    refused(b"version = 1\nname = 'caf\xe9'", "", ":2: this is not UTF-8");
    refused(b"v\0e\0r\0", "", "not UTF-8");
    refused(b"\xff\xfe#\0\x00\xd8", "", "not UTF-8");
    refused(b"\xff\xfe#\0#", "", "not UTF-8");
    refused("version = 1\rname = 'a'\r", "", "LF or CRLF");
}

#[test]
fn input_is_bounded() {
    let comment = "#".repeat(PolicyFile::MAX_BYTES);
    assert_eq!(plan(&comment, ""), plan("", ""));
    refused(comment + "#", "", "at most 256 KiB");

    let ports = |count| format!("network.host_ports = {:?}", (1..=count).collect::<Vec<_>>());
    assert_eq!(plan(ports(1024), "").network.host_ports.len(), 1024);
    refused(ports(1025), "", "at most 1024 items");
    refused(format!("network.allow = '{}'", "a.test,".repeat(1025)), "", "at most 1024 items");
    refused("", &"allow=a.test ".repeat(1025), "at most 1024 values");

    for deep in
        ["[".repeat(50_000), "{a=".repeat(50_000), format!("{{{}a=1}}", "a.".repeat(50_000))]
    {
        refused(format!("name = {deep}"), "", "invalid TOML");
    }
    refused(format!("files.hide = '{}'", "{".repeat(500)), "", "pairs of braces");
    refused("", &format!("ca={}", "a".repeat(4096)), "longer than 4095");
    assert!(resolve("a".repeat(200_000) + " = 1", "").unwrap_err().to_string().len() < 600);
}
