//! What `scripts/package` builds, installed away from the checkout. `scripts/test-installs` has
//! the two ways of `cargo install`.

mod deb;
mod service;
mod shells;
#[path = "../support/mod.rs"]
mod support;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use support::{Host, Ran, each_caller, installed};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const SMOKE: &str = include_str!("../../../../packaging/smoke");

fn package() -> Command {
    let mut package = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/package"));
    package.env("PIP_NO_INDEX", "1").env("PIP_FIND_LINKS", installed("test-wheels"));
    package.env("CARGO_NET_OFFLINE", "true").env("DPKG_DEB_COMPRESSOR_TYPE", "gzip");
    package.env("DPKG_DEB_COMPRESSOR_LEVEL", "1").env("MAINTAINER", "Tests <tests@example.com>");
    package
}

/// The package whose name ends so. They are built once.
fn built(ending: &str) -> PathBuf {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("release");
        _ = fs::remove_dir_all(&folder);
        Ran::of(package().args(["--binary", env!("CARGO_BIN_EXE_bulkhead"), "--out"]).arg(&folder))
            .ok();
        folder
    });
    let mut files = fs::read_dir(&*FOLDER).unwrap().map(|it| it.unwrap().path());
    files.find(|it| it.to_str().unwrap().ends_with(ending)).expect(ending)
}

/// Puts the tarball's files in place of the caller's `bulkhead`, as the manual does in `/usr/local`.
fn unpack(host: &Host) {
    fs::remove_file(&host.binary).unwrap();
    let mut tar = Command::new("tar");
    Ran::of(
        tar.arg("-xzf").arg(built(".tar.gz")).arg("--strip-components=1").current_dir(&host.root),
    )
    .clean();
}

/// Holds the files of the `.deb`, in `../deb`.
fn with_deb_unpacked() -> Host {
    let host = Host::new();
    Ran::of(host.command("dpkg-deb").arg("--extract").arg(built(".deb")).arg("../deb")).clean();
    host
}

#[test]
fn the_tarball_does_the_main_job() {
    each_caller(|host| {
        unpack(host);
        let ran = Ran::of(&mut host.offline(host.write("../smoke", SMOKE)));
        assert_eq!(ran.clean(), format!("{} works", host.binary.display()));
    });
}

#[test]
fn the_wheel_does_the_main_job_in_a_clean_environment() {
    const JOB: &str = r#"
from bulkhead_sandbox import Sandbox
with Sandbox(allow=["@pypi"], flags=["--cpus", "none"]) as sandbox:
    result = sandbox.run("id -u; ls -A ~; curl -sSI https://example.com")
    allowed = {it["decision"]["allowed"] for it in sandbox.audit() if it.get("host") == "example.com"}
    print(result.stdout.strip(), result.exit_code != 0, allowed)"#;
    let clean = Host::new();
    let uv = || {
        let mut uv = clean.command(installed("test-venv/bin/uv"));
        uv.args(["--quiet", "--no-cache", "--offline", "--no-config"]);
        uv
    };
    Ran::of(uv().args(["venv", "--python", "/usr/bin/python3"])).ok();
    let wheel = built(&format!("bulkhead_sandbox-{VERSION}-py3-none-any.whl"));
    let install = ["pip", "install", "--no-index", "--find-links"];
    Ran::of(uv().args(install).args([installed("test-wheels"), wheel])).ok();
    each_caller(|host| {
        unpack(host);
        let ran = Ran::of(host.offline(clean.path(".venv/bin/python")).args(["-c", JOB]));
        assert_eq!(ran.ok(), "1000 True {False}");
    });
}

#[test]
fn the_notices_cover_the_crates_and_the_libraries_that_are_linked_in() {
    let host = Host::new();
    unpack(&host);
    let notices = host.outside("zcat ../share/doc/bulkhead/THIRD-PARTY.gz");
    let wanted = [
        "\nring 0.",
        "\nwasmtime ",
        "\nvirtiofsd ",
        "LLVM Exceptions to the Apache 2.0 License",
        "UNICODE LICENSE V3",
        "GNU LESSER GENERAL PUBLIC LICENSE",
        "\nRust's standard library\n",
    ];
    wanted.iter().for_each(|text| assert!(notices.clean().contains(text), "{text}"));
    assert!(!notices.stdout.contains("\nproptest "));
    assert!(host.read("../share/doc/bulkhead/LICENSE").contains("Apache License"));
}

#[test]
fn only_a_static_binary_of_this_version_is_packaged() {
    let host = Host::new();
    let source = format!("int puts(const char *); int main() {{ puts(\"bulkhead {VERSION}\"); }}");
    host.write("dynamic.c", source);
    host.outside("cc dynamic.c -o dynamic").ok();
    let with = |words: &str| {
        Ran::of(package().current_dir(&host.project).args(["--out", "out"]).args(words.split(' ')))
    };
    with("--binary dynamic").fails("dynamic is not linked statically");
    with("--binary /bin/true").fails(&format!("is not Bulkhead {VERSION}"));
    with("--binary").fails("--binary needs a value");
    with("rpm").fails("unknown argument rpm");
    assert_eq!(fs::read_dir(host.path("out")).unwrap().count(), 0);
}
