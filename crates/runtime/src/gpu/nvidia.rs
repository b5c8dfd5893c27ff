//! Finds NVIDIA's driver on a host that has no CDI spec.

use std::env::consts::ARCH;
use std::path::{Path, PathBuf};

use super::Needs;
use crate::error::{Error, Result, shown};
use crate::paths;

const SHARED_DEVICES: [&str; 3] = ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"];
const PROGRAMS: [&str; 2] = ["usr/bin/nvidia-smi", "usr/local/nvidia/bin/nvidia-smi"];

/// Where the driver is installed, if not at `/`.
pub(super) fn root() -> Option<PathBuf> {
    paths::from_variable("BULKHEAD_NVIDIA_ROOT")
}

pub(super) fn needs(root: &Path, wanted: &[String]) -> Result<Needs> {
    let mut needs = Needs { origin: "NVIDIA's driver".into(), ..Needs::default() };
    let dev = root.join("dev");
    let names = paths::list(&dev).unwrap_or_default().into_iter().map(|entry| entry.name);
    let number = |name: std::ffi::OsString| name.to_str()?.strip_prefix("nvidia")?.parse().ok();
    let mut numbers: Vec<u32> = names.filter_map(number).collect();
    numbers.sort_unstable();
    if numbers.is_empty() {
        return Err(Error::Refused(format!(
            "there is no GPU to grant: no CDI spec describes one, and {} has no NVIDIA device; \
             see that `nvidia-smi` works on the host",
            shown(&dev)
        )));
    }
    if !dev.join(SHARED_DEVICES[1]).exists() {
        let fix = "CUDA needs /dev/nvidia-uvm, which is missing; run `nvidia-modprobe -u -c 0`";
        return Err(Error::Refused(fix.into()));
    }
    let mut devices: Vec<_> =
        SHARED_DEVICES.map(String::from).into_iter().filter(|it| dev.join(it).exists()).collect();
    for text in wanted {
        let meant: Vec<_> =
            numbers.iter().filter(|it| text == "all" || *text == it.to_string()).collect();
        if meant.is_empty() {
            let text = shown(text);
            return Err(Error::Refused(format!("there is no GPU `{text}`; there are {numbers:?}")));
        }
        devices.extend(meant.into_iter().map(|number| format!("nvidia{number}")));
    }
    needs.devices.extend(devices.iter().map(|name| (Path::new("/dev").join(name), dev.join(name))));

    let program = PROGRAMS.iter().map(|path| root.join(path)).find(|path| path.exists());
    for file in libraries(root)?.into_iter().chain(program) {
        needs.files.insert(Path::new("/").join(file.strip_prefix(root).unwrap_or(&file)), file);
    }
    Ok(needs)
}

/// The driver's libraries all end in its version, which `libcuda.so.1` leads to.
fn libraries(root: &Path) -> Result<Vec<PathBuf>> {
    let multiarch = format!("usr/lib/{ARCH}-linux-gnu");
    let folders = [&*multiarch, "usr/lib64", "usr/lib", "usr/local/nvidia/lib64"];
    let cuda =
        folders.iter().find_map(|folder| paths::real(root.join(folder).join("libcuda.so.1")));
    let parts = cuda.as_deref().and_then(|cuda| {
        Some((cuda.parent()?, cuda.file_name()?.to_str()?.strip_prefix("libcuda")?))
    });
    let (home, ending) = parts.ok_or_else(|| {
        let fix = "install the driver's CUDA library, or run `nvidia-ctk cdi generate`";
        Error::Refused(format!("there is an NVIDIA device, but no libcuda.so.1; {fix}"))
    })?;
    // Debian keeps some of them in a folder of the driver's own, and the rest in the usual one.
    let homes = [home.to_owned(), root.join(multiarch)].into_iter();
    let files = homes.flat_map(|folder| {
        let entries = paths::list(&folder).unwrap_or_default().into_iter();
        entries.filter(|entry| entry.kind.is_file()).map(move |entry| folder.join(entry.name))
    });
    let is_drivers = |file: &PathBuf| {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        name.ends_with(ending)
            && (name.starts_with("libcuda") || name.starts_with("libnv") || name.contains("nvidia"))
    };
    Ok(files.filter(is_drivers).collect())
}
