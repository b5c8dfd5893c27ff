//! How far the process's network leads, by its interfaces and routes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::{NO_PROC, known, told, unknown};
use crate::text::quote;
use crate::workload::{Egress, Fact};

/// The first network namespace's inode number, since Linux 6.18.
const FIRST: u64 = 0xefff_fff9;
/// The kernel makes these in every namespace once their modules are loaded. They are down.
const IDLE_TUNNELS: &str = "lo tunl0 sit0 gre0 gretap0 erspan0 ip_vti0 ip6_vti0 ip6tnl0 ip6gre0";

pub(super) fn is_the_hosts() -> Fact<bool> {
    // On older kernels, only the first namespace has this setting.
    let has_global_setting = Path::new("/proc/sys/net/core/netdev_max_backlog").exists();
    told(fs::metadata("/proc/self/ns/net").map(|own| own.ino() == FIRST || has_global_setting))
}

pub(super) fn egress() -> Fact<Egress> {
    let read = |name| fs::read_to_string(format!("/proc/self/net/{name}"));
    match read("dev") {
        Ok(devices) => judge(
            &devices,
            &read("route").unwrap_or_default(),
            &read("ipv6_route").unwrap_or_default(),
        ),
        Err(_) => unknown(NO_PROC),
    }
}

fn judge(devices: &str, routes: &str, routes6: &str) -> Fact<Egress> {
    let mut names = devices.lines().filter_map(|line| Some(line.split_once(':')?.0.trim()));
    let Some(other) = names.find(|name| !crate::text::among(IDLE_TUNNELS, name)) else {
        return known(Egress::Restricted(
            "it has no interface but loopback, so whatever leaves is relayed from outside".into(),
        ));
    };
    let by_default = |line| match str::split_whitespace(line).collect::<Vec<_>>()[..] {
        [name, "00000000", _, _, _, _, _, "00000000", _, _, _]
        | [_, "00", _, _, _, _, _, _, _, name] => Some(name).filter(|name| *name != "lo"),
        _ => None,
    };
    match routes.lines().chain(routes6.lines()).find_map(by_default) {
        Some(name) => known(Egress::Leaky(format!(
            "it has a default route over {}, and no filter shows from here",
            quote(name)
        ))),
        None => unknown(format!("it has no default route, but {} leads somewhere", quote(other))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_alone_passes() {
        let (alone, wired) = ("Inter-|\n lo: 0\n sit0: 0", "Inter-|\n lo: 0\n eth0: 0");
        let default = "eth0\t00000000\t010011AC\t0003\t0\t0\t0\t00000000\t0\t0\t0";
        let local = "eth0\t000011AC\t00000000\t0001\t0\t0\t0\t0000FFFF\t0\t0\t0";
        assert!(matches!(judge(alone, "", "").value(), Some(Egress::Restricted(_))));
        assert!(matches!(judge(wired, default, "").value(), Some(Egress::Leaky(_))));
        assert!(matches!(
            judge(wired, "", "0 00 0 00 fe80 400 1 0 3 eth0").value(),
            Some(Egress::Leaky(_))
        ));
        assert!(matches!(judge(wired, local, "0 00 0 00 0 ffff 1 0 200 lo"), Fact::Unknown(..)));
    }
}
