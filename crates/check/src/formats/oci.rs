//! An OCI bundle's `config.json`. Nothing has a default here: what is not set is not done.

use super::engine;
use crate::error::Result;
use crate::seccomp::Profile;
use crate::text::Text;
use crate::tree::{Node, Step};
use crate::units::{boolean, number};
use crate::waiver::Waiver;
use crate::workload::{
    Capabilities, Egress, Fact, Format, MountSource, Seccomp, User, Variable, Workload,
};

pub(crate) const CAPABILITY_SETS: [&str; 5] =
    ["bounding", "effective", "permitted", "inheritable", "ambient"];
const NAMESPACES: [(&str, &str); 5] =
    [("network", "network"), ("PID", "pid"), ("IPC", "ipc"), ("UTS", "uts"), ("mount", "mount")];

pub(super) fn read(config: &Node) -> Result<Workload> {
    let mut config = config.clone();
    config.fold_keys(&["annotations", "sysctl", "unified"])?;
    let mut workload = Workload::new(Format::Oci, "bundle".into(), &config.place);
    workload.home.path = vec![Step::Index(0)];
    let uid = config.fact("process.user.uid", number)?.or(Fact::Is(0.0, config.place.clone()));
    workload.user = uid.map(|uid| User::of_id(uid as i64));
    workload.no_new_privileges = config.fact("process.nonewprivileges", boolean)?;
    workload.read_only = config.fact("root.readonly", boolean)?;
    workload.apparmor =
        config.text("process.apparmorprofile")?.map_or(Fact::Unset, |name| engine::name(&name));
    if let Some(profile) = config.find("linux.seccomp")? {
        workload.seccomp = Fact::Is(
            Seccomp::Profile(Profile::read(profile)?.into(), false),
            profile.place.clone(),
        );
    }
    workload.variables =
        config.texts("process.env")?.iter().filter_map(Variable::assigned).collect();
    workload.command = config.texts("process.args")?;
    workload.waivers = Waiver::under(&config, "annotations")?;
    capabilities(&mut workload, &config)?;
    namespaces(&mut workload, &config)?;
    limits(&mut workload, &config)?;
    mounts(&mut workload, &config)?;
    Ok(workload)
}

fn capabilities(workload: &mut Workload, config: &Node) -> Result<()> {
    let mut held = Vec::new();
    match config.find("process.capabilities")? {
        Some(sets) => CAPABILITY_SETS
            .iter()
            .try_for_each(|set| sets.texts(set).map(|names| held.extend(names)))?,
        None => workload.doubt(
            "cap-drop",
            "without `process.capabilities`, the runtime decides".into(),
            &config.place,
        ),
    }
    workload.capabilities = Capabilities::exactly(&held, &config.place);
    let any_device = |rule: &&Node| {
        rule.str("allow") == Some("true")
            && rule.get("major").is_none()
            && rule.str("access") != Some("m")
    };
    if let Some(rule) = config.list("linux.resources.devices")?.iter().find(any_device) {
        workload.privileged =
            Fact::Is(workload.capabilities.may_hold("SYS_ADMIN"), rule.place.clone());
    }
    Ok(())
}

fn namespaces(workload: &mut Workload, config: &Node) -> Result<()> {
    let listed = config.list("linux.namespaces")?;
    let place = config.get("linux.namespaces").map_or(&config.place, |node| &node.place);
    let find = |kind: &str| {
        listed
            .iter()
            .find(|entry| entry.str("type").is_some_and(|own| own.eq_ignore_ascii_case(kind)))
    };
    for (name, kind) in NAMESPACES {
        let shared = match find(kind)
            .map(|entry| (entry.str("path").unwrap_or_default(), &entry.place))
        {
            None => Fact::Is(true, place.clone()),
            Some(("", place)) => Fact::Is(false, place.clone()),
            Some((path, place)) if path.starts_with("/proc/1/") => Fact::Is(true, place.clone()),
            Some((_, place)) => Fact::Unknown("it joins one that exists".into(), place.clone()),
        };
        if kind == "network" {
            workload.egress = shared.clone().map(|_| {
                Egress::Restricted("its network namespace is new, with no route out".into())
            });
        }
        workload.namespaces.push((name, shared));
    }
    let hooks = ["hooks.prestart", "hooks.createruntime", "hooks.poststart", "linux.netdevices"]
        .map(|path| config.get(path));
    if let Some(hook) = hooks.into_iter().flatten().find(|node| node.children().next().is_some()) {
        workload.doubt("egress", "a hook or a device may connect its network".into(), &hook.place);
    }
    let maps = config.list("linux.uidmappings")?;
    let maps_root = |map: &Node| map.str("hostid").is_none_or(|id| id == "0");
    workload.remapped = find("user").is_some() && !maps.is_empty() && !maps.iter().any(maps_root);
    for map in maps.iter().filter(|map| maps_root(map) && find("user").is_some()) {
        if let Fact::Is(User::Id(id), _) = workload.user
            && map.str("containerid").unwrap_or("0") == id.to_string()
        {
            workload.user = Fact::Is(User::Id(0), map.place.clone());
        }
    }
    Ok(())
}

fn limits(workload: &mut Workload, config: &Node) -> Result<()> {
    let amount = |path| config.fact(&format!("linux.resources.{path}"), number);
    let unified = config.get("linux.resources.unified").and_then(Node::as_map);
    // A cgroup v2 file's value is written last.
    let with_file = |name: &str, typed: Fact<f64>| match unified.and_then(|files| files.get(name)) {
        None => typed,
        Some(node) => {
            let mut words =
                node.as_str().unwrap_or_default().split(' ').map(|word| word.parse::<f64>().ok());
            let (amount, period) = (words.next().flatten(), words.next().flatten());
            let scale = if name == "cpu.max" { period.unwrap_or(100_000.0) } else { 1.0 };
            amount.map_or(Fact::Unset, |amount| Fact::Is(amount / scale, node.place.clone()))
        }
    };
    workload.memory = with_file("memory.max", amount("memory.limit")?.if_positive());
    workload.cpus =
        with_file("cpu.max", engine::cores(amount("cpu.quota")?, &amount("cpu.period")?));
    workload.pids = with_file("pids.max", amount("pids.limit")?.if_positive());
    workload.reserved.0 = amount("memory.reservation")?.value().copied().unwrap_or(0.0);
    Ok(())
}

fn mounts(workload: &mut Workload, config: &Node) -> Result<()> {
    let folder = std::path::Path::new(&*config.place.file).parent().unwrap_or(".".as_ref());
    let host = |path: &str| MountSource::Host(crate::paths::on_host(path, folder));
    if let Some(root) =
        config.text("root.path")?.filter(|path| crate::paths::canonical(path) == "/")
    {
        workload.mount(host("/"), "/", workload.read_only.is_true(), &root.place);
    }
    for mount in config.list("mounts")? {
        let options = mount.texts("options")?;
        let has = |names: &[&str]| options.iter().any(|option: &Text| names.contains(&&**option));
        let binds = mount.str("type") == Some("bind") || has(&["bind", "rbind"]);
        let source = if binds {
            host(mount.str("source").unwrap_or_default())
        } else {
            MountSource::Private
        };
        let last_mode = options.iter().rfind(|option| matches!(&***option, "ro" | "rro" | "rw"));
        let read_only = last_mode.is_some_and(|mode| &**mode != "rw");
        workload.mount(
            source,
            mount.str("destination").unwrap_or_default(),
            read_only,
            &mount.place,
        );
    }
    for device in config.list("linux.devices")? {
        device.text("path")?.inspect(|path| engine::device(workload, path));
    }
    Ok(())
}
