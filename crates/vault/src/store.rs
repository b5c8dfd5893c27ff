//! Secrets on disk: one encrypted file each, replaced atomically, so no lock is needed.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use bulkhead_plan::secret::Secret;
use data_encoding::HEXLOWER_PERMISSIVE;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use zeroize::Zeroizing;

use crate::{Error, Value, random};

/// The variable that may hold the vault's key, so that the key is not on the same disk.
pub const KEY_VARIABLE: &str = "BULKHEAD_VAULT_KEY";

const SECRET: Format =
    Format { header: b"bulkhead-secret\x01", suffix: ".secret", most: 2 * Value::MAX_BYTES };
const KEY_HEADER: &[u8] = b"bulkhead-key\x01";
const UNFINISHED: &str = ".unfinished-";
/// An unfinished file of this age belongs to a writer that was killed.
const ABANDONED: Duration = Duration::from_secs(3600);

/// A folder of encrypted secrets.
#[derive(Clone, Debug)]
pub struct Vault {
    pub(crate) folder: PathBuf,
}

/// One kind of sealed file.
pub(crate) struct Format {
    /// What it starts with. The last byte is the format's version.
    pub header: &'static [u8],
    pub suffix: &'static str,
    /// The bytes that are read of it.
    pub most: usize,
}

type Plain = Zeroizing<Vec<u8>>;

/// What is known of a stored secret without opening it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// Its name.
    pub name: String,
    /// When it was last set.
    pub updated: SystemTime,
}

impl Vault {
    /// The name of its folder among Bulkhead's state.
    pub const FOLDER: &str = "vault";

    /// The vault in `folder`, which the first [`set`](Self::set) creates.
    pub fn at(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into() }
    }

    /// Stores a value in place of any earlier one.
    pub fn set(&self, name: &str, value: &Value) -> Result<(), Error> {
        self.path(name)?;
        self.create()?;
        self.seal(&SECRET, name, value.expose().as_bytes())
    }

    /// The value, if the vault has one of that name.
    pub fn get(&self, name: &str) -> Result<Option<Value>, Error> {
        self.path(name)?;
        self.unseal(&SECRET, name)?.map(|plain| Value::new(&plain)).transpose()
    }

    /// Removes a secret, and returns whether it was there.
    pub fn remove(&self, name: &str) -> Result<bool, Error> {
        self.path(name)?;
        self.unlink(&SECRET, name)
    }

    /// The stored secrets, by name.
    pub fn list(&self) -> Result<Vec<Entry>, Error> {
        self.entries(&SECRET, Secret::is_name)
    }

    fn path(&self, name: &str) -> Result<PathBuf, Error> {
        Secret::is_name(name).then(|| self.file(&SECRET, name)).ok_or(Error::Name)
    }

    /// Here and below, the caller has checked `name`.
    pub(crate) fn file(&self, format: &Format, name: &str) -> PathBuf {
        self.folder.join(format!("{name}{}", format.suffix))
    }

    pub(crate) fn create(&self) -> Result<(), Error> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&self.folder);
        made.map_err(failed("create", &self.folder))
    }

    pub(crate) fn seal(&self, format: &Format, name: &str, plain: &[u8]) -> Result<(), Error> {
        let key = match self.key()? {
            Some(key) => key,
            None => self.make_key()?,
        };
        let (path, nonce) = (self.file(format, name), random::<NONCE_LEN>()?);
        let mut sealed = Zeroizing::new(Vec::with_capacity(plain.len() + 16));
        sealed.extend(plain);
        key.seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            format.bound(name),
            &mut *sealed,
        )
        .map_err(|_| Error::Value("cannot be encrypted"))?;
        self.sweep();
        self.write(&path, &[format.header, &nonce, &sealed], true).map_err(failed("write", &path))
    }

    pub(crate) fn unseal(&self, format: &Format, name: &str) -> Result<Option<Plain>, Error> {
        let path = self.file(format, name);
        let Some(mut bytes) = read(&path, format.header, format.most)? else { return Ok(None) };
        let unreadable = || {
            let problem = format!(
                "it is damaged or was stored with another key; check {KEY_VARIABLE}, or set it again"
            );
            failed("decrypt", &path)(io::Error::other(problem))
        };
        let key = self.key()?.ok_or_else(unreadable)?;
        let (nonce, sealed) = bytes.split_first_chunk_mut().ok_or_else(unreadable)?;
        let nonce = Nonce::assume_unique_for_key(*nonce);
        let opened = key.open_in_place(nonce, format.bound(name), sealed);
        Ok(Some(Zeroizing::new(opened.map_err(|_| unreadable())?.to_vec())))
    }

    pub(crate) fn unlink(&self, format: &Format, name: &str) -> Result<bool, Error> {
        let path = self.file(format, name);
        let removed = fs::remove_file(&path).and_then(|()| File::open(&self.folder)?.sync_all());
        Ok(if_present(removed).map_err(failed("remove", &path))?.is_some())
    }

    pub(crate) fn entries(
        &self,
        format: &Format,
        is_name: fn(&str) -> bool,
    ) -> Result<Vec<Entry>, Error> {
        let files = if_present(fs::read_dir(&self.folder)).map_err(failed("list", &self.folder))?;
        let entries = files.into_iter().flatten().flatten().filter_map(|file| {
            let name = file.file_name().to_str()?.strip_suffix(format.suffix)?.to_owned();
            let updated = file.metadata().ok()?.modified().ok()?;
            is_name(&name).then_some(Entry { name, updated })
        });
        let mut entries: Vec<_> = entries.collect();
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(entries)
    }

    fn key(&self) -> Result<Option<LessSafeKey>, Error> {
        let usable =
            |bytes: &[u8]| UnboundKey::new(&CHACHA20_POLY1305, bytes).map(LessSafeKey::new);
        if let Some(hex) = std::env::var_os(KEY_VARIABLE).filter(|hex| !hex.is_empty()) {
            let bytes = HEXLOWER_PERMISSIVE.decode(hex.as_encoded_bytes().trim_ascii());
            let bytes = Zeroizing::new(bytes.map_err(|_| Error::Key)?);
            return usable(&bytes).map(Some).map_err(|_| Error::Key);
        }
        let path = self.folder.join("key");
        let key = read(&path, KEY_HEADER, SECRET.most)?.map(|bytes| usable(&bytes)).transpose();
        key.map_err(|_| failed("read", &path)(damaged()))
    }

    /// Of several first writers one makes the key, and all use that one.
    fn make_key(&self) -> Result<LessSafeKey, Error> {
        let path = self.folder.join("key");
        match self.write(&path, &[KEY_HEADER, &*Zeroizing::new(random::<32>()?)], false) {
            Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => {
                Err(failed("write", &path)(cause))
            }
            _ => self.key()?.ok_or_else(|| failed("read", &path)(io::ErrorKind::NotFound.into())),
        }
    }

    fn write(&self, path: &Path, parts: &[&[u8]], replace: bool) -> io::Result<()> {
        let mut file = tempfile::Builder::new().prefix(UNFINISHED).tempfile_in(&self.folder)?;
        parts.iter().try_for_each(|part| file.write_all(part))?;
        file.as_file().sync_all()?;
        if replace { file.persist(path) } else { file.persist_noclobber(path) }?;
        File::open(&self.folder)?.sync_all()
    }

    fn sweep(&self) {
        for file in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let age = || file.metadata().ok()?.modified().ok()?.elapsed().ok();
            if file.file_name().to_string_lossy().starts_with(UNFINISHED) && age() > Some(ABANDONED)
            {
                // The next writer tries again.
                let _ = fs::remove_file(file.path());
            }
        }
    }
}

impl Format {
    /// The name is authenticated, so that a renamed file cannot send one secret to another's hosts.
    fn bound(&self, name: &str) -> Aad<Vec<u8>> {
        Aad::from([self.header, name.as_bytes()].concat())
    }
}

/// What follows `header` in a file, if the file exists.
fn read(path: &Path, header: &[u8], most: usize) -> Result<Option<Plain>, Error> {
    let read = || {
        let file = File::open(path)?;
        let length = file.metadata()?.len().min(most as u64);
        let mut bytes = Zeroizing::new(vec![0; length as usize]);
        (&file).read_exact(&mut bytes)?;
        if !bytes.starts_with(header) {
            let newer = bytes.starts_with(&header[..header.len() - 1]);
            return Err(if newer {
                io::Error::other("a newer Bulkhead wrote it")
            } else {
                damaged()
            });
        }
        bytes.drain(..header.len());
        Ok(bytes)
    };
    if_present(read()).map_err(failed("read", path))
}

fn damaged() -> io::Error {
    io::Error::other(
        "it is damaged; remove it, and run `bulkhead secret set` or `login import` again",
    )
}

fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub(crate) fn failed(verb: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::File { verb, path: path.to_owned(), cause }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn value(text: &str) -> Value {
        Value::new(text.as_bytes()).unwrap()
    }

    #[test]
    fn files_are_private_and_hold_no_plain_value() {
        let folder = tempfile::tempdir().unwrap();
        let vault = Vault::at(folder.path());
        vault.set("A", &value("made-up-value")).unwrap();
        assert_eq!(vault.get("A").unwrap(), Some(value("made-up-value")));
        for file in fs::read_dir(folder.path()).unwrap().map(Result::unwrap) {
            assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0);
            assert!(!String::from_utf8_lossy(&fs::read(file.path()).unwrap()).contains("made-up"));
        }
        assert!(vault.remove("A").unwrap() && !vault.remove("A").unwrap());
        assert!(matches!(vault.get("../A"), Err(Error::Name)));
    }

    #[test]
    fn a_changed_cut_or_renamed_file_gives_an_error_and_no_value() {
        let folder = tempfile::tempdir().unwrap();
        let vault = Vault::at(folder.path());
        vault.set("A", &value("made-up-value")).unwrap();
        let path = vault.path("A").unwrap();
        let whole = fs::read(&path).unwrap();
        fs::write(vault.path("B").unwrap(), &whole).unwrap();
        assert!(vault.get("B").is_err());
        for at in 0..whole.len() {
            let mut changed = whole.clone();
            changed[at] ^= 1;
            for bytes in [&changed, &whole[..at]] {
                fs::write(&path, bytes).unwrap();
                assert!(vault.get("A").is_err(), "{at}");
            }
        }
    }

    #[test]
    fn first_writers_agree_on_a_key_and_readers_see_whole_values() {
        let folder = tempfile::tempdir().unwrap();
        let vault = &Vault::at(folder.path().join("vault"));
        std::thread::scope(|scope| {
            for number in 0..8 {
                scope.spawn(move || {
                    vault.set(&format!("N{number}"), &value("own")).unwrap();
                    vault.set("SHARED", &value(&format!("shared-{number}"))).unwrap();
                    assert!(vault.get("SHARED").unwrap().unwrap().expose().starts_with("shared-"));
                });
            }
        });
        let entries = vault.list().unwrap();
        assert_eq!(entries.len(), 9);
        assert!(entries.iter().all(|entry| vault.get(&entry.name).unwrap().is_some()));
    }
}
