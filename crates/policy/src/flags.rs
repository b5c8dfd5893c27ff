//! Settings from a command line.

use std::ffi::OsString;

use crate::Error;
use crate::draft::{Origin, Setting};
use crate::keys::{KEYS, Kind, MAX_ITEMS};

/// The description of one flag, from which a command line can be built.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Flag {
    /// The name, without dashes.
    pub name: &'static str,
    /// What help calls its value. A switch has none.
    pub value_name: Option<&'static str>,
    /// One line of help. A flag without one is hidden.
    pub help: Option<&'static str>,
}

impl Flag {
    /// Every flag that [`Flags::push`] takes.
    pub fn all() -> impl Iterator<Item = Self> {
        KEYS.iter().filter_map(|key| {
            let (name, value_name) = key.flag?;
            let value_name = (!matches!(key.kind, Kind::Switch)).then_some(value_name);
            Some(Self { name, value_name, help: Some(key.help) })
        })
    }
}

/// The flags that were given. Values are checked by [`resolve`](crate::resolve).
#[derive(Clone, Debug, Default)]
pub struct Flags {
    pub(crate) settings: Vec<Setting>,
    pub(crate) no_default_workspace: bool,
}

impl Flags {
    /// Grants a workspace only if the file or a flag gives its path or its mode.
    pub fn drop_default_workspace(&mut self) {
        self.no_default_workspace = true;
    }

    /// Adds `--name value`. A switch takes `true` or `false`. A repeated flag adds to a list, and
    /// otherwise replaces the earlier value.
    pub fn push(&mut self, name: &str, value: impl Into<OsString>) -> Result<(), Error> {
        let refuse = |problem: String| Error::new(format!("--{name}"), problem);
        let key = KEYS.iter().find(|key| key.flag.is_some_and(|(own, _)| own == name));
        let key = key.ok_or_else(|| refuse("there is no such flag".into()))?;
        let added = Setting::each(key, value.into(), Origin::Flag);
        let earlier = self.settings.iter().filter(|setting| std::ptr::eq(setting.key, key));
        if earlier.count() + added.len() > MAX_ITEMS {
            return Err(refuse(format!("it takes at most {MAX_ITEMS} values")));
        }
        self.settings.extend(added);
        Ok(())
    }
}
