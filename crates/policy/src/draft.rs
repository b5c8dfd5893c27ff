//! Gathers settings, remembering where each came from, and turns them into a plan.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bulkhead_plan::host::HostRule;
use bulkhead_plan::limits::Controller;
use bulkhead_plan::login::Login;
use bulkhead_plan::network::{Pin, Publish};
use bulkhead_plan::{Limits, Mount, Plan, Profile, Workspace, WorkspaceMode, check_name};

use crate::error::{line_number, quote};
use crate::keys::{Key, Kind};
use crate::{
    Caller, Error, PolicyFile, Resolved, check, hide, logins, paths, requests, secrets, units,
};

/// The weight of a process outside any sandbox.
const PLAIN_WEIGHT: u32 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// An offset in the file's text.
    File(usize),
    Flag,
}

/// One value for a key, or one item for its list.
#[derive(Clone, Debug)]
pub(crate) struct Setting {
    pub key: &'static Key,
    pub value: OsString,
    pub origin: Origin,
}

impl Setting {
    /// One setting, or several for a comma list of hosts.
    pub fn each(key: &'static Key, value: OsString, origin: Origin) -> Vec<Self> {
        match (key.kind, value.to_str()) {
            (Kind::Hosts | Kind::Words, Some(list)) if !list.trim().is_empty() => {
                let items = list.trim_end().split_terminator(',');
                items.map(|item| Self { key, value: item.trim().into(), origin }).collect()
            }
            _ => vec![Self { key, value, origin }],
        }
    }

    pub fn text(&self) -> Result<&str, String> {
        self.value.to_str().ok_or_else(|| format!("{} is not UTF-8", self.quoted()))
    }

    pub fn switch(&self) -> Result<bool, String> {
        self.text()?.parse().map_err(|_| format!("{} is neither true nor false", self.quoted()))
    }

    pub fn quoted(&self) -> String {
        quote(self.value.display())
    }

    pub fn is_flag(&self) -> bool {
        self.origin == Origin::Flag
    }

    fn label(&self) -> String {
        match self.key.flag {
            Some((flag, _)) if self.is_flag() => format!("--{flag}"),
            _ => format!("`{}`", self.key.path),
        }
    }
}

/// A value and the setting that gave it.
pub(crate) type Given<'a, T> = (T, &'a Setting);

/// The limits that were set, which outlast a later choice of profile. An inner `None` is lifted.
#[derive(Default)]
pub(crate) struct SetLimits<'a> {
    pub memory: Option<Given<'a, Option<u64>>>,
    pub memory_soft: Option<Given<'a, Option<u64>>>,
    pub tmpfs: Option<Given<'a, Option<u64>>>,
    pub millicpus: Option<Option<u32>>,
    pub cpu_weight: Option<Option<u32>>,
    pub pids: Option<Option<u32>>,
    pub io_read: Option<u64>,
    pub io_write: Option<u64>,
    pub timeout: Option<Duration>,
    pub reveal: Option<bool>,
    pub disk: Option<Option<u64>>,
    pub lifetime: Option<Duration>,
    pub idle: Option<Option<Duration>>,
}

impl SetLimits<'_> {
    fn over(&self, profile: Profile) -> Limits {
        let mut limits = Limits::of(profile);
        let memory = self.memory.map(|(size, _)| size);
        limits.memory = memory.unwrap_or(limits.memory);
        limits.memory_soft = self.memory_soft.and_then(|(size, _)| size);
        // In a plan no size means the default, so a lifted one is the largest.
        limits.tmpfs = self.tmpfs.map(|(size, _)| size.unwrap_or(units::MAX_SIZE));
        limits.millicpus = self.millicpus.unwrap_or(limits.millicpus);
        limits.cpu_weight =
            self.cpu_weight.map_or(limits.cpu_weight, |weight| weight.unwrap_or(PLAIN_WEIGHT));
        limits.pids = self.pids.unwrap_or(limits.pids);
        (limits.io_read, limits.io_write) = (self.io_read, self.io_write);
        limits.timeout = self.timeout;
        limits.reveal = self.reveal.unwrap_or(limits.reveal);
        limits.disk = self.disk.unwrap_or(limits.disk);
        (limits.lifetime, limits.idle) = (self.lifetime, self.idle.unwrap_or(limits.idle));
        let set = [
            (Controller::Memory, memory.flatten().or(limits.memory_soft).is_some()),
            (Controller::Cpu, self.millicpus.flatten().or(self.cpu_weight.flatten()).is_some()),
            (Controller::Pids, self.pids.flatten().is_some()),
            (Controller::Io, self.io_read.or(self.io_write).is_some()),
        ];
        limits.required.extend(set.iter().filter(|(_, set)| *set).map(|(name, _)| *name));
        limits
    }
}

/// A plan in the making. What cannot contradict anything goes straight into `plan`.
pub(crate) struct Draft<'a> {
    pub file: Option<&'a PolicyFile>,
    pub caller: &'a Caller<'a>,
    pub plan: Plan,
    pub limits: SetLimits<'a>,
    /// The workspace that the file's globs were written for.
    file_workspace: Option<PathBuf>,
    flag_workspace: Option<PathBuf>,
    pub mode: Option<Given<'a, Option<WorkspaceMode>>>,
    pub allow_broad: bool,
    pub all_gpus: bool,
    pub hide: Vec<Given<'a, String>>,
    pub mounts: Vec<Given<'a, Mount>>,
    /// `None` passes the caller's value.
    pub variables: BTreeMap<&'a str, Given<'a, Option<&'a OsStr>>>,
    pub allow: Vec<Given<'a, Vec<HostRule>>>,
    pub deny: Vec<Given<'a, Vec<HostRule>>>,
    pub pins: Vec<Given<'a, Pin>>,
    pub publish: Vec<Given<'a, Publish>>,
    pub host_ports: Vec<Given<'a, u16>>,
    pub rules: Vec<Given<'a, requests::Written<'a>>>,
    pub secrets: Vec<Given<'a, secrets::Written>>,
    pub logins: Vec<Given<'a, Login>>,
}

impl<'a> Draft<'a> {
    pub fn new(file: Option<&'a PolicyFile>, caller: &'a Caller<'a>) -> Self {
        Self {
            file,
            caller,
            plan: Plan::new(Profile::default()),
            limits: SetLimits::default(),
            file_workspace: file.filter(|file| file.of_project).and_then(|f| f.folder.clone()),
            flag_workspace: None,
            mode: None,
            allow_broad: false,
            all_gpus: false,
            hide: Vec::new(),
            mounts: Vec::new(),
            variables: BTreeMap::new(),
            allow: Vec::new(),
            deny: Vec::new(),
            pins: Vec::new(),
            publish: Vec::new(),
            host_ports: Vec::new(),
            rules: Vec::new(),
            secrets: Vec::new(),
            logins: Vec::new(),
        }
    }

    pub fn apply(&mut self, setting: &'a Setting) -> Result<(), Error> {
        if setting.value.as_bytes().contains(&0) {
            return Err(self.blame(setting, "the value holds a NUL character"));
        }
        (setting.key.apply)(self, setting).map_err(|problem| self.blame(setting, &problem))
    }

    pub fn finish(mut self) -> Result<Resolved, Error> {
        self.plan.limits = self.limits.over(self.plan.profile);
        self.plan.workspace =
            self.mode.map_or(Some(WorkspaceMode::default()), |(mode, _)| mode).map(|mode| {
                let mut workspace = Workspace::new(self.workspace(), mode);
                workspace.allow_broad = self.allow_broad;
                workspace
            });
        secrets::finish(&mut self)?;
        logins::finish(&mut self)?;
        requests::finish(&mut self)?;
        check::all(&self)?;
        self.plan.hide = self.globs()?;

        let mut plan = self.plan;
        plan.gpu.extend((self.all_gpus && plan.gpu.is_empty()).then(|| "all".into()));
        plan.policy_files.extend(self.file.and_then(|file| file.path.clone()));
        plan.mounts = distinct(values(self.mounts));
        // All that `check` lets through on the workspace's path is the workspace itself.
        plan.mounts.retain(|mount| plan.workspace.as_ref().is_none_or(|w| w.path != mount.target));
        let network = &mut plan.network;
        network.allow = distinct(values(self.allow).flatten());
        network.deny = distinct(values(self.deny).flatten());
        network.resolve = distinct(values(self.pins));
        network.ca = distinct(network.ca.drain(..));
        network.publish = distinct(values(self.publish));
        network.host_ports = distinct(values(self.host_ports));

        let mut passed = BTreeSet::new();
        for (name, (value, _)) in self.variables {
            let value = value.map(OsStr::to_owned).or_else(|| {
                passed.insert(name.to_owned());
                (self.caller.variable)(name)
            });
            plan.env.extend(value.map(|value| (name.to_owned(), value)));
        }
        Ok(Resolved { plan, passed, given: BTreeSet::new() })
    }

    /// The project folder, whether or not the sandbox gets it.
    pub fn workspace(&self) -> &Path {
        self.flag_workspace.as_ref().or(self.file_workspace.as_ref()).unwrap_or(&self.caller.cwd)
    }

    /// The globs to hide, made relative to the workspace that is in force.
    fn globs(&self) -> Result<Vec<String>, Error> {
        let Some(workspace) = &self.plan.workspace else { return Ok(Vec::new()) };
        let mut globs = Vec::new();
        for (glob, setting) in &self.hide {
            match self.file_workspace.as_ref().filter(|_| !setting.is_flag()) {
                Some(own) => globs.extend(
                    hide::moved(glob, own, &workspace.path)
                        .map_err(|problem| self.blame(setting, &problem))?,
                ),
                None => globs.push(glob.clone()),
            }
        }
        Ok(distinct(globs.into_iter()))
    }

    pub fn private(&mut self, rules: Vec<HostRule>, setting: &'a Setting) {
        self.plan.network.private.extend(rules.clone());
        self.allow.push((rules, setting));
    }

    pub fn after_private(&mut self, rules: Vec<HostRule>, setting: &'a Setting) {
        self.plan.network.after_private.extend(rules.clone());
        self.allow.push((rules, setting));
    }

    pub fn name(&mut self, name: &str) -> Result<(), String> {
        checked_name(name).map(|name| self.plan.name = Some(name))
    }

    pub fn screen(&mut self, text: &str) -> Result<(), String> {
        self.plan.screen = Some(text.parse().map_err(|rule| format!("{} {rule}", quote(text)))?);
        Ok(())
    }

    pub fn volume(&mut self, text: &str) -> Result<(), String> {
        let volume = paths::volume(text)?;
        match self.plan.volumes.iter().find(|other| other.target == volume.target) {
            Some(other) if *other == volume => {}
            Some(other) => return Err(format!("the volume {} is there already", other.name)),
            None => self.plan.volumes.push(volume),
        }
        Ok(())
    }

    pub fn workspace_path(&mut self, setting: &Setting) -> Result<(), String> {
        let path = Some(self.path(setting)?);
        match setting.origin {
            Origin::File(_) => self.file_workspace = path,
            Origin::Flag => self.flag_workspace = path,
        }
        Ok(())
    }

    pub fn passed_variable(&mut self, setting: &'a Setting) -> Result<(), String> {
        if setting.value.as_bytes().contains(&b'=') {
            return Err("it takes only names; a fixed value goes in `env.set`".into());
        }
        self.variable(setting)
    }

    /// Reads `NAME` or `NAME=VALUE`.
    pub fn variable(&mut self, setting: &'a Setting) -> Result<(), String> {
        let mut parts = setting.value.as_bytes().splitn(2, |&byte| byte == b'=');
        let written = parts.next().unwrap_or_default();
        let value = parts.next().map(OsStr::from_bytes);
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        let name = str::from_utf8(written).ok().filter(|name| {
            name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
                && name.bytes().all(allowed)
        });
        let name = name.ok_or_else(|| {
            format!("{} is not a variable's name", quote(String::from_utf8_lossy(written)))
        })?;
        match self.variables.insert(name, (value, setting)) {
            Some((earlier, other)) if earlier != value && !setting.is_flag() => {
                Err(format!("{} is also given by {}", quote(name), self.cite(other)))
            }
            _ => Ok(()),
        }
    }

    pub fn path(&self, setting: &Setting) -> Result<PathBuf, String> {
        paths::absolute(&setting.value, self.base(setting), self.caller)
    }

    /// The folder that a setting's relative paths start from.
    pub fn base(&self, setting: &Setting) -> &'a Path {
        let folder = self.file.and_then(|file| file.folder.as_deref());
        folder.filter(|_| !setting.is_flag()).unwrap_or(&self.caller.cwd)
    }

    /// An error that points at `setting`.
    pub fn blame(&self, setting: &Setting, problem: &str) -> Error {
        match (setting.origin, self.file) {
            (Origin::File(offset), Some(file)) => {
                let message = format!("{}: {problem}", setting.label());
                Error::in_text(&file.name, &file.text, offset, message)
            }
            _ => Error::new(setting.label(), problem),
        }
    }

    /// Names `setting` in a message about another.
    pub fn cite(&self, setting: &Setting) -> String {
        match (setting.origin, self.file) {
            (Origin::File(offset), Some(file)) => {
                format!("{} at {}:{}", setting.label(), file.name, line_number(&file.text, offset))
            }
            _ => setting.label(),
        }
    }
}

pub(crate) fn checked_name(name: &str) -> Result<String, String> {
    check_name(name).map(|()| name.to_owned()).map_err(|rule| format!("{} {rule}", quote(name)))
}

fn values<T>(given: Vec<Given<'_, T>>) -> impl Iterator<Item = T> {
    given.into_iter().map(|(value, _)| value)
}

/// Drops repeats and keeps the order. Lists are short enough for a scan.
fn distinct<T: PartialEq>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for item in items {
        if !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept
}
