//! Firecracker. It has no virtiofs, so a second vsock connection carries the files.
//!
//! This is written from Firecracker's published API, and has not been run.

use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::process::{Child, Command};
use std::time::Duration;
use std::{fs, io};

use serde_json::{Value, json};

use super::{KERNEL, Machine, Started, boot_arguments, path_of};
use crate::agent::VSOCK_PORT;
use crate::bridge::Wire;
use crate::waits::Waits;
use crate::{Step, kernel};

const SOCKET: &str = "/run/vsock";
const CONFIGURATION: &str = "/run/machine.json";
const MAX_CPUS: u32 = 32;
const PATIENCE: Duration = Duration::from_secs(30);

/// The API's `FullVmConfiguration`.
fn configuration(machine: &Machine, initrd: &str) -> Value {
    json!({
        "boot-source": {
            "kernel_image_path": format!("{KERNEL}/{}", kernel::IMAGE),
            "initrd_path": initrd,
            "boot_args": boot_arguments("reboot=k", "vsock", false),
        },
        "drives": [],
        "machine-config": {"vcpu_count": machine.cpus.min(MAX_CPUS), "mem_size_mib": machine.memory_mib},
        "vsock": {"guest_cid": 3, "uds_path": SOCKET},
    })
}

pub fn start(mut command: Command, machine: &Machine) -> io::Result<Started> {
    let initrd = kernel::initrd()?;
    fs::write(CONFIGURATION, configuration(machine, &path_of(&initrd)?).to_string())?;
    let listener = UnixListener::bind(format!("{SOCKET}_{VSOCK_PORT}"))?;
    command.args(["--no-api", "--config-file", CONFIGURATION]);
    let mut child = command.spawn().step("start Firecracker")?;
    let (wire, files) = (accept(&listener, &mut child)?, accept(&listener, &mut child)?);
    Ok(Started { wire, files: Some(files), machine: None, memory: None })
}

fn accept(listener: &UnixListener, child: &mut Child) -> io::Result<Wire> {
    let step = Duration::from_millis(50);
    for _ in 0..PATIENCE.as_millis() / step.as_millis() {
        let mut waits = Waits::default();
        waits.input((), listener.as_fd());
        if !waits.wait(Some(step))?.is_empty() {
            return Wire::over(listener.accept()?.0.into());
        }
        if child.try_wait()?.is_some() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Err(io::Error::other(format!("the guest did not start within {PATIENCE:?}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks the keywords that Firecracker's schema uses. Unknown fields are refused, as it does.
    fn check(value: &Value, schema: &Value, all: &Value, at: &str) {
        if let Some(name) = schema["$ref"].as_str() {
            return check(value, all.pointer(&name[1..]).unwrap(), all, at);
        }
        let fits = match schema["type"].as_str().unwrap() {
            "object" => value.is_object(),
            "array" => value.is_array(),
            "string" => value.is_string(),
            "integer" => value.as_i64().is_some_and(|number| {
                schema["minimum"].as_i64().is_none_or(|least| least <= number)
                    && schema["maximum"].as_i64().is_none_or(|most| number <= most)
            }),
            other => panic!("{at} has the type {other}"),
        };
        assert!(fits, "{at} is {value}, against {schema}");
        for name in schema["required"].as_array().into_iter().flatten() {
            assert!(value.get(name.as_str().unwrap()).is_some(), "{at} lacks {name}");
        }
        for (name, field) in value.as_object().into_iter().flatten() {
            let known = schema["properties"].get(name);
            check(field, known.unwrap_or_else(|| panic!("{at} has no {name}")), all, name);
        }
    }

    #[test]
    #[ignore = "needs FIRECRACKER_SCHEMA: the firecracker.yaml of a release, converted to JSON"]
    fn the_configuration_fits_the_published_schema() {
        let schema = fs::read(std::env::var("FIRECRACKER_SCHEMA").unwrap()).unwrap();
        let all: Value = serde_json::from_slice(&schema).unwrap();
        let (program, kvm, virtiofs, resumes) = Default::default();
        let machine = Machine { program, kvm, memory_mib: 512, cpus: 64, virtiofs, resumes };
        let whole = &all["definitions"]["FullVmConfiguration"];
        check(&configuration(&machine, "/initrd"), whole, &all, "the configuration");
    }
}
