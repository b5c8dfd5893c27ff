//! `bulkhead snapshots`.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use bulkhead_runtime::store::{Dir, ImportLimits, Pins, Store};
use clap::{Args, Subcommand};
use serde_json::json;

use super::Action;
use crate::error::Error;
use crate::kept;
use crate::load::identity;
use crate::output::{print_json, say, shown};
use crate::table::{print_table, roughly, unix};

/// List, remove, export and import snapshots
#[derive(Args)]
pub struct Snapshots {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    /// List the snapshots
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove snapshots. Sandboxes that were made from them keep their files
    Rm {
        #[arg(required = true, value_name = "SNAPSHOT")]
        names: Vec<String>,
    },
    /// Write a snapshot as one archive
    Export {
        /// The snapshot
        snapshot: String,
        /// The archive, or - for stdout
        file: PathBuf,
    },
    /// Read an archive as a snapshot
    Import {
        /// The archive, or - for stdin
        file: PathBuf,
        /// A name for the snapshot
        snapshot: String,
        /// Replace a snapshot of that name
        #[arg(long)]
        force: bool,
        /// The most that it may expand to [default: 32G]
        #[arg(long, value_name = "SIZE")]
        max_size: Option<String>,
        /// The most files that it may hold [default: 2000000]
        #[arg(long, value_name = "COUNT")]
        max_files: Option<u64>,
    },
}

impl Action for Snapshots {
    fn run(self) -> Result<ExitCode, Error> {
        let store = kept::store()?;
        match self.verb {
            Verb::Ls { json } => list(&store, json)?,
            Verb::Rm { names } => {
                return kept::each(&names, |name| Ok(store.remove_snapshot(name)?));
            }
            Verb::Export { snapshot, file } => export(&store, &snapshot, &file)?,
            Verb::Import { file, snapshot, force, max_size, max_files } => {
                let mut limits = ImportLimits::default();
                if let Some(text) = max_size {
                    let size = bulkhead_policy::size(&text)
                        .map_err(|why| Error::new(format!("--max-size: {}", shown(why))))?;
                    limits.bytes = size.unwrap_or(u64::MAX);
                }
                limits.entries = max_files.unwrap_or(limits.entries);
                let path = if file == Path::new("-") { Path::new("/dev/stdin") } else { &file };
                let archive = File::open(path).map_err(|cause| Error::io("read", &file, cause))?;
                store.import(archive, &snapshot, limits, force)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn list(store: &Store, json: bool) -> Result<(), Error> {
    let names = store.snapshot_names()?;
    let read = |name| {
        Some((name, store.snapshot(name, &mut Pins::default()).inspect_err(|it| say(it)).ok()?))
    };
    let all = names.iter().map(String::as_str).filter_map(read);
    if json {
        let all =
            all.map(|(name, it)| json!({"name": name, "sandbox": it.sandbox, "taken": it.taken}));
        return print_json(&json!({"version": 1, "snapshots": all.collect::<Vec<_>>()}));
    }
    let age = |taken| roughly(Duration::from_secs(unix(SystemTime::now()).saturating_sub(taken)));
    print_table(
        ["NAME", "SANDBOX", "AGE"],
        all.map(|(name, it)| [name.into(), it.sandbox, age(it.taken)]).collect(),
    )
}

/// A file gets its name only once it is whole, and replaces a link without following it.
fn export(store: &Store, snapshot: &str, file: &Path) -> Result<(), Error> {
    if file == Path::new("-") {
        if io::stdout().is_terminal() {
            return Err(Error::new("an archive cannot go to a terminal; name a file"));
        }
        return Ok(store.export(snapshot, BufWriter::new(io::stdout().lock()))?);
    }
    let path = identity(file)?;
    let (folder, name) =
        path.parent().zip(path.file_name()).ok_or(io::Error::from(io::ErrorKind::IsADirectory))?;
    let fill = |out: &mut File| {
        store
            .export(snapshot, BufWriter::new(&mut *out))
            .map_err(io::Error::other)
            .and_then(|()| out.sync_data())
    };
    Dir::open(folder).and_then(|folder| folder.put(name, 0o600, fill)).map_err(|cause| match cause
        .kind()
    {
        io::ErrorKind::Other => cause.into(),
        _ => Error::io("write", file, cause),
    })
}
