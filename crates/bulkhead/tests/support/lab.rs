//! Long-lived sandboxes, which are removed when a test ends.

use std::fs;
use std::ops::Deref;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::{Host, Ran, each_caller, eventually, tier};

/// A caller whose keepers do not outlive the test.
pub struct Lab<'a>(pub &'a Host);

pub fn each_lab(test: impl Fn(&Lab)) {
    each_caller(|host| test(&Lab(host)));
}

impl Lab<'_> {
    /// Runs `bulkhead` with these words.
    pub fn ask(&self, words: &str) -> Ran {
        Ran::of(&mut self.bulkhead(words))
    }

    #[track_caller]
    pub fn json(&self, words: &str) -> Value {
        serde_json::from_str(self.ask(&format!("{words} --json")).ok()).unwrap()
    }

    /// `bulkhead create`, with no CPU quota unless the flags set one.
    pub fn creating(&self, name: &str, flags: &str) -> Command {
        self.bulkhead(&format!(
            "create --name {name} --cpus none {} {flags}",
            tier::flags(&tier::CHOSEN)
        ))
    }

    #[track_caller]
    pub fn create(&self, name: &str, flags: &str) {
        Ran::of(&mut self.creating(name, flags)).clean();
    }

    /// `bulkhead exec WORDS -- sh -c SCRIPT`.
    pub fn executing(&self, words: &str, script: &str) -> Command {
        let mut command = self.bulkhead(&format!("exec {words} -- sh -c"));
        command.arg(script);
        command
    }

    pub fn sh(&self, words: &str, script: &str) -> Ran {
        Ran::of(&mut self.executing(words, script))
    }

    /// The same for a Python program.
    pub fn py(&self, words: &str, program: &str) -> Ran {
        Ran::of(self.executing(words, r#"exec /usr/bin/python3 -c "$0""#).arg(program))
    }

    /// The state that `ls` shows, or nothing.
    pub fn state(&self, name: &str) -> String {
        let all = self.json("ls");
        let own = all["sandboxes"].as_array().unwrap().iter().find(|it| it["name"] == name);
        own.map_or("", |it| it["state"].as_str().unwrap()).into()
    }

    /// What the keeper says of itself.
    pub fn running(&self, name: &str) -> Value {
        serde_json::from_str(&self.read(&format!("../state/store/sandboxes/{name}/running.json")))
            .unwrap()
    }

    /// Kills the keeper, which leaves what a reboot would, and more.
    pub fn crash(&self, name: &str) {
        let keeper = Pid::from_raw(self.running(name)["pid"].as_i64().unwrap() as i32).unwrap();
        kill_process(keeper, Signal::KILL).unwrap();
        eventually("the keeper is gone", || self.state(name) == "stopped");
    }

    /// The number of entries in a folder of the store.
    pub fn stored(&self, folder: &str) -> usize {
        fs::read_dir(self.path(&format!("../state/store/{folder}"))).map_or(0, Iterator::count)
    }
}

impl Deref for Lab<'_> {
    type Target = Host;

    fn deref(&self) -> &Host {
        self.0
    }
}

impl Drop for Lab<'_> {
    fn drop(&mut self) {
        self.outside("bulkhead ls -q | xargs -r bulkhead rm --force");
    }
}
