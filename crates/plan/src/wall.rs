//! The choices that go with a tier, and which of them fit together.

use serde::{Deserialize, Serialize};

use crate::{Plan, Tier};

/// How a guest's code is run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Accel {
    /// By the processor, through KVM. This is a virtual machine's default.
    Kvm,
    /// By emulation, which is slow and not a security boundary.
    Tcg,
}

/// The program that runs a virtual machine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Hypervisor {
    /// QEMU's microvm machine.
    #[default]
    Qemu,
    /// Firecracker.
    Firecracker,
}

impl Tier {
    /// A rank for how much stands between a command and the host's kernel.
    pub fn strength(self) -> u8 {
        match self {
            Self::Process => 0,
            Self::Native | Self::Wasm => 1,
            Self::Gvisor => 2,
            Self::Microvm => 3,
        }
    }
}

impl Plan {
    /// Whether it asks for a virtual machine that is only emulated.
    pub fn is_emulated(&self) -> bool {
        self.tier == Tier::Microvm && self.accel == Some(Accel::Tcg)
    }

    /// Refuses a tier that is weaker than the rest of the plan expects. The text has the fix.
    pub fn check_tier(&self) -> Result<(), String> {
        let (tier, name) = (self.tier, self.tier.name());
        // Only the jail around an emulator protects the host.
        let own = if self.is_emulated() { Tier::Native } else { tier }.strength();
        Err(match self.min_tier.filter(|least| own < least.strength()).map(Tier::name) {
            Some(least) if self.is_emulated() => format!(
                "the policy's min_tier is {least}, and --accel tcg is not a security boundary; \
                 use --accel kvm"
            ),
            Some(least) => {
                format!(
                    "the policy's min_tier is {least}, and {name} is weaker; use --tier {least}"
                )
            }
            None if self.accel == Some(Accel::Kvm) && tier.strength() < Tier::Gvisor.strength() => {
                format!("--accel kvm does nothing on the {name} tier; add --tier microvm")
            }
            None if self.monitor == Hypervisor::Qemu => return Ok(()),
            None if tier != Tier::Microvm => {
                format!("--monitor does nothing on the {name} tier; add --tier microvm")
            }
            None if self.is_emulated() => "Firecracker cannot emulate; use --accel kvm".into(),
            None => return Ok(()),
        })
    }
}
