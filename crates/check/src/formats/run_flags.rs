//! The flags of `docker run` and `podman run`.

use std::collections::HashMap;

use super::engine::{self, Volume};
use crate::error::Result;
use crate::files::Files;
use crate::text::{Place, Text, UNSET, among, quote};
use crate::units::{boolean, docker_bytes, number};
use crate::waiver::Waiver;
use crate::workload::{Capabilities, Egress, Fact, MountSource, User, Variable, Workload};

const SWITCHES: &str = "-d -i -t -P -q --detach --interactive --tty --rm --rmi --init --privileged \
    --read-only --publish-all --no-healthcheck --oom-kill-disable --sig-proxy --quiet --help \
    --disable-content-trust --use-api-socket --replace --read-only-tmpfs --no-hosts --env-host \
    --http-proxy --tls-verify --passwd --unsetenv-all --rootfs";
/// Flags with a value that no rule looks at. One that ends in `-` stands for a family.
const OTHERS: &str = "-a -c -h -p -w --add-host --annotation --arch --attach --authfile --blkio- \
    --cgroup-parent --cgroups --cidfile --cpu-count --cpu-percent --cpu-rt- --cpu-shares --cpuset- \
    --detach-keys --device- --dns --dns- --domainname --entrypoint --expose --gidmap --gpus \
    --group-add --health- --hostname --io- --ip --ip6 --isolation --kernel-memory --label-file \
    --link --link-local-ip --log- --mac-address --memory- --net-alias --network-alias \
    --oom-score-adj --platform --publish --pull --restart --sdnotify --secret --shm-size --stop- \
    --storage-opt --sysctl --systemd --timeout --tz --uidmap --ulimit --umask --volume-driver --workdir";

/// Applies the flags that `words` starts with, and returns the image and what follows it.
/// `internal` tells, for the networks that are known, whether they are internal.
pub(super) fn apply<'a>(
    workload: &mut Workload,
    mut words: &'a [Text],
    internal: &HashMap<String, bool>,
    files: &Files,
) -> Result<&'a [Text]> {
    let mut flags =
        Flags { workload, files, networks: Vec::new(), quota: Fact::Unset, period: Fact::Unset };
    while let [word, rest @ ..] = words {
        if word.starts_with('-') && &**word != "--" {
            words = flags.take(word, rest)?;
        } else if may_hold_flags(word, rest) {
            flags.workload.doubt_all(word.why_open(), &word.place);
            if rest.is_empty() {
                break;
            }
            words = rest;
        } else {
            break;
        }
    }
    let Flags { workload, networks, quota, period, .. } = flags;
    workload.cpus = std::mem::take(&mut workload.cpus).or(engine::cores(quota, &period));
    workload.egress = engine::widest(networks.iter().map(|name| match internal.get(&**name) {
        Some(true) => Fact::Is(
            Egress::Restricted("it is only on internal networks".into()),
            name.place.clone(),
        ),
        Some(false) => Fact::Is(
            Egress::Open(format!("the network {} reaches every host", quote(name))),
            name.place.clone(),
        ),
        None => engine::network(name),
    }));
    Ok(words)
}

/// Whether a variable where the image could stand may be more flags.
fn may_hold_flags(word: &Text, rest: &[Text]) -> bool {
    let lower = word.to_lowercase();
    let names_image = ["image", "img", "/", ":"].iter().any(|sign| lower.contains(sign));
    word.starts_with(UNSET) && !names_image && (!rest.is_empty() || lower.contains("..."))
}

struct Flags<'a> {
    workload: &'a mut Workload,
    files: &'a Files,
    networks: Vec<Text>,
    quota: Fact<f64>,
    period: Fact<f64>,
}

impl Flags<'_> {
    /// Applies the flag or flags in `word`, and returns the words after its value.
    fn take<'a>(&mut self, word: &Text, rest: &'a [Text]) -> Result<&'a [Text]> {
        let (name, value) =
            if word.starts_with("--") { word.divide('=') } else { last_short(word) };
        let (value, rest) = match (value, rest) {
            (Some(value), _) => (value, rest),
            (None, _) if among(SWITCHES, &name) || name.is_open() => (word.with("true"), rest),
            (None, [value, rest @ ..]) if !value.starts_with("--") => {
                // The place covers both words, so that `harden` can take the flag out.
                let place = Place {
                    span: word.place.span.start..value.place.span.end,
                    ..word.place.clone()
                };
                (Text { place, ..value.clone() }, rest)
            }
            (None, _) => (word.with(""), rest),
        };
        self.set(&name, value)?;
        Ok(rest)
    }

    fn set(&mut self, name: &str, value: Text) -> Result<()> {
        let (workload, place) = (&mut *self.workload, &value.place);
        let folder = workload.home.folder.clone();
        let mut share = |namespace| {
            workload.namespaces.retain(|(own, _)| *own != namespace);
            workload.namespaces.push((namespace, engine::is_host(&value)));
        };
        match name {
            "--pid" => share("PID"),
            "--ipc" => share("IPC"),
            "--uts" => share("UTS"),
            "--cgroupns" => share("cgroup"),
            "--userns" => share("user"),
            "--network" | "--net" => {
                share("network");
                self.networks.push(
                    value.with(
                        value.trim_start_matches("name=").split(',').next().unwrap_or_default(),
                    ),
                );
            }
            "--name" if !value.is_open() => workload.subject += &format!(" {}", &*value),
            "--name" => {}
            "-u" | "--user" => workload.user = User::read(&value),
            "--cap-add" => workload.capabilities.added.extend(capabilities(&value)),
            "--cap-drop" => workload.capabilities.dropped.extend(capabilities(&value)),
            "--privileged" => workload.privileged = Fact::parse(&value, boolean)?,
            "--read-only" => workload.read_only = Fact::parse(&value, boolean)?,
            "--security-opt" => engine::security_option(workload, &value, &folder, self.files)?,
            "-v" | "--volume" => workload.mounts.push(Volume::read(&value).mount(&folder, place)),
            "--mount" => workload.mounts.push(engine::long_mount(&value, &folder)),
            "--tmpfs" => engine::tmpfs(workload, &value),
            "--device" => engine::device(workload, &value),
            "--volumes-from" => engine::foreign_volumes(workload, &value),
            "--use-api-socket" if boolean(&value) != Ok(false) => {
                workload.mount(
                    MountSource::Host("/var/run/docker.sock".into()),
                    "/var/run/docker.sock",
                    false,
                    place,
                );
            }
            "-e" | "--env" => workload.variables.extend(Variable::assigned(&value)),
            "--env-file" => engine::env_file(workload, &folder.join(&*value), place, self.files),
            "-l" | "--label" => {
                let (key, reason) = value.divide('=');
                workload
                    .waivers
                    .extend(Waiver::of_label(&key, &reason.unwrap_or_else(|| value.with("")))?);
            }
            "-m" | "--memory" => workload.memory = Fact::parse(&value, docker_bytes)?.if_positive(),
            "--memory-reservation" => workload.reserved.0 = docker_bytes(&value).unwrap_or(0.0),
            "--cpus" => workload.cpus = Fact::parse(&value, number)?.if_positive(),
            "--cpu-quota" => self.quota = Fact::parse(&value, number)?,
            "--cpu-period" => self.period = Fact::parse(&value, number)?,
            "--pids-limit" => workload.pids = Fact::parse(&value, number)?.if_positive(),
            "--runtime" => workload.runtime = engine::name(&value),
            "--pod" => self.networks.push(value),
            _ if among(SWITCHES, name) => {}
            _ if OTHERS
                .split_whitespace()
                .any(|own| own == name || own.ends_with('-') && name.starts_with(own)) => {}
            _ => workload.doubt_all(format!("the flag {} is not known here", quote(name)), place),
        }
        Ok(())
    }
}

/// In `-itv/a:/b`, the one flag that can matter, with its value.
fn last_short(word: &Text) -> (Text, Option<Text>) {
    let letters = word[1..].trim_start_matches(['d', 'i', 't', 'P', 'q']);
    match letters.chars().next() {
        None | Some('=') => (word.with("-i"), Some(word.with("true"))),
        Some(letter) => {
            let value = &letters[letter.len_utf8()..];
            let value =
                (!value.is_empty()).then(|| word.with(value.strip_prefix('=').unwrap_or(value)));
            (word.with(&format!("-{letter}")), value)
        }
    }
}

/// Podman takes several, with commas between.
fn capabilities(value: &Text) -> impl Iterator<Item = Text> {
    value.split(',').map(|name| Capabilities::name(&value.with(name)))
}
