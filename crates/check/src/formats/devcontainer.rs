//! `devcontainer.json`, with the Dockerfile or the Compose files that it names.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::{Loaded, compose, dockerfile, engine, run_flags};
use crate::error::Result;
use crate::files::Files;
use crate::source::Source;
use crate::text::{Text, quote, unset};
use crate::tree::{Node, Step};
use crate::units::boolean;
use crate::workload::{Capabilities, Fact, Format, MountSource, User, Variable, Workload};
use crate::{paths, secret};

pub(super) fn read(source: &Source, mut config: Node, files: &Files) -> Result<Loaded> {
    let folder = source.folder();
    let workspace = workspace(&files.key(&folder));
    config.change_scalars(&mut |text| Ok(expand(&text, &workspace, files)))?;
    if config.find("dockerComposeFile")?.is_some() {
        return with_compose(&config, &folder, &workspace, files);
    }
    let mut workload = Workload::new(Format::Devcontainer, "dev container".into(), &config.place);
    workload.home.path = vec![Step::Index(0)];
    workload.home.folder = workspace.clone();
    let arguments = variables(&config, "build.args")?;
    if let Some(path) = config.str("build.dockerfile").or(config.str("dockerFile")) {
        workload.user =
            dockerfile::user_in(&folder.join(path), config.str("build.target"), &arguments, files);
    }
    workload.variables = arguments;
    container(&mut workload, &config, &workspace, files)?;
    // The flags come last on the line that the tools build.
    let flags = config.texts("runArgs")?;
    if let [word, ..] = run_flags::apply(&mut workload, &flags, &HashMap::new(), files)? {
        workload.doubt_all("`runArgs` has a word that is no flag".into(), &word.place);
    }
    remote_user(&mut workload, &config)?;
    Ok(vec![workload].into())
}

/// The folder that is opened: the one with `.devcontainer`.
fn workspace(folder: &Path) -> PathBuf {
    let own = folder.ancestors().take(2).find(|up| up.ends_with(".devcontainer"));
    own.and_then(Path::parent).unwrap_or(folder).to_owned()
}

fn with_compose(config: &Node, folder: &Path, workspace: &Path, files: &Files) -> Result<Loaded> {
    let open = |path: &Node| files.required(&folder.join(&*path.to_text()?), &path.place);
    let sources =
        config.one_or_more("dockerComposeFile").iter().map(open).collect::<Result<Vec<_>>>()?;
    let service = config.text("service")?.filter(|_| !sources.is_empty());
    let service = service
        .ok_or_else(|| config.place.error("`dockerComposeFile` needs a file and a `service`"))?;
    let mut loaded = compose::read_merged(&sources, files)?;
    // A file outside this folder is also used without the dev container.
    loaded.parts.retain(|part| {
        files.key(part).starts_with(files.key(folder)) && files.key(folder) != workspace
    });
    let subject = format!("service {}", &*service);
    let workload = loaded.workloads.iter_mut().find(|own| own.subject == subject);
    let workload = workload.ok_or_else(|| {
        service.place.error(format!("its Compose files have no service {}", quote(&service)))
    })?;
    container(workload, config, workspace, files)?;
    remote_user(workload, config)?;
    Ok(loaded)
}

fn container(
    workload: &mut Workload,
    config: &Node,
    workspace: &Path,
    files: &Files,
) -> Result<()> {
    if let Some(user) = config.text("containerUser")? {
        workload.user = User::read(&user);
    }
    if !workload.privileged.is_true() {
        workload.privileged =
            config.fact("privileged", boolean)?.or(std::mem::take(&mut workload.privileged));
    }
    workload.capabilities.added.extend(config.texts("capAdd")?.iter().map(Capabilities::name));
    for option in config.texts("securityOpt")? {
        engine::security_option(workload, &option, workspace, files)?;
    }
    for mount in config.list("mounts")?.iter().chain(config.get("workspaceMount")) {
        let fields = mount
            .as_map()
            .into_iter()
            .flatten()
            .map(|(key, value)| format!("{key}={}", value.as_str().unwrap_or_default()));
        let spec = mount.as_str().map_or_else(|| fields.collect::<Vec<_>>().join(","), Into::into);
        workload.mounts.push(engine::long_mount(&Text::new(&spec, &mount.place), workspace));
    }
    workload
        .variables
        .extend([variables(config, "containerEnv")?, variables(config, "remoteEnv")?].concat());
    for (feature, options) in config.entries("features")? {
        let place = &options.place;
        if feature.contains("docker-in-docker") {
            workload.privileged = Fact::Is(true, place.clone());
        } else if feature.contains("docker-outside-of-docker")
            || feature.contains("docker-from-docker")
        {
            workload.mount(
                MountSource::Host("/var/run/docker.sock".into()),
                "/var/run/docker.sock",
                false,
                place,
            );
        } else {
            let why = format!("the feature {} may add privileges or mounts", quote(feature));
            workload.doubt("privileged cap-drop seccomp docker-socket host-paths", why, place);
        }
    }
    Ok(())
}

/// Terminals and agents run as `remoteUser`, beside the container's own process. The worse counts.
fn remote_user(workload: &mut Workload, config: &Node) -> Result<()> {
    if let Some(user) = config.text("remoteUser")?.map(|user| User::read(&user)) {
        let keeps_own = match (workload.user.value(), user.value()) {
            (Some(User::Id(0)), _) => true,
            (Some(User::Created { name, .. }), Some(User::Named(remote))) => name == remote,
            _ => false,
        };
        if !keeps_own {
            workload.user = user;
        }
    }
    Ok(())
}

fn variables(config: &Node, path: &str) -> Result<Vec<Variable>> {
    config.entries(path)?.map(|(name, value)| Ok(Variable::new(name, value.to_text()?))).collect()
}

/// Replaces `${localWorkspaceFolder}`, `${localEnv:NAME:default}` and the like.
fn expand(text: &Text, workspace: &Path, files: &Files) -> Text {
    let mut parts = text.split("${");
    let mut value = parts.next().unwrap_or_default().to_owned();
    let mut written = value.clone();
    for part in parts {
        let (expression, rest) = part.split_once('}').unwrap_or((part, ""));
        let own = match expression.splitn(3, ':').collect::<Vec<_>>()[..] {
            ["localWorkspaceFolder"] => workspace.to_string_lossy().into_owned(),
            ["localWorkspaceFolderBasename" | "devcontainerId"] => paths::lower_name(workspace),
            ["localEnv" | "env", "HOME"] => "~".into(),
            // Files put it beside `HOME`, since only one of the two is ever set.
            ["localEnv" | "env", "USERPROFILE"] => {
                if value.ends_with('~') {
                    String::new()
                } else {
                    "~".into()
                }
            }
            ["localEnv" | "env", name, ref default @ ..] => {
                let set = files
                    .variables
                    .get(name)
                    .filter(|value| value.len() <= 4096 && secret::kind(name, value).is_none());
                set.cloned()
                    .or(default.first().map(|own| (*own).into()))
                    .unwrap_or_else(|| unset(name))
            }
            _ => unset(crate::variables::name_at(expression)),
        };
        value.extend([&own, rest]);
        written.extend([&unset(""), rest]);
    }
    Text { value: value.into(), written: written.into(), place: text.place.clone() }
}
