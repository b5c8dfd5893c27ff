//! The output of `docker inspect` and `podman inspect`, for containers and images.

use std::path::Path;

use super::engine::{self, Volume};
use crate::error::Result;
use crate::files::Files;
use crate::text::Text;
use crate::tree::Node;
use crate::units::{boolean, number};
use crate::waiver::Waiver;
use crate::workload::{Capabilities, Fact, Format, MountSource, Scope, User, Variable, Workload};

const NAMESPACES: [(&str, &str); 5] = [
    ("network", "networkmode"),
    ("PID", "pidmode"),
    ("IPC", "ipcmode"),
    ("UTS", "utsmode"),
    ("user", "usernsmode"),
];

pub(super) fn read(document: &Node, files: &Files) -> Result<Vec<Workload>> {
    let items = document.as_list().unwrap_or(std::slice::from_ref(document));
    items.iter().map(|item| one(item.clone(), files)).collect()
}

fn one(mut item: Node, files: &Files) -> Result<Workload> {
    item.fold_keys(&["labels", "annotations", "networks", "tmpfs", "volumes", "sysctls"])?;
    let tag = item.one_or_more("repotags").first().and_then(Node::as_str);
    let name =
        item.str("name").or(tag).or(item.str("id")).unwrap_or("(unnamed)").trim_start_matches('/');
    let host = item.find("hostconfig")?;
    let kind = if host.is_some() { "container" } else { "image" };
    let mut workload = Workload::new(Format::Inspect, format!("{kind} {name}"), &item.place);
    // The image's user has been filled in, so none is root.
    let user = item.text("config.user")?.unwrap_or_else(|| Text::new("", &item.place));
    workload.user = User::read(&user).or(Fact::Is(User::Id(0), user.place));
    workload.variables = item.texts("config.env")?.iter().filter_map(Variable::assigned).collect();
    let words =
        ["config.entrypoint", "config.cmd"].into_iter().flat_map(|path| item.one_or_more(path));
    workload.command = words.map(Node::to_text).collect::<Result<_>>()?;
    workload.waivers = Waiver::under(&item, "config.labels")?;
    match host {
        Some(host) => container(&mut workload, &item, host, files)?,
        None => workload.scope = Scope::Image,
    }
    Ok(workload)
}

fn container(workload: &mut Workload, item: &Node, host: &Node, files: &Files) -> Result<()> {
    workload.capabilities = match item.as_map().and_then(|map| map.get("boundingcaps")) {
        // Podman spells the set out.
        Some(set) => Capabilities::exactly(&item.texts("boundingcaps")?, &set.place),
        None => Capabilities::new(&host.texts("capadd")?, &host.texts("capdrop")?),
    };
    workload.privileged = host.fact("privileged", boolean)?;
    workload.read_only = host.fact("readonlyrootfs", boolean)?;
    for option in host.texts("securityopt")? {
        engine::security_option(workload, &option, Path::new(""), files)?;
    }
    if let Some(applied) = item.text("apparmorprofile")? {
        workload.apparmor = engine::name(&applied).or(std::mem::take(&mut workload.apparmor));
    }
    for (namespace, key) in NAMESPACES {
        workload.namespaces.extend(host.text(key)?.map(|mode| (namespace, engine::is_host(&mode))));
    }
    let attached =
        item.entries("networksettings.networks")?.map(|(name, node)| Text::new(name, &node.place));
    let attached: Vec<_> = attached.collect();
    let networks =
        if attached.is_empty() { Vec::from_iter(host.text("networkmode")?) } else { attached };
    workload.egress = engine::widest(networks.iter().map(engine::network));
    workload.runtime = item
        .text("ociruntime")?
        .or(host.text("runtime")?)
        .map_or(Fact::Unset, |name| engine::name(&name));
    let quota = engine::cores(host.fact("cpuquota", number)?, &host.fact("cpuperiod", number)?);
    workload.cpus = host.fact("nanocpus", number)?.if_positive().map(|nanos| nanos / 1e9).or(quota);
    workload.memory = host.fact("memory", number)?.if_positive();
    workload.pids = host.fact("pidslimit", number)?.if_positive();
    mounts(workload, item, host)
}

fn mounts(workload: &mut Workload, item: &Node, host: &Node) -> Result<()> {
    let binds = host.texts("binds")?;
    workload
        .mounts
        .extend(binds.iter().map(|spec| Volume::read(spec).mount(Path::new("/"), &spec.place)));
    let mut targets: std::collections::HashSet<_> =
        workload.mounts.iter().map(|own| own.target.clone()).collect();
    for mount in host.list("mounts")?.iter().chain(item.list("mounts")?) {
        let target = mount.str("destination").or(mount.str("target")).unwrap_or_default();
        let device = mount.str("volumeoptions.driverconfig.options.device");
        let path = mount.str("source").filter(|_| mount.str("type") == Some("bind")).or(device);
        if targets.insert(target.into()) {
            let source = path.map_or(MountSource::Private, |path| MountSource::Host(path.into()));
            workload.mount(
                source,
                target,
                mount.is_true("readonly")? || mount.str("rw") == Some("false"),
                &mount.place,
            );
        }
    }
    if item.get("mounts").is_none() {
        host.texts("volumesfrom")?.iter().for_each(|name| engine::foreign_volumes(workload, name));
    }
    for device in host.list("devices")? {
        device.text("pathonhost")?.inspect(|path| engine::device(workload, path));
    }
    Ok(())
}
