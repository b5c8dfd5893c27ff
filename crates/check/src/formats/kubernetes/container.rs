//! One container of a pod as a workload. Its own settings win over the pod's.

use std::path::Path;

use super::Pod;
use crate::error::Result;
use crate::files::Files;
use crate::formats::engine;
use crate::text::{Text, quote};
use crate::tree::Node;
use crate::units::{boolean, number, quantity};
use crate::waiver::Waiver;
use crate::workload::{Capabilities, Fact, MountSource, Seccomp, User, Variable, Workload};

pub(super) fn read(
    workload: &mut Workload,
    pod: &Pod<'_>,
    container: &Node,
    folder: &Path,
    files: &Files,
) -> Result<()> {
    let inherited = |key: &str| -> Result<Option<&Node>> {
        let path = format!("securityContext.{key}");
        Ok(container.find(&path)?.or(pod.spec.find(&path)?))
    };
    workload.user = user(inherited("runAsUser")?, inherited("runAsNonRoot")?)?;
    workload.remapped = pod.spec.fact("hostUsers", boolean)?.value() == Some(&false);
    let capabilities = |key| container.texts(&format!("securityContext.capabilities.{key}"));
    workload.capabilities = Capabilities::new(&capabilities("add")?, &capabilities("drop")?);
    workload.privileged = container.fact("securityContext.privileged", boolean)?;
    if let Some(host_process) =
        inherited("windowsOptions.hostProcess")?.filter(|node| node.as_str() == Some("true"))
    {
        workload.privileged = Fact::Is(true, host_process.place.clone());
    }
    let escalates = workload.privileged.is_true()
        || workload.capabilities.added.iter().any(|name| matches!(&**name, "SYS_ADMIN" | "ALL"));
    workload.no_new_privileges = container
        .fact("securityContext.allowPrivilegeEscalation", boolean)?
        .map(|allowed| !allowed && !escalates);
    workload.read_only = container.fact("securityContext.readOnlyRootFilesystem", boolean)?;
    workload.seccomp = inherited("seccompProfile")?
        .map_or(Ok(Fact::Unset), |profile| seccomp(profile, folder, files))?;
    workload.apparmor = apparmor(pod, container)?;
    for (namespace, key) in [("network", "hostNetwork"), ("PID", "hostPID"), ("IPC", "hostIPC")] {
        workload.namespaces.push((namespace, pod.spec.fact(key, boolean)?));
    }
    workload.runtime =
        pod.spec.text("runtimeClassName")?.map_or(Fact::Unset, |name| engine::name(&name));
    workload.waivers = [
        Waiver::under(pod.object, "metadata.annotations")?,
        Waiver::under(pod.template, "metadata.annotations")?,
    ]
    .concat();
    limits(workload, pod, container)?;
    mounts(workload, pod, container)?;
    for variable in container.list("env")? {
        if let Some((name, value)) = variable.text("name")?.zip(variable.text("value")?) {
            workload.variables.push(Variable::new(&name.value, value));
        }
    }
    workload.command = [container.texts("command")?, container.texts("args")?].concat();
    Ok(())
}

fn user(id: Option<&Node>, non_root: Option<&Node>) -> Result<Fact<User>> {
    if let Some(id) = id {
        return Ok(Fact::parse(&id.to_text()?, number)?.map(|id| User::of_id(id as i64)));
    }
    let non_root =
        non_root.map_or(Ok(Fact::Unset), |node| Fact::parse(&node.to_text()?, boolean))?;
    Ok(if non_root.value() == Some(&false) { Fact::Unset } else { non_root.map(|_| User::NotRoot) })
}

/// A profile's `type`, in lower case.
fn profile_type(profile: &Node) -> Result<Fact<String>> {
    let known = |text: &str| match text.to_lowercase() {
        lower if matches!(&*lower, "unconfined" | "runtimedefault" | "localhost") => Ok(lower),
        _ => Err(format!("{} is not `RuntimeDefault`, `Localhost` or `Unconfined`", quote(text))),
    };
    profile.fact("type", known)
}

fn seccomp(profile: &Node, folder: &Path, files: &Files) -> Result<Fact<Seccomp>> {
    let kind = profile_type(profile)?;
    if kind.value().is_none_or(|kind| kind != "localhost") {
        return Ok(kind.map(|kind| {
            if kind == "unconfined" { Seccomp::Unconfined } else { Seccomp::RuntimeDefault }
        }));
    }
    let name = profile.text("localhostProfile")?;
    let name = name
        .ok_or_else(|| profile.place.error("a `Localhost` profile needs a `localhostProfile`"))?;
    // The node's copy is out of reach, so one beside the manifest stands for it.
    let path = Path::new(name.trim_start_matches('/'));
    files.profile(
        &[folder.join(path), folder.join(path.file_name().unwrap_or(path.as_os_str()))],
        false,
        &name.place,
    )
}

fn apparmor(pod: &Pod<'_>, container: &Node) -> Result<Fact<String>> {
    let key = format!(
        "container.apparmor.security.beta.kubernetes.io/{}",
        container.str("name").unwrap_or_default()
    );
    let annotation = pod
        .template
        .get("metadata.annotations")
        .and_then(Node::as_map)
        .and_then(|all| all.get(&*key));
    let path = "securityContext.appArmorProfile";
    let profile = match (container.find(path)?, annotation, pod.spec.find(path)?) {
        (Some(profile), ..) | (None, None, Some(profile)) => profile,
        (None, Some(annotation), _) => return Ok(engine::name(&annotation.to_text()?)),
        (None, None, None) => return Ok(Fact::Unset),
    };
    Ok(profile_type(profile)?.map(|kind| match kind.as_str() {
        "localhost" => profile.str("localhostProfile").unwrap_or_default().into(),
        "runtimedefault" => "runtime/default".into(),
        _ => kind,
    }))
}

fn limits(workload: &mut Workload, pod: &Pod<'_>, container: &Node) -> Result<()> {
    let limit = |key| -> Result<Fact<f64>> {
        let path = format!("resources.limits.{key}");
        Ok(container
            .fact(&path, quantity)?
            .if_positive()
            .or(pod.spec.fact(&path, quantity)?.if_positive()))
    };
    let request = |key| {
        container
            .fact(&format!("resources.requests.{key}"), quantity)
            .map(|fact| fact.value().copied().unwrap_or(0.0))
    };
    (workload.memory, workload.cpus) = (limit("memory")?, limit("cpu")?);
    workload.reserved = (request("memory")?, request("cpu")?);
    workload.pids =
        Fact::Unknown("it is the kubelet's `podPidsLimit`".into(), container.place.clone());
    Ok(())
}

fn mounts(workload: &mut Workload, pod: &Pod<'_>, container: &Node) -> Result<()> {
    let volumes =
        pod.spec.list("volumes")?.iter().filter_map(|volume| Some((volume.str("name")?, volume)));
    let volumes: std::collections::HashMap<_, _> = volumes.collect();
    for mount in container.list("volumeMounts")? {
        let volume = mount.str("name").and_then(|name| volumes.get(name));
        let host_path: Option<Text> =
            volume.map(|volume| volume.text("hostPath.path")).transpose()?.flatten();
        let below = mount.str("subPath").map(|below| format!("/{below}")).unwrap_or_default();
        let source = host_path
            .as_ref()
            .map_or(MountSource::Private, |path| MountSource::Host(format!("{}{below}", &**path)));
        let place = host_path.as_ref().map_or(&mount.place, |path| &path.place);
        workload.mount(
            source,
            mount.str("mountPath").unwrap_or_default(),
            mount.is_true("readOnly")?,
            place,
        );
    }
    Ok(())
}
