//! Paths in a sandbox, and the files of its making that are read outside.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bulkhead_runtime::fuzzing;
use bulkhead_store::{Root, copy, remove_tree};
use rustix::fs::OFlags;
use tempfile::TempDir;

use crate::borrowed::document::Document;
use crate::borrowed::same_index;
use crate::{find, parts, replace};

const PLANTED: &str = "planted beside the folder";

/// In memory where there is such a place, since the stores flush their whole filesystem.
pub fn scratch() -> TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

/// A folder `inside` to work in, and beside it `outside/planted`, which must stay as it is.
pub struct Yard {
    top: TempDir,
    before: String,
}

impl Yard {
    pub fn new() -> Self {
        let top = scratch();
        ["inside", "outside"].iter().for_each(|it| fs::create_dir(top.path().join(it)).unwrap());
        fs::write(top.path().join("outside/planted"), PLANTED).unwrap();
        Self { before: Self::survey(top.path()), top }
    }

    pub fn inside(&self) -> PathBuf {
        self.top.path().join("inside")
    }

    /// `input` with the absolute path of `outside` for each `$OUT`.
    pub fn expand(&self, input: &[u8]) -> Vec<u8> {
        replace(input, "$OUT", self.top.path().join("outside").as_os_str().as_bytes())
    }

    fn survey(top: &Path) -> String {
        let describe = |name| {
            let (path, it) = (top.join(name), fs::symlink_metadata(top.join(name)).unwrap());
            let names = fs::read_dir(&path).map(Iterator::count).ok();
            (it.ino(), it.mode(), it.nlink(), it.modified().ok(), names, fs::read(path).ok())
        };
        format!("{:?}", ["", "outside", "outside/planted"].map(describe))
    }

    /// Checks that nothing outside has changed.
    pub fn finish(self) {
        assert_eq!(Self::survey(self.top.path()), self.before);
        remove_tree(&self.inside()).unwrap();
    }
}

/// Lines of a letter and one or two paths: what a client does to a sandbox's files, and the links
/// that the sandbox makes. None leads out of its root.
pub fn paths(input: &[u8]) -> Option<()> {
    let yard = Yard::new();
    let root = Root::new(File::open(yard.inside()).unwrap().into(), None, "/w".into(), "/h".into());
    let lines = yard.expand(input);
    let done = lines.split(|byte| *byte == b'\n').take(16).filter_map(|line| act(&root, line));
    let count = done.count();
    yard.finish();
    (count > 0).then_some(())
}

fn act(root: &Root, line: &[u8]) -> Option<()> {
    let mut words = line.split(|byte| *byte == b' ').map(OsStr::from_bytes);
    let (verb, path) = (words.next()?.as_bytes(), Path::new(words.next()?));
    let holder = |path: &Path| {
        let path = root.absolute(path);
        Some((root.folder(path.parent()?).ok()?, path.file_name()?.to_owned()))
    };
    match verb {
        b"d" => root.make_folders(path).ok().map(drop),
        b"w" => root.open(path, OFlags::WRONLY | OFlags::CREATE, 0o644).ok()?.write_all(b"x").ok(),
        b"r" => {
            let mut text = String::new();
            root.open(path, OFlags::RDONLY, 0).ok()?.read_to_string(&mut text).ok()?;
            (text != PLANTED).then_some(()).map(Some).expect("the planted file was read")
        }
        b"x" => root.remove_all(path).ok(),
        b"l" => holder(path).and_then(|(at, name)| at.put_link(&name, words.next()?).ok()),
        b"c" | b"m" => {
            let ((from, name), (to, new)) = (holder(path)?, holder(words.next()?.as_ref())?);
            match verb {
                b"c" => copy(&from, &name, &to, &new).ok().map(drop),
                _ => from.rename(&name, &to, &new).ok(),
            }
        }
        _ => None,
    }
}

/// A file of git's settings. Each setting that is written anew is that one setting.
pub fn git_settings(input: &[u8]) -> Option<()> {
    let settings = fuzzing::git_settings(&String::from_utf8_lossy(input));
    for (key, value) in settings.iter().filter(|(key, _)| key != "?") {
        let again = fuzzing::git_settings(&fuzzing::git_setting(key, value));
        assert_eq!(again, [(key.clone(), value.clone())]);
    }
    settings.last().filter(|(key, _)| key != "?").map(drop)
}

/// Two of git's indexes, in either order.
pub fn git_index(input: &[u8]) -> Option<()> {
    let [one, other] = parts(input)[..] else { return None };
    assert_eq!(same_index(one, other), same_index(other, one));
    (one != other && same_index(one, other)).then_some(())
}

/// A file, and the old and the new text of an edit. Reading and writing alone change no byte.
pub fn editor(input: &[u8]) -> Option<()> {
    let [file, old, new] = parts(input)[..] else { return None };
    let mut document = Document::read(file.into())?;
    assert_eq!(document.to_bytes().unwrap(), file);
    let (old, new) = (str::from_utf8(old).ok()?, str::from_utf8(new).ok()?);
    let is_plain = !input.contains(&b'\r') && file.is_ascii();
    let replaced = document.replace(old, new).ok();
    if replaced.is_some() && is_plain {
        let at = find(file, old).unwrap();
        let expected = [&file[..at], new.as_bytes(), &file[at + old.len()..]].concat();
        assert_eq!(document.to_bytes().unwrap(), expected);
    }
    _ = document.insert(old.len() % 4, new).and_then(|()| document.to_bytes());
    replaced.map(drop)
}
