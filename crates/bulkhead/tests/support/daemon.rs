//! Others' servers, which end with the test binary even if it is killed.

use std::fs::{self, File};
use std::io::Read;
use std::net::Ipv4Addr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::{PATIENCE, SYSTEM_PATH, installed};

/// A shell that cleans up once its input closes, which the kernel sees to when we are killed.
struct Watchdog(Child);

impl Watchdog {
    fn start(shell: &mut Command) -> Self {
        Self(shell.stdin(Stdio::piped()).process_group(0).spawn().unwrap())
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        _ = self.0.wait();
    }
}

/// A folder and a loopback address for some daemons. Nothing else uses the address, so a daemon
/// can have fixed ports, and gets them again after a stop.
pub struct Site {
    pub folder: PathBuf,
    pub ip: Ipv4Addr,
    _remover: Watchdog,
}

impl Site {
    pub fn new() -> Self {
        let folder = tempfile::Builder::new().prefix("bh").tempdir_in("/var/tmp").unwrap().keep();
        let mut random = [0; 3];
        File::open("/dev/urandom").unwrap().read_exact(&mut random).unwrap();
        // A daemon may write for a moment longer.
        let script = r#"read -r _; for _ in 1 2 3; do rm -rf "$0" && break; sleep 1; done"#;
        let mut shell = Command::new("sh");
        shell.args(["-c", script]).arg(&folder).stdout(Stdio::null()).stderr(Stdio::null());
        let ip = Ipv4Addr::new(127, random[0].clamp(1, 254), random[1], random[2].clamp(1, 254));
        Self { folder, ip, _remover: Watchdog::start(&mut shell) }
    }

    /// A program of the system's or from conda-forge, with no settings or proxy of the caller's.
    pub fn command(&self, program: &str) -> Command {
        let path = format!("{}:{SYSTEM_PATH}", installed("test-conda/bin").display());
        let mut command = Command::new(program);
        command.current_dir(&self.folder).env_clear().stdin(Stdio::null());
        command.env("PATH", path).env("HOME", &self.folder);
        command
    }

    /// Starts a program with these words, and waits until `is_up`.
    pub fn daemon(&self, words: &str, mut is_up: impl FnMut() -> bool) -> Daemon {
        let words: Vec<_> = words.split_whitespace().collect();
        let path = self.folder.join(format!("{}.log", words[0]));
        let log = File::create(&path).unwrap();
        let script = r#"{ "$@" & trap 'kill -9 $!; wait' TERM; wait; echo "ENDED"; } &
                        read -r _; kill $!; wait"#;
        let mut shell = self.command("sh");
        shell.args(["-c", script, "sh"]).args(&words).stderr(log.try_clone().unwrap()).stdout(log);
        let (daemon, start) = (Daemon(Watchdog::start(&mut shell)), Instant::now());
        while !is_up() {
            let log = fs::read_to_string(&path).unwrap_or_default();
            let hopeful = !log.ends_with("ENDED\n") && start.elapsed() < 5 * PATIENCE;
            assert!(hopeful, "{} did not start:\n{log}", words[0]);
            sleep(Duration::from_millis(200));
        }
        daemon
    }

    /// Whether curl succeeds with these words.
    pub fn answers(&self, words: &[&str]) -> bool {
        let mut curl = self.command("curl");
        curl.args(["-sf", "--max-time", "20", "-o", "/dev/null"]).args(words);
        curl.status().unwrap().success()
    }
}

/// It is killed when this is dropped.
pub struct Daemon(Watchdog);
