//! Finds the browser, and adds what it needs to a plan.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use bulkhead_plan::browser::Engine;
use bulkhead_plan::{Access, Mount, Plan, Tier, Tool};
use bulkhead_runtime::{Launcher, avoids, own};

use crate::error::{Error, Result, shown};

/// Where a browser from outside the system's folders is shown.
const INSTALLATION: &str = "/.bulkhead/browser";
/// A folder with one of these is a browser's own, and so may be shown whole.
const MARKS: [&str; 3] = ["icudtl.dat", "libxul.so", "properties.json"];
/// Without it, each start reads every font.
const FONT_CACHE: &str = "/var/cache/fontconfig";

/// Furnishes a plan for its browser: inspection, the downloads folder, and the browser itself. A
/// browser that is missing is reported when it is started.
pub fn prepare(plan: &mut Plan, launcher: &Launcher) -> Result<()> {
    if matches!(plan.tier, Tier::Process | Tier::Wasm) {
        let tier = plan.tier.name();
        return Err(Error::Refused(format!(
            "a browser cannot run on the {tier} tier; use native, gvisor or microvm"
        )));
    }
    own::show_binary(plan, launcher)?;
    (plan.network.inspect_all, plan.network.blocked_pages) = (true, true);
    // Other programs may speak something else than HTTP on the other ports.
    plan.network.inspect_every_port =
        ![Tool::Bash, Tool::RunCode].iter().any(|it| plan.offers(*it));
    if !std::mem::replace(&mut plan.browser.furnished, true) && plan.image.is_none() {
        let cache = Some(FONT_CACHE).filter(|it| Path::new(it).is_dir());
        plan.own.extend(cache.map(|it| Mount::new(it, it, Access::ReadOnly)));
        // One that was set and is in a grant is left to be found inside.
        let (set, writable) = (plan.browser.program.as_deref(), writable(plan));
        if let Ok(program) = find(plan.browser.engine, set, &writable) {
            plan.browser.program = Some(show(&program, plan));
        }
    }
    Ok(())
}

/// The real folders in which a sandbox may have planted a browser, or a link to any host file.
fn writable(plan: &Plan) -> Vec<PathBuf> {
    let mounts = plan.mounts.iter().filter(|it| it.access == Access::ReadWrite);
    let granted =
        mounts.map(|it| it.source.clone()).chain(plan.workspace.clone().map(|it| it.path));
    // The current folder is the default workspace of earlier runs, unless it holds the home.
    let home = PathBuf::from(env::var_os("HOME").unwrap_or("/".into()));
    let here =
        env::current_dir().ok().filter(|it| !home.starts_with(it) && !it.starts_with("/usr"));
    let here = here.filter(|_| plan.browser.program.is_none());
    granted.chain(here).flat_map(fs::canonicalize).collect()
}

/// The path inside of a program of the host's.
fn show(program: &Path, plan: &mut Plan) -> PathBuf {
    let (Some(folder), Some(name), false) =
        (program.parent(), program.file_name(), program.starts_with("/usr"))
    else {
        return program.into();
    };
    let inside = Path::new(INSTALLATION).join(name);
    plan.own.push(match MARKS.iter().any(|mark| folder.join(mark).exists()) {
        true => Mount::new(folder, INSTALLATION, Access::ReadOnly),
        false => Mount::new(program, &inside, Access::ReadOnly),
    });
    inside
}

/// The real path of the browser's program: the one that was `set`, else the first on the `PATH`.
/// None is taken from or through `writable`.
pub(crate) fn find(engine: Engine, set: Option<&Path>, writable: &[PathBuf]) -> Result<PathBuf> {
    let runnable = |path: &Path| runnable(path).filter(|_| avoids(path, writable));
    if let Some(set) = set {
        let advice = "is not a program; correct --browser-path or `browser.path`";
        return runnable(set).ok_or_else(|| Error::Refused(format!("{} {advice}", shown(set))));
    }
    let names: &[_] = match engine {
        Engine::Firefox => &["firefox-esr", "firefox"],
        Engine::Camoufox => &["camoufox-bin"],
        _ => &["chromium", "chromium-browser", "google-chrome-stable", "google-chrome", "chrome"],
    };
    let path = env::var_os("PATH").unwrap_or_default();
    let folders: Vec<_> = env::split_paths(&path).filter(|it| it.is_absolute()).collect();
    let found = (names.iter().flat_map(|name| folders.iter().map(move |it| it.join(name))))
        .filter_map(|it| runnable(&it))
        // A snap needs its daemon and namespaces of its own.
        .find(|real| !real.ends_with("snap"));
    // Debian's script would load the host's extensions, which all agents would then show.
    let direct = |real: PathBuf| match real == Path::new("/usr/bin/chromium") {
        true => runnable("/usr/lib/chromium/chromium".as_ref()).unwrap_or(real),
        false => real,
    };
    found.map(direct).ok_or_else(|| missing(engine))
}

pub(crate) fn missing(engine: Engine) -> Error {
    let install = match engine {
        Engine::Firefox => "`sudo apt install firefox-esr` or `sudo dnf install firefox`, or",
        Engine::Camoufox => "`pip install camoufox && camoufox fetch`, and",
        _ => "`sudo apt install chromium` or `sudo dnf install chromium`, or",
    };
    Error::Refused(format!(
        "{} is not on the PATH; install it with {install} name its program with --browser-path",
        engine.name()
    ))
}

fn runnable(path: &Path) -> Option<PathBuf> {
    let found = fs::metadata(path).ok()?;
    fs::canonicalize(path)
        .ok()
        .filter(|_| found.is_file() && found.permissions().mode() & 0o111 != 0)
}
