//! One login, for one sandbox.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, MutexGuard};

use bulkhead_plan::event::Reason;
use bulkhead_plan::login::Login;
use bulkhead_plan::sync::lock;

use super::cookie::{Cookie, now};
use crate::{Error, Vault};

/// Cookies that are remembered after they were replaced, so that their echoes are recognised.
const REMEMBERED: usize = 64;
/// Many sites push a cookie's end back with every response. Less than this is not worth a write.
const SLACK_SECONDS: i64 = 60;

/// A login's cookies as they are now: those in the vault, which other sandboxes change too, and on
/// top of them this sandbox's changes that are not saved.
#[derive(Debug)]
pub struct Jar {
    login: Login,
    vault: Vault,
    state: Mutex<State>,
    /// Held while changes are written, so that they reach the vault in their order.
    saving: Mutex<()>,
}

#[derive(Debug, Default)]
struct State {
    /// The file that was read, with its inode. Each write makes a new one, and while this is open
    /// none can have the same number.
    read: Option<(u64, File)>,
    cookies: Arc<[Cookie]>,
    unsaved: Vec<Cookie>,
    replaced: VecDeque<Cookie>,
    rotations: u64,
}

impl Jar {
    /// Reads the login, so that a missing one is known before the sandbox starts.
    pub fn open(login: &Login, vault: Option<&Vault>) -> Result<Self, Error> {
        let name = &login.name;
        let missing = || {
            Error::Cookies(format!(
                "there is no login named {name}; `bulkhead login import {name} FILE` stores one"
            ))
        };
        let (vault, (state, saving)) = (vault.ok_or_else(missing)?.clone(), Default::default());
        let jar = Self { login: login.clone(), vault, state, saving };
        let is_there = jar.refresh(&mut jar.state())?;
        is_there.then_some(jar).ok_or_else(missing)
    }

    /// What the plan says about it.
    pub fn login(&self) -> &Login {
        &self.login
    }

    /// Its cookies, unless it was removed or cannot be read.
    pub fn cookies(&self) -> Result<Arc<[Cookie]>, Reason> {
        let mut state = self.state();
        match self.refresh(&mut state) {
            Ok(true) => Ok(state.cookies.clone()),
            _ => Err(Reason::Revoked),
        }
    }

    /// Takes what the site has set. Returns whether [`save`](Self::save) has work to do.
    pub fn set(&self, changes: Vec<Cookie>) -> bool {
        let mut state = self.state();
        // Another sandbox may have changed what these would seem only to repeat.
        _ = self.refresh(&mut state);
        let mut cookies = state.cookies.to_vec();
        for change in changes {
            if is_news(&change, &cookies) && change.apply_to(&mut cookies) {
                state.unsaved.retain(|other| !other.is_same(&change));
                state.unsaved.push(change);
            }
        }
        let excess = state.unsaved.len().saturating_sub(2 * Cookie::PER_LOGIN);
        state.unsaved.drain(..excess);
        state.take(cookies);
        self.login.save && !state.unsaved.is_empty()
    }

    /// Writes the changes to the vault. This blocks. After a failure, the next call tries again.
    pub fn save(&self) -> Result<(), Error> {
        let _turn = self.saving.lock();
        let changes = self.state().unsaved.clone();
        if self.login.save && !changes.is_empty() {
            self.vault.change_login(&self.login.name, &changes)?;
            let mut state = self.state();
            state.unsaved.retain(|change| !changes.contains(change));
            state.read = None;
        }
        Ok(())
    }

    /// How often [`known`](Self::known) has gained a value.
    pub fn rotations(&self) -> u64 {
        self.state().rotations
    }

    /// Its cookies and the last ones that were replaced, which the site may still echo.
    pub fn known(&self) -> Vec<Cookie> {
        let state = self.state();
        state.cookies.iter().chain(&state.replaced).cloned().collect()
    }

    /// Reads the vault's file if it has changed. Returns whether there is one.
    fn refresh(&self, state: &mut State) -> Result<bool, Error> {
        let file = File::open(self.vault.login_path(&self.login.name)?);
        let found = file.and_then(|file| Ok((file.metadata()?.ino(), file))).ok();
        if found.as_ref().zip(state.read.as_ref()).is_some_and(|(new, old)| new.0 == old.0) {
            return Ok(true);
        }
        let Some(mut cookies) = self.vault.login(&self.login.name)? else {
            state.unsaved.clear();
            return Ok(false);
        };
        state.unsaved.iter().for_each(|change| _ = change.apply_to(&mut cookies));
        state.take(cookies);
        state.read = found;
        Ok(true)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

impl State {
    fn take(&mut self, cookies: Vec<Cookie>) {
        let lacks = |all: &[Cookie], one: &Cookie| {
            !all.iter().any(|other| other.is_same(one) && other.expose() == one.expose())
        };
        self.rotations += u64::from(cookies.iter().any(|new| lacks(&self.cookies, new)));
        self.replaced.extend(self.cookies.iter().filter(|old| lacks(&cookies, old)).cloned());
        while self.replaced.len() > REMEMBERED
            || Cookie::bytes(&self.replaced) > Cookie::LOGIN_BYTES
        {
            self.replaced.pop_front();
        }
        self.cookies = cookies.into();
    }
}

fn is_news(change: &Cookie, cookies: &[Cookie]) -> bool {
    let Some(old) = cookies.iter().find(|old| old.is_same(change)) else {
        return !change.has_expired();
    };
    let mut repeat = change.clone();
    if let (Some(end), Some(later)) = (old.expires, change.expires)
        && (0..SLACK_SECONDS).contains(&later.saturating_sub(end))
        && end.saturating_sub(now()) > 10 * SLACK_SECONDS
    {
        repeat.expires = old.expires;
    }
    repeat != *old
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cookie(name: &str, value: &str) -> Cookie {
        Cookie::new(name, value, "a.test")
    }

    fn shown(jar: &Jar) -> String {
        let cookies = jar.cookies().unwrap();
        cookies.iter().map(|it| format!("{}={} ", it.name, it.expose())).collect()
    }

    fn stored() -> (tempfile::TempDir, Vault) {
        let folder = tempfile::tempdir().unwrap();
        let vault = Vault::at(folder.path().join("vault"));
        vault.set_login("work", &[cookie("id", "first")]).unwrap();
        (folder, vault)
    }

    #[test]
    fn sandboxes_that_save_at_once_lose_nothing() {
        let (_folder, vault) = stored();
        std::thread::scope(|scope| {
            for own in 0..4 {
                let jar = Jar::open(&Login::new("work"), Some(&vault)).unwrap();
                scope.spawn(move || {
                    for round in 0..3 {
                        assert!(jar.set(vec![cookie(&format!("c{own}-{round}"), "x")]));
                        jar.save().unwrap();
                    }
                });
            }
        });
        assert_eq!(vault.login("work").unwrap().unwrap().len(), 13);
    }

    #[test]
    fn unsaved_changes_stay_on_top_and_a_removed_login_stays_removed() {
        let (_folder, vault) = stored();
        let mut login = Login::new("work");
        let saving = Jar::open(&login, Some(&vault)).unwrap();
        login.save = false;
        let private = Jar::open(&login, Some(&vault)).unwrap();

        assert!(!private.set(vec![cookie("id", "own")]));
        assert!(saving.set(vec![cookie("more", "1")]));
        saving.save().unwrap();
        assert!(!saving.set(vec![cookie("more", "1")]));
        assert_eq!([shown(&saving), shown(&private)], ["id=first more=1 ", "id=own more=1 "]);
        assert!(private.known().iter().any(|it| it.expose() == "first"));

        assert!(saving.set(vec![cookie("late", "1")]));
        assert!(vault.remove_login("work").unwrap());
        saving.save().unwrap();
        assert_eq!(
            (saving.cookies().err(), vault.logins().unwrap()),
            (Some(Reason::Revoked), vec![])
        );
    }

    #[test]
    fn a_flood_of_cookies_does_not_push_the_session_out() {
        let (_folder, vault) = stored();
        let jar = Jar::open(&Login::new("work"), Some(&vault)).unwrap();
        jar.set((0..400).map(|number| cookie(&format!("c{number}"), "x")).collect());
        jar.set(vec![cookie("id", "second")]);
        jar.save().unwrap();
        let cookies = vault.login("work").unwrap().unwrap();
        assert_eq!((cookies.len(), cookies[0].expose()), (Cookie::PER_LOGIN, "second"));
    }
}
