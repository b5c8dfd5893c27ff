//! What a setting means to Docker and Podman, in whichever format it reached them.

use std::path::Path;

use crate::error::Result;
use crate::files::Files;
use crate::seccomp::Profile;
use crate::source::Source;
use crate::text::{Place, Text, UNSET, among, quote};
use crate::workload::{Egress, Fact, Mount, MountSource, Seccomp, Workload};
use crate::{paths, units, variables};

/// Applies one `--security-opt`. A later one replaces an earlier.
pub(super) fn security_option(
    workload: &mut Workload,
    option: &Text,
    folder: &Path,
    files: &Files,
) -> Result<()> {
    let (key, value) =
        option.divide(option.chars().find(|c| matches!(c, '=' | ':')).unwrap_or('='));
    let (value, place) = (value.unwrap_or_else(|| option.with("true")), &option.place);
    match key.trim().to_ascii_lowercase().as_str() {
        _ if key.is_open() => {
            workload.doubt("no-new-privileges seccomp apparmor", key.why_open(), place)
        }
        "no-new-privileges" => workload.no_new_privileges = Fact::parse(&value, units::boolean)?,
        "apparmor" => workload.apparmor = name(&value),
        "seccomp" => workload.seccomp = seccomp(&value, folder, files)?,
        "systempaths" | "unmask" => {
            workload.mount(MountSource::Host("/proc/sys".into()), "/proc/sys", false, place)
        }
        _ => {}
    }
    Ok(())
}

fn seccomp(value: &Text, folder: &Path, files: &Files) -> Result<Fact<Seccomp>> {
    let place = value.place.clone();
    Ok(match value.trim() {
        _ if value.is_open() => Fact::Unknown(value.why_open(), place),
        word if word.eq_ignore_ascii_case("unconfined") => Fact::Is(Seccomp::Unconfined, place),
        "builtin" | "default" | "" => Fact::Unset,
        json if json.starts_with('{') => {
            let profile = Profile::parse(&Source::new(&place.file, None, json.into()));
            let profile = profile.map_err(|error| place.error(error.message))?;
            Fact::Is(Seccomp::Profile(profile.into(), true), place)
        }
        path => files.profile(&[folder.join(path)], true, &place)?,
    })
}

/// A profile's or a runtime's name. An empty one is unset.
pub(super) fn name(text: &Text) -> Fact<String> {
    match text.trim() {
        _ if text.is_open() => Fact::Unknown(text.why_open(), text.place.clone()),
        "" => Fact::Unset,
        name if name.eq_ignore_ascii_case("unconfined") => {
            Fact::Is("unconfined".into(), text.place.clone())
        }
        name => Fact::Is(name.into(), text.place.clone()),
    }
}

/// Whether a mode such as `--pid`'s means the host's namespace.
pub(super) fn is_host(mode: &Text) -> Fact<bool> {
    let place = mode.place.clone();
    match mode.split_once(':') {
        _ if mode.is_open() => Fact::Unknown(mode.why_open(), place),
        Some(("container" | "service" | "ns", _)) => {
            Fact::Unknown("it joins another container's".into(), place)
        }
        _ => Fact::Is(mode.trim().eq_ignore_ascii_case("host"), place),
    }
}

/// Where a network of this name leads, when its definition is not at hand.
pub(super) fn network(name: &Text) -> Fact<Egress> {
    let place = name.place.clone();
    match name.trim().to_ascii_lowercase().split(':').next().unwrap_or_default() {
        _ if name.is_open() => Fact::Unknown(name.why_open(), place),
        "none" => Fact::Is(Egress::Restricted("it has no network".into()), place),
        mode if mode.is_empty() || among("default bridge host slirp4netns pasta podman", mode) => {
            Fact::Is(Egress::Open("the default network reaches every host".into()), place)
        }
        _ => Fact::Unknown(format!("the network {} is defined elsewhere", quote(name)), place),
    }
}

/// The most open of several networks.
pub(super) fn widest(networks: impl IntoIterator<Item = Fact<Egress>>) -> Fact<Egress> {
    let rank = |fact: &Fact<Egress>| match fact.value() {
        Some(Egress::Restricted(_)) => 0,
        None => 1,
        Some(Egress::Leaky(_)) => 2,
        Some(Egress::Open(_)) => 3,
    };
    networks.into_iter().max_by_key(rank).unwrap_or_default()
}

/// The parts of `[SOURCE:]TARGET[:OPTIONS]`.
pub(super) struct Volume<'a> {
    pub source: &'a str,
    pub target: &'a str,
    pub read_only: bool,
}

impl<'a> Volume<'a> {
    pub fn read(spec: &'a str) -> Self {
        let spec = spec.trim();
        // `C:\code:/code` has a drive, but `c:/code` is the volume `c`.
        let skip = if paths::has_drive(spec) && spec[2..].contains(":/") { 2 } else { 0 };
        let Some(end) = spec[skip..].find(':').map(|end| skip + end) else {
            return Self {
                source: if spec.starts_with(UNSET) { spec } else { "" },
                target: spec,
                read_only: false,
            };
        };
        let (target, options) = spec[end + 1..].split_once(':').unwrap_or((&spec[end + 1..], ""));
        Self {
            source: &spec[..end],
            target,
            read_only: options.split(',').any(|own| own.eq_ignore_ascii_case("ro")),
        }
    }

    /// Whether the source is a path, and not a volume's name.
    pub fn is_bind(&self) -> bool {
        self.source.starts_with(['.', '/', '~', '\\', UNSET]) || paths::has_drive(self.source)
    }

    pub fn mount(&self, folder: &Path, place: &Place) -> Mount {
        let source = match self.is_bind() {
            true => MountSource::Host(paths::on_host(self.source, folder)),
            false => MountSource::Private,
        };
        Mount {
            source,
            target: self.target.into(),
            read_only: self.read_only,
            place: place.clone(),
        }
    }
}

/// Reads `--mount type=bind,source=...`.
pub(super) fn long_mount(spec: &Text, folder: &Path) -> Mount {
    let (mut kind, mut source, mut device, mut target, mut read_only) =
        ("volume", "", None, "", false);
    for field in spec.split(',').map(|field| field.trim_matches([' ', '"'])) {
        let (key, value) = field.split_once('=').unwrap_or((field, "true"));
        match key.to_ascii_lowercase().as_str() {
            "type" => kind = value,
            "source" | "src" => source = value,
            "target" | "dst" | "destination" => target = value,
            "readonly" | "ro" => read_only = units::boolean(value) == Ok(true),
            "volume-opt" => {
                device =
                    value.strip_prefix("device=").filter(|path| path.starts_with('/')).or(device)
            }
            _ => {}
        }
    }
    let source = match device {
        Some(path) => MountSource::Host(path.into()),
        None if kind.eq_ignore_ascii_case("bind") => {
            MountSource::Host(paths::on_host(source, folder))
        }
        None if kind.contains(UNSET) || spec.starts_with(UNSET) => {
            MountSource::Unknown(spec.why_open())
        }
        None => MountSource::Private,
    };
    Mount { source, target: target.into(), read_only, place: spec.place.clone() }
}

/// Applies `--device HOST[:TARGET[:PERMISSIONS]]`.
pub(super) fn device(workload: &mut Workload, spec: &Text) {
    let path = spec.split(':').next().unwrap_or_default();
    workload.mount(MountSource::Device(path.into()), path, false, &spec.place);
}

/// Applies `--tmpfs TARGET[:OPTIONS]`.
pub(super) fn tmpfs(workload: &mut Workload, spec: &Text) {
    workload.mount(
        MountSource::Private,
        spec.split(':').next().unwrap_or_default(),
        false,
        &spec.place,
    );
}

/// Applies `--volumes-from`, for a container that is not at hand.
pub(super) fn foreign_volumes(workload: &mut Workload, name: &Text) {
    let why = format!("it has the mounts of {}, which is defined elsewhere", quote(name));
    workload.mount(MountSource::Unknown(why), "", false, &name.place);
}

/// Applies `--env-file`. Projects rarely ship theirs, so one that cannot be read is no error.
pub(super) fn env_file(workload: &mut Workload, path: &Path, place: &Place, files: &Files) {
    let found = files.optional(path).ok().flatten();
    match found.and_then(|source| variables::assignments(&source).ok()) {
        Some(found) => workload.variables.extend(found.into_iter().map(|(variable, _)| variable)),
        None => workload.doubt(
            "secrets",
            format!("{} is not here to be read", quote(&paths::shown(path))),
            place,
        ),
    }
}

/// The cores that a quota comes to. The period is 100 ms unless it is set.
pub(super) fn cores(quota: Fact<f64>, period: &Fact<f64>) -> Fact<f64> {
    let period = period.value().copied().filter(|period| *period > 0.0).unwrap_or(100_000.0);
    quota.if_positive().map(|quota| quota / period)
}
