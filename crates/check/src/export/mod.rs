//! Bulkhead's hardening in the forms that other runtimes take, from a plan and the jail's table of
//! system calls. What a form cannot grant is left out, and what it cannot enforce is listed.

mod apparmor;
mod compose;
mod gaps;
mod oci;
mod pod;
pub(crate) mod seccomp;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use bulkhead_plan::text::Printable;
use bulkhead_plan::{Access, Layer, Plan, Tier, WorkspaceMode};
use serde_json::Value;

use crate::rules::docker_socket;
use crate::tree::render;

pub(crate) const PROFILE_FILE: &str = "bulkhead-seccomp.json";
const APPARMOR_PROFILE: &str = "bulkhead";
const HOME: &str = "/home/user";
const SCRATCH: [&str; 4] = ["/tmp", "/var/tmp", "/run", HOME];
const PROXY_PORT: u16 = 3128;
const GATEWAY_MEMORY_MIB: u64 = 128;

/// A form to export.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// A seccomp profile for Docker, Podman, Kubernetes and runc.
    Seccomp,
    /// An AppArmor profile.
    Apparmor,
    /// A Compose file.
    Compose,
    /// Kubernetes objects.
    Pod,
    /// An OCI bundle's `config.json`.
    Oci,
}

/// A plan, and what a container needs besides.
#[derive(Clone, Debug)]
pub struct Sandbox<'a> {
    /// What it is granted.
    pub plan: &'a Plan,
    /// The variables of the plan whose values are the caller's. Those are never written out.
    pub passed: &'a BTreeSet<String>,
    /// The caller's home, which is not granted by accident.
    pub home: Option<&'a Path>,
    /// The image of a Compose service or a pod.
    pub image: &'a str,
    /// An image with `bulkhead` on its path.
    pub gateway_image: Option<&'a str>,
    /// This program, which a Compose file mounts where there is no such image.
    pub program: &'a Path,
    /// A bundle's root. Without one, the host's system folders are mounted on an empty one.
    pub rootfs: Option<&'a Path>,
    /// What it runs. Empty is the image's own command, or a shell.
    pub command: &'a [String],
}

/// The result of an export.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Export {
    /// Names and contents. The first is the form itself, and the others are what it refers to.
    pub files: Vec<(&'static str, String)>,
    /// What the form cannot express, and what it needs. Safe to print.
    pub notes: Vec<String>,
}

/// Writes the form, or says which part of the plan rules it out.
pub fn export(target: Target, sandbox: &Sandbox<'_>) -> Result<Export, String> {
    let plan = sandbox.plan;
    if matches!(plan.tier, Tier::Microvm | Tier::Process) {
        return Err(format!(
            "the {} tier cannot be exported; use `native` or `gvisor`",
            plan.tier.name()
        ));
    }
    if plan.require.contains(&Layer::Landlock) {
        return Err("the policy requires Landlock, which no exported form has".into());
    }
    if matches!(target, Target::Compose | Target::Oci) {
        refuse_wide_grants(sandbox)?;
    }
    let notes: Vec<_> =
        gaps::of(target, sandbox).iter().map(|note| Printable(note).to_string()).collect();
    let profile = (PROFILE_FILE, seccomp::text(plan.tracing));
    let files = match target {
        Target::Seccomp => vec![profile],
        Target::Apparmor => vec![("bulkhead.apparmor", apparmor::profile(sandbox))],
        Target::Compose => {
            vec![("compose.yaml", yaml(&notes, vec![compose::file(sandbox)])), profile]
        }
        Target::Pod => vec![("pod.yaml", yaml(&notes, pod::objects(sandbox))), profile],
        Target::Oci => vec![(
            "config.json",
            render::spread(&oci::config(sandbox).into(), true, "  ").join("\n") + "\n",
        )],
    };
    Ok(Export { files, notes })
}

/// A jail refuses these when it starts, and no other runtime will.
fn refuse_wide_grants(sandbox: &Sandbox<'_>) -> Result<(), String> {
    let is_broad = |path: &Path| {
        path.parent().is_none() || sandbox.home.is_some_and(|home| home.starts_with(path))
    };
    if let Some(workspace) =
        sandbox.plan.workspace.as_ref().filter(|own| !own.allow_broad && is_broad(&own.path))
    {
        let path = text(&workspace.path);
        return Err(format!(
            "the workspace {} holds your whole home; name another with --workspace, or add --allow-broad-workspace",
            Printable(&path)
        ));
    }
    match sandbox.binds().iter().find(|bind| docker_socket::names_a_socket(&bind.source)) {
        Some(bind) => Err(format!(
            "cannot grant {}: it is a container engine's socket",
            Printable(&bind.source)
        )),
        None => Ok(()),
    }
}

fn yaml(notes: &[String], documents: Vec<Value>) -> String {
    let documents: Vec<_> = documents
        .into_iter()
        .map(|own| render::block(&without_nulls(own).into()).join("\n") + "\n")
        .collect();
    notes.iter().map(|note| format!("# {note}\n")).collect::<String>() + &documents.join("---\n")
}

/// Lets a form be written as one literal, with `null` for what a plan does not need.
fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(map) => map
            .into_iter()
            .filter(|(_, own)| !own.is_null())
            .map(|(key, own)| (key, without_nulls(own)))
            .collect(),
        Value::Array(items) => {
            items.into_iter().filter(|own| !own.is_null()).map(without_nulls).collect()
        }
        other => other,
    }
}

fn unless_empty<T>(items: impl IntoIterator<Item = T>) -> Option<Vec<T>> {
    Some(Vec::from_iter(items)).filter(|items| !items.is_empty())
}

/// A host path that is shown inside.
struct Bind {
    source: String,
    target: String,
    read_only: bool,
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

impl Sandbox<'_> {
    /// A DNS label, with room for a suffix.
    fn name(&self) -> String {
        let name = self
            .plan
            .name
            .as_deref()
            .unwrap_or("agent")
            .to_ascii_lowercase()
            .replace(['.', '_'], "-");
        let prefix = if name.starts_with(|c: char| c.is_ascii_digit()) { "agent-" } else { "" };
        format!("{prefix}{name}").chars().take(50).collect::<String>().trim_end_matches('-').into()
    }

    fn working_folder(&self) -> String {
        self.plan.workspace.as_ref().map_or(HOME.into(), |workspace| text(&workspace.path))
    }

    /// Parents first. The policy in force is covered, as it is in a jail.
    fn binds(&self) -> Vec<Bind> {
        let workspace = self
            .plan
            .workspace
            .iter()
            .map(|own| (&own.path, &own.path, own.mode != WorkspaceMode::ReadWrite));
        let mounts = self
            .plan
            .mounts
            .iter()
            .map(|own| (&own.source, &own.target, own.access == Access::ReadOnly));
        let mut binds = Vec::new();
        for (source, target, read_only) in workspace.chain(mounts) {
            binds.push(Bind { source: text(source), target: text(target), read_only });
            let policies =
                self.plan.policy_files.iter().filter_map(|file| file.strip_prefix(source).ok());
            let covered =
                policies.map(|below| target.join(below).components().collect::<PathBuf>());
            binds.extend(covered.map(|path| Bind {
                source: "/dev/null".into(),
                target: text(&path),
                read_only: true,
            }));
        }
        // Of two at one place, the later stays.
        let by_target: BTreeMap<_, _> =
            binds.into_iter().map(|bind| (bind.target.clone(), bind)).collect();
        by_target.into_values().collect()
    }

    /// The folders that get a tmpfs.
    fn scratch(&self) -> Vec<&'static str> {
        let binds = self.binds();
        SCRATCH
            .into_iter()
            .filter(|folder| !binds.iter().any(|bind| bind.target == *folder))
            .collect()
    }

    /// The variables whose values are written out.
    fn variables(&self) -> BTreeMap<String, String> {
        let fixed = self.plan.env.iter().filter(|(name, _)| !self.passed.contains(*name));
        let fixed = fixed.map(|(name, value)| (name.clone(), value.to_string_lossy().into_owned()));
        let home = (!self.passed.contains("HOME")).then(|| ("HOME".into(), HOME.into()));
        home.into_iter().chain(fixed).collect()
    }

    /// The arguments of `bulkhead`, if the sandbox may reach anything.
    fn gateway(&self) -> Option<Vec<String>> {
        let network = &self.plan.network;

        let allowed = unless_empty(network.allow.iter().map(ToString::to_string))?;
        // A proxy that does not open TLS cannot hold a host to its request rules, or tell what
        // came from a private one.
        let denied = network
            .deny
            .iter()
            .chain(network.rules.iter().map(|rule| &rule.host))
            .chain(&network.private);
        let mut words =
            vec!["proxy".into(), format!("--listen=0.0.0.0:{PROXY_PORT}"), "--no-policy".into()];
        words.extend(allowed.iter().map(|rule| format!("--allow={rule}")));
        words.extend(denied.map(|rule| format!("--deny={rule}")));
        words.extend(
            network
                .resolve
                .iter()
                .map(|pin| format!("--resolve={}:{}={}", pin.host, pin.port, pin.address)),
        );
        Some(words)
    }

    fn apparmor(&self) -> Option<&'static str> {
        self.plan.require.contains(&Layer::Apparmor).then_some(APPARMOR_PROFILE)
    }
}

/// What makes ordinary clients use the gateway at `host`.
fn proxy_variables(host: &str) -> Vec<(String, String)> {
    let url = format!("http://{host}:{PROXY_PORT}");
    let pairs =
        [("HTTP_PROXY", &*url), ("HTTPS_PROXY", &url), ("NO_PROXY", "localhost,127.0.0.1,::1")];
    let both_cases = pairs.into_iter().flat_map(|(name, value)| {
        [(name.to_owned(), value.to_owned()), (name.to_lowercase(), value.to_owned())]
    });
    both_cases.chain([("NODE_USE_ENV_PROXY".into(), "1".into())]).collect()
}
