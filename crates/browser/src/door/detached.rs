//! A door that outlasts the command which opened it, on a long-lived sandbox.
//!
//! It is two processes: the door, and a guard that only waits for it. Whichever outlives the other
//! or the browser removes the sandbox, so that no kill leaves a profile behind.

use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{self, Command, ExitCode, Stdio};
use std::time::SystemTime;
use std::{env, fs, thread};

use bulkhead_plan::Plan;
use bulkhead_plan::browser::DOWNLOADS;
use bulkhead_runtime::kept::Kept;
use bulkhead_runtime::{Home, Options, own};
use serde::{Deserialize, Serialize};

use super::{Door, Files};
use crate::Link;
use crate::error::{Error, Result, Step, shown};

pub const ROLE: &str = "--browser-door";
const GUARDED: &str = "guarded";

#[derive(Serialize, Deserialize)]
struct Orders {
    home: PathBuf,
    name: String,
    created: SystemTime,
    downloads: Option<PathBuf>,
}

/// Makes a long-lived sandbox of a [prepared](crate::prepare) plan, and starts its browser. Returns
/// the browser's address, and notes for the user. The sandbox is removed when the browser ends.
/// Whole downloads are copied to the host's folder `downloads`, which is made if need be.
pub fn start(
    plan: &Plan,
    downloads: Option<&Path>,
    options: &Options,
) -> Result<(String, Vec<String>)> {
    let folder = |path: &Path| {
        let real = fs::create_dir_all(path).and_then(|()| fs::canonicalize(path));
        real.map_err(|cause| {
            Error::Refused(format!("cannot put downloads in {}: {cause}", shown(path)))
        })
    };
    let downloads = downloads.map(folder).transpose()?;
    let (kept, notes) = Kept::create(plan, None, options)?;
    let (home, name, created) =
        (kept.home().path().into(), kept.name().into(), kept.info()?.created);
    let url = detach(&Orders { home, name, created, downloads }, options);
    url.map(|url| (url, notes)).inspect_err(|_| _ = kept.remove_if_created(created))
}

fn detach(orders: &Orders, options: &Options) -> Result<String> {
    let mut guard = Command::new(own::binary(&options.launcher)?);
    guard.arg(ROLE).arg(serde_json::to_string(orders).step("describe the browser")?);
    guard.current_dir("/").stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut guard = guard.spawn().step("start the browser's door")?;
    let line = guard.stdout.take().and_then(|it| BufReader::new(it).lines().next()?.ok());
    _ = guard.wait();
    let answer = line.and_then(|line| serde_json::from_str::<Result<String, String>>(&line).ok());
    answer.unwrap_or(Err("the browser's door has ended".into())).map_err(Error::Lost)
}

pub fn main() -> ExitCode {
    let text = env::args().nth(2).unwrap_or_default();
    let Ok(orders) = serde_json::from_str::<Orders>(&text) else { return ExitCode::FAILURE };
    let mut options = Options::default();
    options.home = Some(Home::at(&orders.home));
    let Ok(kept) = Kept::at(&orders.name, &options) else { return ExitCode::FAILURE };
    let outcome = match env::args().nth(3).as_deref() {
        Some(GUARDED) => keep(&kept, &orders),
        _ => guard(&text).step("start the browser's door"),
    };
    if let Err(error) = outcome {
        tell(&Err(error.to_string()));
    }
    _ = kept.remove_if_created(orders.created);
    ExitCode::SUCCESS
}

fn guard(orders: &str) -> io::Result<()> {
    bulkhead_sys::fork::detach()?;
    bulkhead_sys::signal::ignore_broken_pipes();
    // Its input closes when the guard is killed.
    let (input, _alive) = io::pipe()?;
    let mut door = Command::new("/proc/self/exe");
    std::os::unix::process::CommandExt::arg0(&mut door, "bulkhead");
    door.args([ROLE, orders, GUARDED]).stdin(input).status().map(drop)
}

fn keep(kept: &Kept, orders: &Orders) -> Result<()> {
    let (watched, created) = (kept.clone(), orders.created);
    thread::spawn(move || {
        _ = io::stdin().read_line(&mut String::new());
        _ = watched.remove_if_created(created);
        process::exit(0)
    });
    let (link, plan) = (Link::launch(kept)?, kept.info()?.plan);
    let mut files = Files::of(&plan);
    if let Some(folder) = orders.downloads.clone() {
        let inside = kept.files("deliver downloads")?.root.folder(DOWNLOADS.as_ref());
        let room = plan.browser.download_bytes.unwrap_or(plan.limits.tmpfs_bytes());
        inside
            .and_then(|from| files.deliver_to(folder, from, room))
            .step("open the downloads folder")?;
    }
    let door = Door::open(link, files)?;
    tell(&Ok(door.url()));
    door.serve()
}

fn tell(answer: &Result<String, String>) {
    _ = writeln!(io::stdout(), "{}", serde_json::json!(answer));
}
