//! One merged Compose service as a workload.

use std::collections::HashSet;
use std::path::Path;

use super::Project;
use super::normalise::DEFAULT_CONTEXT;
use crate::error::Result;
use crate::files::Files;
use crate::formats::{dockerfile, engine};
use crate::limits::CHAIN;
use crate::source::Source;
use crate::text::{Text, quote};
use crate::tree::Node;
use crate::units::{boolean, docker_bytes, number};
use crate::waiver::Waiver;
use crate::workload::{
    Capabilities, Egress, Fact, Format, MountSource, Scope, User, Variable, Workload,
};

const NAMESPACES: [(&str, &str); 6] = [
    ("network", "network_mode"),
    ("PID", "pid"),
    ("IPC", "ipc"),
    ("UTS", "uts"),
    ("cgroup", "cgroup"),
    ("user", "userns_mode"),
];

pub(super) fn is_whole(service: &Node) -> bool {
    ["image", "build", "provider"].iter().any(|key| service.get(key).is_some())
}

/// Stands for the services of an `include` that cannot be read from here.
pub(super) fn unseen(path: &Text) -> Workload {
    let mut workload = Workload::new(Format::Compose, "included services".into(), &path.place);
    workload.scope = Scope::Unseen;
    workload
}

pub(super) fn read(
    project: &Project,
    name: &str,
    service: &Node,
    files: &Files,
) -> Result<Workload> {
    let (place, home) = project.homes.get(name).cloned().unwrap_or_default();
    let mut workload = Workload::new(Format::Compose, format!("service {name}"), &place);
    workload.user = service.text("user")?.map_or(Fact::Unset, |user| User::read(&user));
    if let Some(build) = service.get("build") {
        self::build(&mut workload, build, files)?;
    }
    workload.capabilities =
        Capabilities::new(&service.texts("cap_add")?, &service.texts("cap_drop")?);
    workload.read_only = service.fact("read_only", boolean)?;
    workload.privileged = service.fact("privileged", boolean)?;
    for hook in service.list("post_start")?.iter().chain(service.list("pre_stop")?) {
        if hook.is_true("privileged")? {
            workload.privileged = hook.fact("privileged", boolean)?;
        }
    }
    for option in service.texts("security_opt")? {
        engine::security_option(&mut workload, &option, &home.folder, files)?;
    }
    for (namespace, key) in NAMESPACES {
        let mode = owner(project, service, key)?.text(key)?;
        workload.namespaces.extend(mode.map(|mode| (namespace, engine::is_host(&mode))));
    }
    workload.egress = egress(project, owner(project, service, "network_mode")?)?;
    workload.runtime = service.text("runtime")?.map_or(Fact::Unset, |name| engine::name(&name));
    workload.waivers =
        [Waiver::under(service, "labels")?, Waiver::under(service, "annotations")?].concat();
    workload.home = home;
    limits(&mut workload, service)?;
    mounts(&mut workload, project, service)?;
    values(&mut workload, service, files)?;
    Ok(workload)
}

fn build(workload: &mut Workload, build: &Node, files: &Files) -> Result<()> {
    let arguments = variables(build, "args")?;
    if workload.user.is_unset() {
        let context = Path::new(build.str("context").or(build.str(DEFAULT_CONTEXT)).unwrap_or("."));
        let target = build.str("target");
        workload.user = match build.text("dockerfile_inline")? {
            Some(text) => {
                let user = dockerfile::user(
                    &Source::new(&text.place.file, None, text.to_string()),
                    target,
                    &arguments,
                );
                user.value().map_or(Fact::Unset, |user| Fact::Is(user.clone(), text.place))
            }
            None => dockerfile::user_in(
                &context.join(build.str("dockerfile").unwrap_or("Dockerfile")),
                target,
                &arguments,
                files,
            ),
        };
    }
    workload.variables.extend(arguments);
    Ok(())
}

/// The service whose namespace this one ends up in, by way of `service:NAME`.
fn owner<'a>(project: &'a Project, mut service: &'a Node, key: &str) -> Result<&'a Node> {
    for _ in 0..CHAIN {
        let Some(name) = service.str(key).and_then(|mode| mode.strip_prefix("service:")) else {
            return Ok(service);
        };
        match project.defined("services", name) {
            Some(other) => service = other,
            None => return Ok(service),
        }
    }
    Err(service
        .place
        .error(format!("`{key}` goes in a circle, or through more than {CHAIN} services")))
}

fn egress(project: &Project, service: &Node) -> Result<Fact<Egress>> {
    if let Some(mode) = service.text("network_mode")?.filter(|mode| !mode.is_empty()) {
        return Ok(engine::network(&mode));
    }
    let mut names: Vec<_> =
        service.entries("networks")?.map(|(name, node)| Text::new(name, &node.place)).collect();
    if names.is_empty() {
        names.push(Text::new("default", &service.place));
    }
    let reach = |name: &Text| {
        let network = project.defined("networks", name);
        if network.is_none() && &**name != "default" || network.is_some_and(is_external) {
            let why = format!("the network {} is defined elsewhere", quote(name));
            return Ok(Fact::Unknown(why, name.place.clone()));
        }
        let internal =
            network.map_or(Ok(Fact::Unset), |network| network.fact("internal", boolean))?;
        Ok(internal.or(Fact::Is(false, name.place.clone())).map(|internal| match internal {
            true => Egress::Restricted("it is only on internal networks".into()),
            false => Egress::Open(format!("the network {} reaches every host", quote(name))),
        }))
    };
    Ok(engine::widest(names.iter().map(reach).collect::<Result<Vec<_>>>()?))
}

fn is_external(definition: &Node) -> bool {
    definition.get("external").is_some_and(|value| value.as_str().map(boolean) != Some(Ok(false)))
}

fn limits(workload: &mut Workload, service: &Node) -> Result<()> {
    workload.home.deploys = service.find("deploy.resources.limits")?.is_some();
    let either = |short: &str, long: &str, parse| -> Result<Fact<f64>> {
        let path = format!("deploy.resources.limits.{long}");
        let (own, deployed) =
            (service.fact(short, parse)?.if_positive(), service.fact(&path, parse)?.if_positive());
        match (&own, deployed.value()) {
            (Fact::Is(own, place), Some(deployed)) if own != deployed => Err(place
                .error(format!("`{short}` and `{path}` differ, which Compose refuses; keep one"))),
            _ => Ok(deployed.or(own)),
        }
    };
    let quota = engine::cores(
        service.fact("cpu_quota", microseconds)?,
        &service.fact("cpu_period", microseconds)?,
    );
    workload.memory = either("mem_limit", "memory", docker_bytes)?;
    workload.cpus = either("cpus", "cpus", number)?.or(quota);
    workload.pids = either("pids_limit", "pids", number)?;
    let amount = |path, parse| {
        service.fact::<f64>(path, parse).map(|fact| fact.value().copied().unwrap_or(0.0))
    };
    let memory = amount("mem_reservation", docker_bytes)?
        .max(amount("deploy.resources.reservations.memory", docker_bytes)?);
    workload.reserved = (memory, amount("deploy.resources.reservations.cpus", number)?);
    Ok(())
}

/// A number, or a duration such as `50ms`.
fn microseconds(text: &str) -> Result<f64, String> {
    let units = [("us", 1.0), ("ms", 1e3), ("s", 1e6), ("", 1.0)];
    let (digits, scale) = units
        .iter()
        .find_map(|(unit, scale)| Some((text.strip_suffix(unit)?, *scale)))
        .unwrap_or((text, 1.0));
    Ok(number(digits)? * scale)
}

fn mounts(workload: &mut Workload, project: &Project, service: &Node) -> Result<()> {
    let (mut lenders, mut seen) = (vec![service], HashSet::new());
    while let Some(lender) = lenders.pop() {
        project.budget.spend(lender.weight(), &lender.place)?;
        for (target, volume) in lender.entries("volumes")? {
            workload.mount(
                volume_source(project, volume),
                target,
                volume.is_true("read_only")?,
                &volume.place,
            );
        }
        for from in lender.texts("volumes_from")? {
            let name = from.split(':').next().unwrap_or_default();
            match project.defined("services", name) {
                Some(other) => lenders.extend(seen.insert(name.to_owned()).then_some(other)),
                None => engine::foreign_volumes(workload, &from),
            }
        }
    }
    for section in ["secrets", "configs"] {
        for item in service.list(section)? {
            let name = item.as_str().or(item.str("source")).unwrap_or_default();
            if let Some(path) = project.defined(section, name).and_then(|entry| entry.str("file")) {
                let source = MountSource::Host(crate::paths::on_host(path, Path::new("")));
                workload.mount(source, &format!("/run/{section}/{name}"), true, &item.place);
            }
        }
    }
    if let Fact::Is(true, place) = service.fact("use_api_socket", boolean)? {
        let socket = "/var/run/docker.sock";
        workload.mount(MountSource::Host(socket.into()), socket, false, &place);
    }
    for (_, device) in service.entries("devices")? {
        engine::device(workload, &device.to_text()?);
    }
    service.texts("tmpfs")?.iter().for_each(|spec| engine::tmpfs(workload, spec));
    Ok(())
}

fn volume_source(project: &Project, volume: &Node) -> MountSource {
    let name = volume.str("volume").unwrap_or_default();
    let definition = project.defined("volumes", name);
    let device = definition.and_then(|own| own.str("driver_opts.device"));
    let binds = definition
        .and_then(|own| own.str("driver_opts.o"))
        .is_some_and(|options| options.contains("bind"));
    match (volume.str("bind"), device) {
        (Some(path), _) => MountSource::Host(path.into()),
        (_, Some(path)) if binds || path.starts_with("/dev/") => MountSource::Host(path.into()),
        _ if definition.is_some_and(is_external) => {
            MountSource::Unknown(format!("the volume {} is defined elsewhere", quote(name)))
        }
        _ => MountSource::Private,
    }
}

fn values(workload: &mut Workload, service: &Node, files: &Files) -> Result<()> {
    for path in service.texts("env_file")? {
        engine::env_file(workload, Path::new(&*path), &path.place, files);
    }
    let own = variables(service, "environment")?;
    let names: HashSet<_> = own.iter().map(|variable| &variable.name).collect();
    workload.variables.retain(|variable| !variable.set_apart || !names.contains(&variable.name));
    workload.variables.extend(own);
    let words = ["entrypoint", "command"].into_iter().flat_map(|key| service.one_or_more(key));
    workload.command = words.map(Node::to_text).collect::<Result<_>>()?;
    Ok(())
}

fn variables(node: &Node, key: &str) -> Result<Vec<Variable>> {
    node.entries(key)?.map(|(name, value)| Ok(Variable::new(name, value.to_text()?))).collect()
}
