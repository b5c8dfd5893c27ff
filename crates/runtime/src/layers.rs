//! Which protections a sandbox gets on this host, against those that its plan demands.

use std::collections::BTreeMap;

use bulkhead_jail::apparmor::is_enabled;
use bulkhead_jail::{Enforcement, Jail};
use bulkhead_plan::report::LayerState;
use bulkhead_plan::{Layer, Plan, Tier};

use crate::error::{Error, Result};

/// The state of each layer. Refuses a plan that requires one which is not enforced in full.
pub fn settle(
    plan: &Plan,
    jail: &Jail,
    warnings: &mut Vec<String>,
) -> Result<BTreeMap<Layer, LayerState>> {
    let limits = jail.limits();
    let state = |layer| match layer {
        Layer::Namespaces if plan.tier == Tier::Process => LayerState::Unavailable,
        // Init does not serve requests without these.
        Layer::Namespaces | Layer::Seccomp | Layer::Capabilities | Layer::NoNewPrivs => {
            LayerState::Enforced
        }
        Layer::Landlock if jail.landlock().is_some() => LayerState::Enforced,
        Layer::Apparmor if jail.apparmor().is_some() => LayerState::Enforced,
        Layer::Cgroups => of_cgroups(&limits),
        _ => LayerState::Unavailable,
    };
    if let Some(layer) = plan.require.iter().find(|it| state(**it) != LayerState::Enforced) {
        return Err(Error::Refused(format!(
            "the policy requires {}, which cannot be enforced here; {}",
            layer.name(),
            match (layer, plan.tier) {
                (Layer::Landlock, Tier::Gvisor) => "gVisor has none, so use another tier",
                _ => fix(*layer),
            }
        )));
    }
    let has_guest = matches!(plan.tier, Tier::Gvisor | Tier::Microvm);
    if has_guest && limits.v1 && plan.limits.io_write.is_some() {
        return Err(Error::Refused(format!(
            "the {} tier cannot enforce --io-write on cgroup v1, which limits only direct writes; \
             use a host with cgroup v2",
            plan.tier.name()
        )));
    }
    if !limits.missing.is_empty() {
        warnings.push(format!(
            "default limits are not enforced: there is no writable cgroup for {}; {}",
            limits.missing_names(),
            Enforcement::FIX
        ));
    }
    Ok(Layer::ALL.iter().map(|layer| (*layer, state(*layer))).collect())
}

pub fn of_cgroups(limits: &Enforcement) -> LayerState {
    match (limits.enforced.is_empty(), limits.missing.is_empty()) {
        (true, _) => LayerState::Unavailable,
        (false, false) => LayerState::Partial,
        (false, true) => LayerState::Enforced,
    }
}

/// What a user does to get a layer that may be missing.
pub fn fix(layer: Layer) -> &'static str {
    match layer {
        Layer::Landlock => "use Linux 5.19 or later, with `landlock` in the `lsm=` boot argument",
        Layer::Cgroups => Enforcement::FIX,
        Layer::Apparmor if is_enabled() => {
            "as root, run `bulkhead setup apparmor`; it confines the native and process tiers"
        }
        Layer::Apparmor => "use a host with AppArmor, such as Debian or Ubuntu",
        _ => "use another tier than `process`",
    }
}
