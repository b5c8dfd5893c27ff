//! The code's own working folder: the files that are handed in, and those that it makes.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{env, io};

use crate::code::{File, MAX_FILE_BYTES, MAX_FILES};
use crate::error::{Result, Step};

/// Entries that one search looks at.
const MAX_ENTRIES: usize = 100_000;

/// What tells one version of a file from the next.
type Stamp = (u64, u64, Option<SystemTime>);

fn stamp(found: &Metadata) -> Stamp {
    (found.ino(), found.len(), found.modified().ok())
}

pub struct Folder {
    root: PathBuf,
    known: BTreeMap<PathBuf, Stamp>,
}

impl Folder {
    /// Makes it the working directory. It is not the home itself, where programs leave caches.
    pub fn enter() -> Result<Self> {
        let root = env::home_dir().unwrap_or("/tmp".into()).join("work");
        fs::create_dir_all(&root)
            .and_then(|()| env::set_current_dir(&root))
            .step_on("enter", &root)?;
        Ok(Self { root, known: BTreeMap::new() })
    }

    pub fn place(&mut self, files: &[File]) -> Result<()> {
        for file in files {
            let path = self.root.join(&file.path);
            let write = || {
                fs::create_dir_all(path.parent().unwrap_or(&self.root))?;
                _ = fs::remove_file(&path);
                let mut out = fs::File::create_new(&path)?;
                out.write_all(&file.contents)?;
                // A change within one tick of the clock must still show.
                out.set_modified(SystemTime::now() - Duration::from_secs(1))?;
                out.metadata()
            };
            let found = write().step_on("hand in", &file.path)?;
            self.known.insert(path, stamp(&found));
        }
        Ok(())
    }

    /// The regular files that are new or changed since the last call, as far as they fit.
    pub fn changes(&mut self, notes: &mut Vec<String>) -> Vec<File> {
        let (mut files, mut room, mut left_out) = (Vec::new(), MAX_FILE_BYTES, 0);
        for (path, found) in walk(&self.root) {
            if self.known.insert(path.clone(), stamp(&found)) == Some(stamp(&found)) {
                continue;
            }
            let name = path.strip_prefix(&self.root).ok().and_then(Path::to_str);
            let fits = files.len() < MAX_FILES && found.len() <= room;
            match name.filter(|_| fits).and_then(|name| Some((name, read(&path, room).ok()?))) {
                Some((name, contents)) => {
                    room -= contents.len() as u64;
                    files.push(File::new(name, contents));
                }
                None => left_out += 1,
            }
        }
        if left_out > 0 {
            notes.push(format!(
                "{left_out} of the files that the code made are left out: the limit is {MAX_FILES} \
                 readable files of {} MiB together; for more, give it a --mount or a --workspace",
                MAX_FILE_BYTES >> 20
            ));
        }
        files
    }
}

fn read(path: &Path, most: u64) -> io::Result<Vec<u8>> {
    let mut contents = Vec::new();
    fs::File::open(path)?.take(most).read_to_end(&mut contents).map(|_| contents)
}

fn walk(root: &Path) -> BTreeMap<PathBuf, Metadata> {
    let (mut files, mut folders, mut budget) =
        (BTreeMap::new(), vec![root.to_owned()], MAX_ENTRIES);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten().take(budget) {
            budget -= 1;
            match entry.metadata() {
                Ok(found) if found.is_file() => _ = files.insert(entry.path(), found),
                Ok(found) if found.is_dir() && entry.file_name() != "__pycache__" => {
                    folders.push(entry.path())
                }
                _ => {}
            }
        }
    }
    files
}
