//! The rules for files at the door: where downloads go, and where uploads may come from.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Mutex;

use bulkhead_plan::Plan;
use bulkhead_plan::browser::DOWNLOADS;
use bulkhead_plan::sync::lock;
use bulkhead_runtime::store::{Dir, Kind};
use serde_json::Value;
use serde_json::value::RawValue;

/// How many downloads are delivered, and so how many names a site can plant.
const MAX_FILES: usize = 1000;

/// What a browser's clients may do with files.
pub struct Files {
    /// The paths inside that uploads may come from.
    granted: Vec<PathBuf>,
    delivery: Option<(PathBuf, Mutex<Delivery>)>,
}

struct Delivery {
    from: Dir,
    to: Dir,
    /// The bytes that may still go to the host, however often the sandbox empties its folder.
    room: u64,
    /// By inode, which a rename keeps.
    done: HashSet<u64>,
}

impl Files {
    /// Uploads may come from what `plan` grants, and downloads stay inside.
    pub fn of(plan: &Plan) -> Self {
        let workspace = plan.workspace.iter().map(|it| it.path.clone());
        let mounts = plan.mounts.iter().map(|it| it.target.clone());
        let volumes = plan.volumes.iter().map(|it| Path::new("/home/user").join(&it.target));
        let granted = workspace.chain(mounts).chain(volumes).chain([DOWNLOADS.into()]).collect();
        Self { granted, delivery: None }
    }

    /// Copies each whole download in `from` to the host's `folder`, up to `room` bytes in all.
    pub(super) fn deliver_to(&mut self, folder: PathBuf, from: Dir, room: u64) -> io::Result<()> {
        let delivery = Delivery { from, to: Dir::open(&folder)?, room, done: HashSet::new() };
        self.delivery = Some((folder, Mutex::new(delivery)));
        Ok(())
    }

    /// Checks a client's command. Returns other parameters to send, if it needs them.
    pub(super) fn vet(
        &self,
        method: &str,
        params: Option<&RawValue>,
    ) -> Result<Option<Value>, String> {
        let read = || {
            let params = params.and_then(|it| serde_json::from_str(it.get()).ok());
            params.filter(Value::is_object).ok_or(format!("{method} takes an object"))
        };
        let mut params: Value;
        match method {
            "Target.sendMessageToTarget" | "Target.exposeDevToolsProtocol" => {
                return Err(format!("Bulkhead refuses {method}; attach with `flatten: true`"));
            }
            "DOM.setFileInputFiles" | "Input.dispatchDragEvent" | "input.setFiles" => {
                params = read()?;
                let files = [&params["files"], &params["data"]["files"]];
                files
                    .into_iter()
                    .filter_map(Value::as_array)
                    .flatten()
                    .try_for_each(|it| self.check(it))?;
            }
            "Browser.setDownloadBehavior" | "Page.setDownloadBehavior" => {
                params = read()?;
                let asked = params["downloadPath"].as_str().map(Path::new);
                let is_ours =
                    self.delivery.as_ref().is_some_and(|(folder, _)| asked == Some(folder));
                // Only a client that looks in the host's folder needs files named by their ids.
                if params["behavior"] == "allowAndName" && !is_ours {
                    params["behavior"] = "allow".into();
                }
                params["downloadPath"] = DOWNLOADS.into();
            }
            "browser.setDownloadBehavior" => {
                params = read()?;
                if params["downloadBehavior"]["type"] == "allowed" {
                    params["downloadBehavior"]["destinationFolder"] = DOWNLOADS.into();
                }
            }
            _ => return Ok(None),
        }
        Ok(Some(params))
    }

    fn check(&self, file: &Value) -> Result<(), String> {
        let path = Path::new(file.as_str().unwrap_or_default());
        let is_plain = !path.components().any(|part| part == Component::ParentDir);
        match is_plain && self.granted.iter().any(|top| path.starts_with(top)) {
            true => Ok(()),
            false => {
                Err(format!("Bulkhead refused to upload {file}: it is not granted; add --mount"))
            }
        }
    }

    /// Delivers the downloads that have become whole. Says whether there is a folder for them.
    pub(super) fn deliver(&self) -> bool {
        self.delivery.as_ref().map(|(_, delivery)| lock(delivery).sweep()).is_some()
    }
}

impl Delivery {
    fn sweep(&mut self) {
        let all = self.from.list().unwrap_or_default();
        let is_part = |name: &OsStr| {
            [".crdownload", ".part"].iter().any(|it| name.to_string_lossy().ends_with(it))
        };
        let is_busy = all.iter().any(|(name, _)| is_part(name));
        for (name, kind) in &all {
            let is_hidden = name.as_encoded_bytes().starts_with(b".");
            if *kind == Kind::File && !is_hidden && !is_part(name) && self.done.len() < MAX_FILES {
                // The file stays inside, where `bulkhead cp` can still get it.
                _ = self.copy(name, is_busy);
            }
        }
    }

    fn copy(&mut self, name: &OsStr, is_busy: bool) -> io::Result<()> {
        let (file, _) = self.from.read(name)?;
        let found = file.metadata()?;
        // Firefox holds a download's name with an empty file.
        let is_whole = found.len() > 0 || !is_busy;
        if is_whole && self.done.insert(found.ino()) && found.len() <= self.room {
            self.room -= found.len();
            io::copy(&mut file.take(found.len()), &mut self.create(name.as_ref())?)?;
        }
        Ok(())
    }

    /// A new file, under a name that replaces nothing.
    fn create(&self, name: &Path) -> io::Result<std::fs::File> {
        let numbered = (1..=MAX_FILES).map(|number| {
            let mut other = OsString::from(name.file_stem().unwrap_or_default());
            other.push(format!(" ({number})"));
            name.extension().iter().for_each(|extension| other.extend([".".as_ref(), *extension]));
            other
        });
        let mut tries =
            [name.into()].into_iter().chain(numbered).map(|it| self.to.create(it, 0o666));
        let is_taken =
            |it: &io::Result<_>| it.as_ref().is_err_and(|it| it.kind() == ErrorKind::AlreadyExists);
        tries.find(|it| !is_taken(it)).unwrap_or(Err(ErrorKind::AlreadyExists.into()))
    }
}
