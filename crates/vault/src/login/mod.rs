//! Stored logins: a site's cookies, sealed as one file each.

mod cookie;
mod import;
mod jar;

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use bulkhead_plan::check_name;
use zeroize::Zeroizing;

pub use self::cookie::{Cookie, SameSite};
pub use self::import::Import;
pub use self::jar::Jar;
use crate::store::{Format, failed};
use crate::{Entry, Error, Vault};

/// Inside the seal is a JSON list of [`Cookie`]s.
const LOGIN: Format = Format { header: b"bulkhead-login\x01", suffix: ".login", most: 1 << 20 };
const FULL: &str = "a login holds at most 300 cookies and 64 KiB; choose a site with --site";
/// For another writer, which holds the lock for one read and one write.
const PATIENCE: Duration = Duration::from_secs(10);

impl Vault {
    /// Stores a login in place of any earlier one.
    pub fn set_login(&self, name: &str, cookies: &[Cookie]) -> Result<(), Error> {
        self.login_path(name)?;
        let mut kept = Vec::new();
        for cookie in cookies {
            cookie.check().map_err(|problem| Error::Cookies(format!("a cookie {problem}")))?;
            cookie.apply_to(&mut kept).then_some(()).ok_or_else(|| Error::Cookies(FULL.into()))?;
        }
        self.create()?;
        let _turn = self.turn()?;
        self.seal_login(name, &kept)
    }

    /// The cookies that have not expired, if the vault has a login of that name.
    pub fn login(&self, name: &str) -> Result<Option<Vec<Cookie>>, Error> {
        let path = self.login_path(name)?;
        let Some(plain) = self.unseal(&LOGIN, name)? else { return Ok(None) };
        // The parser's own message could quote a value.
        let unreadable = |_| failed("read", &path)(io::Error::other("it is damaged"));
        let mut cookies: Vec<Cookie> = serde_json::from_slice(&plain).map_err(unreadable)?;
        cookies.retain(|cookie| !cookie.has_expired());
        Ok(Some(cookies))
    }

    /// Removes a login, and returns whether it was there.
    pub fn remove_login(&self, name: &str) -> Result<bool, Error> {
        if !self.login_path(name)?.exists() {
            return Ok(false);
        }
        let _turn = self.turn()?;
        self.unlink(&LOGIN, name)
    }

    /// The stored logins, by name.
    pub fn logins(&self) -> Result<Vec<Entry>, Error> {
        self.entries(&LOGIN, |name| check_name(name).is_ok())
    }

    /// Adds to what is stored now, so that no other sandbox's change is lost, and a login that
    /// was removed does not come back.
    fn change_login(&self, name: &str, changes: &[Cookie]) -> Result<(), Error> {
        let _turn = self.turn()?;
        let Some(mut cookies) = self.login(name)? else { return Ok(()) };
        changes.iter().for_each(|change| _ = change.apply_to(&mut cookies));
        self.seal_login(name, &cookies)
    }

    fn seal_login(&self, name: &str, cookies: &[Cookie]) -> Result<(), Error> {
        let plain = serde_json::to_vec(cookies).map_err(|_| Error::Value("cannot be written"))?;
        self.seal(&LOGIN, name, &Zeroizing::new(plain))
    }

    fn login_path(&self, name: &str) -> Result<PathBuf, Error> {
        check_name(name).map_err(|rule| Error::Cookies(format!("the login's name {rule}")))?;
        Ok(self.file(&LOGIN, name))
    }

    /// Keeps other writers of logins out until it is dropped. Readers see whole files anyway.
    fn turn(&self) -> Result<File, Error> {
        let lock = || {
            let (folder, start) = (File::open(&self.folder)?, Instant::now());
            loop {
                match folder.try_lock().map_err(io::Error::from) {
                    Err(cause)
                        if cause.kind() == io::ErrorKind::WouldBlock
                            && start.elapsed() < PATIENCE =>
                    {
                        sleep(Duration::from_millis(1));
                    }
                    outcome => return outcome.map(|()| folder),
                }
            }
        };
        lock().map_err(failed("lock", &self.folder))
    }
}
