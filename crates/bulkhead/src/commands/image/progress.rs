//! Shows a pull on stderr: a line for each event, and on a terminal a running total.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Write};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use bulkhead_plan::sync::lock;
use bulkhead_runtime::image::{Digest, Progress};

use crate::output;
use crate::show::size;

const ON_A_TERMINAL: Duration = Duration::from_millis(100);
const IN_A_LOG: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Meter(Mutex<State>);

#[derive(Default)]
struct State {
    total: u64,
    received: BTreeMap<Digest, u64>,
    last_shown: Option<Instant>,
    /// Whether the running total stands on the terminal's last line.
    open_line: bool,
}

impl Meter {
    pub fn show(&self, progress: Progress<'_>) {
        let mut state = lock(&self.0);
        match progress {
            Progress::Pulling(name) => state.say(format!("pulling {name}")),
            Progress::Missing(0, _) => state.say("every layer is stored already".into()),
            Progress::Missing(count, bytes) => {
                (state.total, state.last_shown) = (bytes, Some(Instant::now()));
                let layers = if count == 1 { "layer" } else { "layers" };
                state.say(format!("fetching {count} {layers}, {}", size(bytes)));
            }
            Progress::Received(layer, bytes) => {
                state.received.insert(layer.clone(), bytes);
                state.show_total();
            }
            Progress::Stored(layer, bytes) => {
                state.received.insert(layer.clone(), bytes);
                state.say(format!("stored layer {}, {}", layer.short(), size(bytes)));
            }
            Progress::Retrying(why) => state.say(format!("{why}; trying again")),
            _ => {}
        }
    }
}

impl State {
    fn say(&mut self, line: String) {
        self.erase();
        output::say(line);
    }

    fn show_total(&mut self) {
        let (done, terminal) = (self.received.values().sum(), io::stderr().is_terminal());
        let pause = if terminal { ON_A_TERMINAL } else { IN_A_LOG };
        let is_due = self.last_shown.is_none_or(|last| last.elapsed() >= pause);
        if !(is_due || terminal && done == self.total) {
            return;
        }
        let percent = u128::from(done) * 100 / u128::from(self.total.max(1));
        let line = format!("received {} of {} ({percent}%)", size(done), size(self.total));
        (self.last_shown, self.open_line) = (Some(Instant::now()), terminal);
        match terminal {
            true => _ = write!(io::stderr(), "\rbulkhead: {line}\x1b[K"),
            false => output::say(line),
        }
    }

    fn erase(&mut self) {
        if std::mem::take(&mut self.open_line) {
            _ = io::stderr().write_all(b"\r\x1b[K");
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.erase();
    }
}
