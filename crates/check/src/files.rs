//! The files and variables that a configuration refers to.

use std::cell::{Cell, RefCell};

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use crate::error::{Error, Result};
use crate::limits::REFERRED_BYTES;
use crate::paths;
use crate::seccomp::Profile;
use crate::source::{self, Source};
use crate::text::{Place, quote};
use crate::workload::{Fact, Seccomp};

/// Reads each file once, so that what is judged is what `harden` edits.
pub(crate) struct Files {
    /// The caller's variables.
    pub variables: BTreeMap<String, String>,
    /// `--env-file`.
    pub env_files: Vec<PathBuf>,
    sources: RefCell<HashMap<PathBuf, Rc<Source>>>,
    profiles: RefCell<HashMap<PathBuf, Rc<Profile>>>,
    working_folder: PathBuf,
    /// Toward [`REFERRED_BYTES`].
    referred: Cell<usize>,
}

impl Files {
    pub fn new(variables: BTreeMap<String, String>, env_files: Vec<PathBuf>) -> Self {
        let working_folder = paths::absolute(Path::new(""));
        Self {
            variables,
            env_files,
            sources: RefCell::default(),
            profiles: RefCell::default(),
            referred: Cell::new(0),
            working_folder,
        }
    }

    /// One spelling for each file.
    pub fn key(&self, path: &Path) -> PathBuf {
        paths::tidy(&self.working_folder.join(path))
    }

    pub fn cached(&self, path: &Path) -> Option<Rc<Source>> {
        self.sources.borrow().get(&self.key(path)).cloned()
    }

    /// Makes `source` stand for the file of its name.
    pub fn put(&self, source: Source) -> Rc<Source> {
        let source = Rc::new(source);
        let key = self.key(source.path.as_deref().unwrap_or(Path::new(&*source.name)));
        self.sources.borrow_mut().insert(key, source.clone());
        source
    }

    /// Reads the file `name`, with a limit on what it refers to. That stands even where `read` makes
    /// do without a file.
    pub fn within_limit<T>(&self, name: &str, read: impl FnOnce() -> Result<T>) -> Result<T> {
        self.referred.set(0);
        let outcome = read();
        self.count(0, name).and(outcome)
    }

    /// Counts toward the limit of [`Files::within_limit`].
    pub fn count(&self, bytes: usize, name: &str) -> Result<()> {
        self.referred.update(|sum| sum + bytes);
        let refusal =
            "the files that it refers to come to more than 32 MiB, counted at each use; split it";
        if self.referred.get() > REFERRED_BYTES {
            Err(Error::in_file(name, refusal))
        } else {
            Ok(())
        }
    }

    /// `None` if there is no such file.
    pub fn optional(&self, path: &Path) -> Result<Option<Rc<Source>>> {
        self.count(0, "")?;
        let found = self.open(path)?;
        self.count(found.as_ref().map_or(0, |source| source.text.len()), "").map(|()| found)
    }

    fn open(&self, path: &Path) -> Result<Option<Rc<Source>>> {
        if let Some(source) = self.cached(path) {
            return Ok(Some(source));
        }
        let name = paths::shown(path);
        match source::read_regular(path) {
            Ok(bytes) => Ok(Some(self.put(Source::decode(&name, Some(path), bytes)?))),
            Err(cause) if is_absence(&cause) => Ok(None),
            Err(cause) => Err(Error::in_file(&name, format!("it cannot be read: {cause}"))),
        }
    }

    /// A file that the setting at `from` names.
    pub fn required(&self, path: &Path, from: &Place) -> Result<Rc<Source>> {
        let missing = || from.error(format!("{} does not exist", quote(&paths::shown(path))));
        self.optional(path)?.ok_or_else(missing)
    }

    /// The seccomp profile in the first of `paths` that exists.
    pub fn profile(
        &self,
        paths: &[PathBuf],
        by_engine: bool,
        from: &Place,
    ) -> Result<Fact<Seccomp>> {
        for path in paths {
            let known = self.profiles.borrow().get(path).cloned();
            let profile = match (known, self.open(path)?) {
                (Some(profile), _) => profile,
                (None, Some(source)) => Rc::new(Profile::parse(&source)?),
                (None, None) => continue,
            };
            self.count(profile.weight(), &from.file)?;
            self.profiles.borrow_mut().insert(path.clone(), profile.clone());
            return Ok(Fact::Is(Seccomp::Profile(profile, by_engine), from.clone()));
        }
        let name = paths.first().map(|path| paths::shown(path)).unwrap_or_default();
        Ok(Fact::Unknown(
            format!("the profile {} is not here to be read", quote(&name)),
            from.clone(),
        ))
    }
}

fn is_absence(cause: &io::Error) -> bool {
    use io::ErrorKind::{InvalidInput, NotADirectory, NotFound};
    // A path with a variable that is not known holds a NUL, and so is invalid.
    matches!(cause.kind(), NotFound | NotADirectory | InvalidInput)
}
