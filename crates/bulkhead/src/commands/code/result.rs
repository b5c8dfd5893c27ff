//! Shows what the code gave: as it comes, or as one JSON object.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bulkhead_plan::code::{Bundle, PLAIN_TEXT};
use bulkhead_plan::report::{Exit, Report};
use bulkhead_tools::code::{self, About, Outcome, Output};
use rustix::fs::{AtFlags, Mode, OFlags, mkdirat, openat, unlinkat};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::error::Error;
use crate::output::{self, shown};
use crate::summary::summarise;

pub struct Collector {
    /// Standard output and error, if they are held back for the JSON.
    held: Option<[Vec<u8>; 2]>,
    displays: Vec<Bundle>,
    /// It is opened before the code runs, which may be able to put a link in its place.
    out: Option<(PathBuf, OwnedFd)>,
}

impl Collector {
    pub fn new(json: bool, out: Option<&Path>) -> Result<Self, Error> {
        let open = |path: &Path| {
            let folder = fs::create_dir_all(path).and_then(|()| File::open(path));
            folder
                .map(|it| (path.into(), it.into()))
                .map_err(|cause| Error::io("create", path, cause))
        };
        Ok(Self {
            held: json.then(Default::default),
            displays: Vec::new(),
            out: out.map(open).transpose()?,
        })
    }

    pub fn take(&mut self, output: Output) {
        match (output, &mut self.held) {
            (Output::Stdout(bytes), Some([held, _])) | (Output::Stderr(bytes), Some([_, held])) => {
                held.extend(bytes)
            }
            (Output::Stdout(bytes), None) => pass_on(&bytes),
            (Output::Stderr(bytes), None) => _ = io::stderr().write_all(&bytes),
            (Output::Display(forms), held) => {
                if held.is_none() {
                    pass_on_text(&forms);
                }
                self.displays.push(forms);
            }
            _ => {}
        }
    }

    /// Gives the rest. A context that lives on has a report of this call alone.
    pub fn finish(mut self, about: &About, outcome: Outcome) -> Result<Report, Error> {
        let Outcome { verdict, files, report, .. } = outcome;
        let report = report.unwrap_or_else(|| {
            let mut report = Report::new(&about.name, about.tier, verdict.exit);
            (report.usage.fuel, report.notes) = (verdict.fuel, verdict.notes.clone());
            report
        });
        let text = verdict.value.as_ref().and_then(|forms| forms.get(PLAIN_TEXT));
        self.displays.extend(verdict.value.iter().filter(|forms| forms.len() > 1).cloned());
        let made = || files.iter().cloned().chain(figures(&self.displays, &files));

        let mut notes = verdict.notes.clone();
        if let Some([stdout, stderr]) = &self.held {
            output::print_json(&json!({
                "version": 1,
                "name": about.name,
                "language": about.language,
                "tier": about.tier,
                "exit": verdict.exit,
                "stdout": String::from_utf8_lossy(stdout),
                "stderr": String::from_utf8_lossy(stderr),
                "value": text,
                "displays": self.displays,
                "error": verdict.error,
                "files": files.iter().map(describe).collect::<Vec<_>>(),
                "usage": report.usage,
                "denied": report.denied,
                "notes": notes,
            }))?;
        } else {
            verdict.value.iter().for_each(pass_on_text);
            let traceback = verdict.error.iter().flat_map(|error| error.traceback.lines());
            _ = io::stderr()
                .write_all(traceback.map(|line| shown(line) + "\n").collect::<String>().as_bytes());
            let names: Vec<_> = made().take(8).map(|file| shown(file.path)).collect();
            if self.out.is_none() && !names.is_empty() {
                notes
                    .push(format!("the code made {}; --out DIR saves its files", names.join(", ")));
            }
        }
        notes.into_iter().chain(summarise(&report)).for_each(output::say);
        if let Some((path, folder)) = &self.out {
            for file in made() {
                save(folder, &file)
                    .map_err(|cause| Error::io("save", &path.join(&file.path), cause))?;
            }
        }
        Ok(report)
    }
}

/// A reader that has left ends us, and with that the code, as `SIGPIPE` would.
fn pass_on(bytes: &[u8]) {
    match io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()) {
        Ok(()) => {}
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
            process::exit(Exit::signal(Signal::PIPE.as_raw() as u8).code.into())
        }
        Err(error) => {
            output::say(format_args!("cannot write to stdout: {error}"));
            process::exit(Exit::SETUP_FAILED.code.into())
        }
    }
}

fn pass_on_text(forms: &Bundle) {
    forms.get(PLAIN_TEXT).into_iter().for_each(|text| pass_on(format!("{text}\n").as_bytes()));
}

fn describe(file: &code::File) -> Value {
    let (encoding, contents) = match str::from_utf8(&file.contents) {
        Ok(text) => ("utf-8", text.into()),
        Err(_) => ("base64", BASE64_STANDARD.encode(&file.contents)),
    };
    json!({"path": file.path, "size": file.contents.len(), "encoding": encoding, "contents": contents})
}

/// The displayed PNGs, under names that none of `files` has.
fn figures(displays: &[Bundle], files: &[code::File]) -> impl Iterator<Item = code::File> {
    let images = displays
        .iter()
        .filter_map(|forms| BASE64_STANDARD.decode(forms.get("image/png")?.trim()).ok());
    let names = (1..).map(|number| format!("figure-{number}.png"));
    let names = names.filter(|name| files.iter().all(|file| file.path != *name));
    names.zip(images).map(|(name, png)| code::File::new(name, png))
}

/// Writes beneath `folder`, through no link.
fn save(folder: &OwnedFd, file: &code::File) -> io::Result<()> {
    let (mut folder, mut parts) = (folder.try_clone()?, Path::new(&file.path).iter());
    let name = parts.next_back().unwrap_or_default();
    let flags = OFlags::NOFOLLOW | OFlags::CLOEXEC;
    for part in parts {
        _ = mkdirat(&folder, part, Mode::from_raw_mode(0o777));
        folder = openat(&folder, part, flags | OFlags::DIRECTORY, Mode::empty())?;
    }
    _ = unlinkat(&folder, name, AtFlags::empty());
    let flags = flags | OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
    File::from(openat(&folder, name, flags, Mode::from_raw_mode(0o666))?).write_all(&file.contents)
}
