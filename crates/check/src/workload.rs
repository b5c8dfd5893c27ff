//! One container's effective settings, whichever format they came from.

use std::rc::Rc;

use crate::error::Result;
use crate::seccomp::Profile;
use crate::text::{Place, Text};
use crate::tree::Step;
use crate::waiver::Waiver;

/// What a file says about one setting.
#[derive(Clone, Debug, Default)]
pub(crate) enum Fact<T> {
    #[default]
    Unset,
    Is(T, Place),
    /// It cannot be told, for this reason.
    Unknown(String, Place),
}

impl<T> Fact<T> {
    /// A value that does not parse is an error, unless it is a template's placeholder.
    pub fn parse(text: &Text, parse: fn(&str) -> Result<T, String>) -> Result<Self> {
        let place = text.place.clone();
        if text.is_open() {
            return Ok(Self::Unknown(text.why_open(), place));
        }
        match parse(text) {
            Ok(value) => Ok(Self::Is(value, place)),
            Err(_) if text.contains('$') || text.contains("{{") => {
                Ok(Self::Unknown("its value is a placeholder".into(), place))
            }
            Err(problem) => Err(place.error(problem)),
        }
    }

    pub fn or(self, other: Self) -> Self {
        if self.is_unset() { other } else { self }
    }

    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Fact<U> {
        match self {
            Self::Unset => Fact::Unset,
            Self::Is(value, place) => Fact::Is(change(value), place),
            Self::Unknown(why, place) => Fact::Unknown(why, place),
        }
    }

    pub fn is_unset(&self) -> bool {
        matches!(self, Self::Unset)
    }

    pub fn value(&self) -> Option<&T> {
        if let Self::Is(value, _) = self { Some(value) } else { None }
    }

    pub fn place(&self) -> Option<&Place> {
        match self {
            Self::Unset => None,
            Self::Is(_, place) | Self::Unknown(_, place) => Some(place),
        }
    }
}

impl Fact<bool> {
    pub fn is_true(&self) -> bool {
        self.value() == Some(&true)
    }
}

impl Fact<f64> {
    /// Zero and less mean "no limit" in every format.
    pub fn if_positive(self) -> Self {
        if self.value().is_some_and(|amount| *amount <= 0.0) { Self::Unset } else { self }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Format {
    #[default]
    Compose,
    Kubernetes,
    Oci,
    Inspect,
    Devcontainer,
    Dockerfile,
    DockerRun,
    Policy,
    /// The process that `probe` runs in.
    Live,
}

/// Which rules a file can answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Scope {
    #[default]
    Container,
    /// Only the user and the variables are settled.
    Image,
    /// It holds values and runs nothing.
    Data,
    /// It is in a file that cannot be read from here.
    Unseen,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Workload {
    /// Such as `service api`.
    pub subject: String,
    pub place: Place,
    pub format: Format,
    pub scope: Scope,
    pub user: Fact<User>,
    /// Whether its root is an ordinary user on the host.
    pub remapped: bool,
    pub capabilities: Capabilities,
    pub no_new_privileges: Fact<bool>,
    pub read_only: Fact<bool>,
    pub privileged: Fact<bool>,
    pub seccomp: Fact<Seccomp>,
    /// A profile's name, or `unconfined`.
    pub apparmor: Fact<String>,
    /// The namespaces that it shares with the host, by their plain names.
    pub namespaces: Vec<(&'static str, Fact<bool>)>,
    pub mounts: Vec<Mount>,
    pub variables: Vec<Variable>,
    pub command: Vec<Text>,
    pub egress: Fact<Egress>,
    /// Bytes.
    pub memory: Fact<f64>,
    /// Cores.
    pub cpus: Fact<f64>,
    pub pids: Fact<f64>,
    pub runtime: Fact<String>,
    /// What it is promised, which a limit must not be below: bytes and cores.
    pub reserved: (f64, f64),
    pub doubts: Vec<Doubt>,
    pub waivers: Vec<Waiver>,
    pub home: Home,
}

/// Where `harden` adds what a workload lacks.
#[derive(Clone, Debug, Default)]
pub(crate) struct Home {
    /// The way to it in the file of [`Workload::place`], from the list of documents.
    pub path: Vec<Step>,
    /// The keys that later files have the last word on, each with its file and the way to its
    /// service there.
    pub overridden: Vec<(Rc<str>, Rc<str>, Vec<Step>)>,
    /// Where the path of a seccomp profile starts.
    pub folder: std::path::PathBuf,
    /// How many `extends` lead to it.
    pub generation: usize,
    /// Whether Compose wants its limits under `deploy`.
    pub deploys: bool,
    /// The offset at which a further flag of `docker run` goes.
    pub flags_end: usize,
}

impl Workload {
    pub fn new(format: Format, subject: String, place: &Place) -> Self {
        Self { subject, place: place.clone(), format, ..Self::default() }
    }

    pub fn doubt_all(&mut self, reason: String, place: &Place) {
        self.doubts.push(Doubt { reason, place: place.clone(), rules: None });
    }

    pub fn doubt(&mut self, rules: &'static str, reason: String, place: &Place) {
        self.doubts.push(Doubt { reason, place: place.clone(), rules: Some(rules) });
    }

    pub fn mount(&mut self, source: MountSource, target: &str, read_only: bool, place: &Place) {
        self.mounts.push(Mount { source, target: target.into(), read_only, place: place.clone() });
    }

    pub fn shares(&self, namespace: &str) -> Option<&Place> {
        let mut shared = self.namespaces.iter().filter(|(_, fact)| fact.is_true());
        shared.find(|(name, _)| *name == namespace)?.1.place()
    }

    /// Where it is made privileged.
    pub fn privileged_at(&self) -> Option<&Place> {
        self.privileged.place().filter(|_| self.privileged.is_true())
    }
}

/// Something unseen that could undo what the file shows.
#[derive(Clone, Debug)]
pub(crate) struct Doubt {
    pub reason: String,
    pub place: Place,
    /// The rules that it bears on, with spaces between. `None` is all.
    pub rules: Option<&'static str>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum User {
    Id(u64),
    /// One whose number is in the image.
    Named(String),
    /// Made by `useradd` or the like, below 1000 if `system`.
    Created {
        name: String,
        system: bool,
    },
    /// The image's, which the kubelet refuses to start if it is root.
    NotRoot,
}

impl User {
    /// Reads `USER[:GROUP]`.
    pub fn read(text: &Text) -> Fact<Self> {
        let (user, _) = text.divide(':');
        let known = match user.trim() {
            _ if user.is_open() => return Fact::Unknown(user.why_open(), user.place),
            "" if text.is_empty() => return Fact::Unset,
            "" | "root" => Self::Id(0),
            name => name.parse::<i64>().map_or_else(|_| Self::Named(name.into()), Self::of_id),
        };
        Fact::Is(known, user.place)
    }

    /// Runtimes keep the low 32 bits, so a multiple of 2^32 is root.
    pub fn of_id(id: i64) -> Self {
        Self::Id(u64::from(id as u32))
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Capabilities {
    /// Upper case, without `CAP_`.
    pub added: Vec<Text>,
    pub dropped: Vec<Text>,
}

impl Capabilities {
    const ENGINE_DEFAULTS: &str = "CHOWN DAC_OVERRIDE FSETID FOWNER MKNOD NET_RAW SETGID SETUID \
        SETFCAP SETPCAP NET_BIND_SERVICE SYS_CHROOT KILL AUDIT_WRITE";

    pub fn name(text: &Text) -> Text {
        if text.is_open() {
            return text.clone();
        }
        let name = text.trim().to_ascii_uppercase();
        text.with(name.strip_prefix("CAP_").unwrap_or(&name))
    }

    pub fn new(added: &[Text], dropped: &[Text]) -> Self {
        let names = |texts: &[Text]| texts.iter().map(Self::name).collect();
        Self { added: names(added), dropped: names(dropped) }
    }

    /// A set that is spelled out, with no defaults behind it.
    pub fn exactly(held: &[Text], place: &Place) -> Self {
        Self::new(held, &[Text::new("ALL", place)])
    }

    /// The engine's defaults that are not dropped.
    pub fn kept(&self) -> Vec<&'static str> {
        let dropped = |name: &str| self.dropped.iter().any(|own| **own == *name || **own == *"ALL");
        Self::ENGINE_DEFAULTS.split(' ').filter(|name| !dropped(name)).collect()
    }

    pub fn may_hold(&self, name: &str) -> bool {
        self.added.iter().any(|own| **own == *name || **own == *"ALL" || own.is_open())
            || self.kept().contains(&name)
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Seccomp {
    Unconfined,
    /// Kubernetes leaves the choice to the node's runtime.
    RuntimeDefault,
    /// The flag is whether an engine applies the profile's `includes` and `excludes`.
    Profile(Rc<Profile>, bool),
    /// A filter that is known to let these through, and no others that the rule asks about.
    Allows(Vec<&'static str>),
}

#[derive(Clone, Debug)]
pub(crate) struct Mount {
    pub source: MountSource,
    pub target: String,
    pub read_only: bool,
    pub place: Place,
}

#[derive(Clone, Debug)]
pub(crate) enum MountSource {
    Host(String),
    Device(String),
    /// A volume or a tmpfs.
    Private,
    Unknown(String),
}

#[derive(Clone, Debug)]
pub(crate) struct Variable {
    pub name: Rc<str>,
    pub value: Text,
    /// Whether it was read from a file of variables, which projects keep out of version control.
    pub set_apart: bool,
    /// Whether its file says that it is a secret.
    pub declared: bool,
}

impl Variable {
    pub fn new(name: &Rc<str>, value: Text) -> Self {
        Self { name: name.clone(), value, set_apart: false, declared: false }
    }

    /// Reads `NAME=VALUE`.
    pub fn assigned(text: &Text) -> Option<Self> {
        let (name, value) = text.divide('=');
        Some(Self::new(&name.value, value?))
    }
}

/// How far outbound traffic gets, and why. The order is from the safest.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Egress {
    Restricted(String),
    Leaky(String),
    Open(String),
}
