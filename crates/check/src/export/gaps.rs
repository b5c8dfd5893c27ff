//! What each form needs, and what it cannot express of a plan.

use bulkhead_plan::network::Unlisted;
use bulkhead_plan::{Tier, WorkspaceMode};

use super::{PROFILE_FILE, Sandbox, Target};

pub(super) fn of(target: Target, sandbox: &Sandbox<'_>) -> Vec<String> {
    let (needs, gaps) = match target {
        Target::Seccomp => (Vec::new(), vec![SECCOMP.into()]),
        Target::Apparmor => {
            (vec!["loading with `apparmor_parser --replace`".into()], vec![APPARMOR.into()])
        }
        _ => (
            needs(target, sandbox),
            [common(target, sandbox), network(target, sandbox), limits(target, sandbox)].concat(),
        ),
    };
    let needs = needs.iter().map(|need| format!("needs {need}"));
    needs.chain(gaps.iter().map(|gap| format!("not expressed: {gap}"))).collect()
}

const SECCOMP: &str = "all but system calls. A refused personality or kind of socket fails \
    with ENOSYS, and set-id bits are not refused";
const APPARMOR: &str = "the user, the limits, hidden files and which hosts may be reached";

fn those<const N: usize>(candidates: [(bool, &str); N]) -> Vec<String> {
    candidates
        .into_iter()
        .filter(|(applies, _)| *applies)
        .map(|(_, text)| text.to_owned())
        .collect()
}

fn needs(target: Target, sandbox: &Sandbox<'_>) -> Vec<String> {
    let (is_pod, plan) = (target == Target::Pod, sandbox.plan);
    let lacks_image = sandbox.gateway().is_some() && sandbox.gateway_image.is_none();
    those([
        (
            target == Target::Compose,
            &format!("{PROFILE_FILE} beside it, from `bulkhead export seccomp` or `--out`"),
        ),
        (
            is_pod,
            &format!(
                "{PROFILE_FILE} in /var/lib/kubelet/seccomp on the nodes, from `bulkhead export seccomp` or `--out`"
            ),
        ),
        (is_pod, "a network plugin that enforces NetworkPolicy"),
        (
            is_pod && lacks_image,
            "an image with `bulkhead` on its path; name it with `--gateway-image`",
        ),
        (
            is_pod && !sandbox.passed.is_empty(),
            &format!("the passed variables in a Secret named {}", sandbox.name()),
        ),
        (
            target == Target::Oci && sandbox.rootfs.is_none(),
            "an empty folder `rootfs` beside it, which `--out` makes",
        ),
        (target == Target::Oci && plan.tier == Tier::Gvisor, "runsc as its runtime"),
        (
            !is_pod && !sandbox.binds().is_empty(),
            "the workspace and the mounts to be usable by uid 1000",
        ),
        (
            !is_pod && sandbox.binds().iter().any(|bind| !bind.read_only),
            "a place outside the writable mounts, where the sandbox cannot change it",
        ),
        (sandbox.apparmor().is_some(), "the profile of `bulkhead export apparmor` to be loaded"),
    ])
}

fn common(target: Target, sandbox: &Sandbox<'_>) -> Vec<String> {
    let (is_pod, plan) = (target == Target::Pod, sandbox.plan);
    let mode = plan.workspace.as_ref().map(|workspace| workspace.mode);
    those([
        (true, "Landlock, a user namespace and the host's toolchains"),
        (!plan.gpu.is_empty(), "the GPU"),
        (plan.workdir.is_some(), "the chosen working directory"),
        (!plan.tools.is_empty(), "granted tools, so `bulkhead code` starts no sibling"),
        (
            !is_pod && mode == Some(WorkspaceMode::ReadWrite),
            "the protection of the workspace's git hooks and configuration",
        ),
        (
            !is_pod && mode == Some(WorkspaceMode::Review),
            "the review layer, so the workspace is read-only",
        ),
        (
            !is_pod && !plan.hide.is_empty(),
            &format!("hidden files, so {} can be read", plan.hide.join(", ")),
        ),
        (
            is_pod && !sandbox.binds().is_empty(),
            "host folders, which `restricted` forbids; the pod starts in its empty home",
        ),
        (
            target == Target::Oci && !sandbox.passed.is_empty(),
            "passed variables, whose values are not written out",
        ),
    ])
}

fn network(target: Target, sandbox: &Sandbox<'_>) -> Vec<String> {
    let network = &sandbox.plan.network;
    let (has_gateway, is_oci) = (sandbox.gateway().is_some(), target == Target::Oci);
    those([
        (has_gateway && is_oci, "allowed hosts, so it has no network"),
        (
            has_gateway && !is_oci,
            "transparent egress; a client that ignores HTTPS_PROXY reaches nothing",
        ),
        (!network.secrets.is_empty(), "secrets, so their variables are not set"),
        (!network.logins.is_empty(), "logins, so their cookies are not sent"),
        (
            !network.rules.is_empty() || !network.private.is_empty(),
            "request rules and private hosts, so those hosts are refused",
        ),
        (network.inspect_all, "inspection of TLS"),
        (network.unlisted != Unlisted::Refuse, "any answer but a refusal for hosts without a rule"),
        (!network.ca.is_empty(), "further certificate authorities"),
        (
            !network.publish.is_empty() || !network.host_ports.is_empty(),
            "published ports and host ports",
        ),
    ])
}

fn limits(target: Target, sandbox: &Sandbox<'_>) -> Vec<String> {
    let (is_pod, limits) = (target == Target::Pod, &sandbox.plan.limits);
    those([
        (
            is_pod && limits.pids.is_some(),
            "the limit on processes, which is the kubelet's `podPidsLimit`",
        ),
        (is_pod, "the CPU weight"),
        (!is_pod && limits.timeout.is_some(), "the timeout"),
        (limits.io_read.is_some() || limits.io_write.is_some(), "limits on disk traffic"),
        (true, "one size for all scratch folders together; each has the whole of it"),
        (target != Target::Oci && !limits.reveal, "hiding the limits"),
    ])
}
