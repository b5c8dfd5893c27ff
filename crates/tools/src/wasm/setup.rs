//! Builds the guests. All that comes from a registry runs in a jail with no network.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{self, Stdio};

use bulkhead_plan::code::Language;
use bulkhead_plan::{Access, Mount, Tier};
use bulkhead_runtime::{Command, Options};
use bulkhead_wasm::{MAX_MODULE_BYTES, sources};
use flate2::read::GzDecoder;
use serde_json::json;
use tar::Archive;
use tempfile::TempDir;

use super::cache::{produce, workshop};
use super::download::{COMPONENTIZE_PY, Pin, QUICKJS_WASI};
use super::guests::{self, COMPILED, MODULE};
use crate::error::{Result, Step, refused};
use crate::worker::{self, Work};

const BUILD_PYTHON: &str = include_str!("../../drivers/build_python.py");
/// That of the pinned guest.
const PYTHON_VERSION: &str = "3.14";

/// Where the pinned packages come from.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Packages {
    /// PyPI and npm, or the mirrors that pip and npm are set to use.
    Registries,
    /// A folder that [`download_packages`] filled.
    Folder(PathBuf),
}

impl Packages {
    fn get(&self, pin: &Pin, progress: &dyn Fn(&str)) -> Result<Vec<u8>> {
        match self {
            Self::Registries => pin.download(progress),
            Self::Folder(folder) => pin.read(folder),
        }
    }
}

/// Saves the pinned packages in a folder, for a machine that reaches no registry.
pub fn download_packages(folder: &Path, progress: &dyn Fn(&str)) -> Result<()> {
    fs::create_dir_all(folder).step_on("create", folder)?;
    for pin in [QUICKJS_WASI, COMPONENTIZE_PY].iter().filter(|pin| pin.read(folder).is_err()) {
        let path = folder.join(pin.file);
        fs::write(&path, pin.download(progress)?).step_on("write", &path)?;
    }
    Ok(())
}

/// Builds and compiles a language's guest, as far as that has not been done. With `recompile`,
/// its machine code is made again, as it must be on another CPU.
pub fn set_up(
    language: Language,
    packages: &Packages,
    recompile: bool,
    options: &Options,
    progress: &dyn Fn(&str),
) -> Result<()> {
    let (home, name) = (super::home(options)?, language.name());
    let Some(folder) = guests::folder(language, &home) else {
        return refused(format!("the wasm tier has no {name}"));
    };
    let all = home.create(guests::FOLDER).step_on("create", &folder)?;
    let _turn = File::open(&all).and_then(|it| it.lock().map(|()| it)).step_on("lock", &all)?;
    let failed = |why| refused(format!("cannot build the {name} guest: {why}"));
    if !folder.exists() {
        let draft = tempfile::Builder::new().prefix(&format!("{name}-")).tempdir_in(&all);
        let draft = draft.step_on("write in", &all)?;
        let build = if language == Language::Python { build_python } else { build_javascript };
        build(&draft, packages, options, progress)?.or_else(failed)?;
        publish(draft.path())
            .and_then(|()| fs::rename(&draft, &folder))
            .step_on("write", &folder)?;
    }
    if recompile || !guests::is_ready(language, &home) {
        progress(&format!("compiling the {name} guest for this CPU"));
        let module = fs::read(folder.join(MODULE)).step_on("read", folder.join(MODULE))?;
        let command = Command::new(worker::command(&Work::Compile));
        let plan = workshop("setup", options)?;
        produce(&plan, options, command, &module, &folder.join(COMPILED))?.or_else(failed)?;
        remove_others(&all, &format!("{name}-"), &folder);
        remove_others(&folder, "wasmtime-", &folder.join(COMPILED));
    }
    progress(&format!("{name} is ready on the wasm tier"));
    Ok(())
}

fn build_javascript(
    draft: &TempDir,
    packages: &Packages,
    options: &Options,
    progress: &dyn Fn(&str),
) -> Result<Result<(), String>> {
    let package = packages.get(&QUICKJS_WASI, progress)?;
    let unpack = || {
        let mut archive = Archive::new(GzDecoder::new(&*package));
        let mut entries = archive.entries()?.flatten();
        let entry = entries.find(|it| *it.path_bytes() == *b"package/quickjs.wasm");
        let mut module = Vec::new();
        entry.ok_or(io::ErrorKind::NotFound)?.take(MAX_MODULE_BYTES).read_to_end(&mut module)?;
        io::Result::Ok(module)
    };
    let quickjs = unpack().step_on("unpack", QUICKJS_WASI.file)?;
    progress("pre-initialising QuickJS");
    let command = Command::new(worker::command(&Work::PreinitialiseJavascript));
    produce(&workshop("setup", options)?, options, command, &quickjs, &draft.path().join(MODULE))
}

fn build_python(
    draft: &TempDir,
    packages: &Packages,
    options: &Options,
    progress: &dyn Fn(&str),
) -> Result<Result<(), String>> {
    let wheel = draft.path().join("wheel");
    let written = fs::write(&wheel, packages.get(&COMPONENTIZE_PY, progress)?);
    written.step_on("write", &wheel)?;
    progress("pre-initialising CPython, which takes about half a minute");
    let mut plan = workshop("setup", options)?;
    (plan.tier, plan.toolchains) = (Tier::Native, true);
    plan.own.push(Mount::new(&wheel, "/.bulkhead/wheel", Access::ReadOnly));
    let files = json!(sources::PYTHON_GUEST).to_string();
    let command = Command::new(["python3", "-I", "-c", BUILD_PYTHON, "/.bulkhead/wheel"]);
    let archive = draft.path().join("archive");
    if let Err(why) = produce(&plan, options, command, files.as_bytes(), &archive)? {
        return Ok(Err(format!("{why} (the build needs python3, 3.9 or later, on PATH)")));
    }
    let unpack = || {
        for entry in Archive::new(File::open(&archive)?).entries()? {
            let mut entry = entry?;
            if entry.header().entry_type().is_file() {
                entry.unpack_in(draft.path())?;
            }
        }
        fs::remove_file(&archive).and(fs::remove_file(&wheel))
    };
    unpack().map(Ok).step_on("unpack", &archive)
}

/// Makes a tree readable by whoever a sandbox runs as. The folder above it stays private.
fn publish(path: &Path) -> io::Result<()> {
    let kind = fs::symlink_metadata(path)?.file_type();
    if kind.is_dir() {
        fs::set_permissions(path, Permissions::from_mode(0o755))?;
        fs::read_dir(path)?.try_for_each(|entry| publish(&entry?.path()))?;
    } else if kind.is_file() {
        fs::set_permissions(path, Permissions::from_mode(0o644))?;
    }
    Ok(())
}

/// Removes what earlier versions, and builds that were cut short, have left.
fn remove_others(folder: &Path, prefix: &str, kept: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(prefix) && entry.path() != kept {
            _ = fs::remove_dir_all(entry.path()).or_else(|_| fs::remove_file(entry.path()));
        }
    }
}

/// Adds pure-Python packages, and what they need, to the Python guest. The host's pip gets them as
/// wheels, so none of their code runs.
pub fn add_packages(requirements: &[String], options: &Options) -> Result<()> {
    let home = super::home(options)?;
    let folder =
        home.create(guests::PACKAGES).step_on("create", home.path().join(guests::PACKAGES))?;
    let mut pip = process::Command::new("python3");
    // `-I` keeps a `pip.py` in the working directory, which a sandbox may have written, from running.
    pip.args(["-I", "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--upgrade"]);
    pip.args(["--no-compile", "--only-binary=:all:", "--platform=any", "--implementation=py"]);
    pip.args(["--abi=none", "--python-version", PYTHON_VERSION, "--target"]).arg(&folder);
    pip.env("PIP_ROOT_USER_ACTION", "ignore").env("PIP_USER", "0");
    let status = pip.arg("--").args(requirements).stdin(Stdio::null()).status();
    if !status.step("run python3, whose pip gets the packages")?.success() {
        return refused(
            "pip could not install that as pure-Python wheels; a package that needs native code \
             runs with --tier native",
        );
    }
    publish(&folder).step_on("write", &folder)
}
