//! The guest's kernel: prepared once from a distribution's package, and booted with an initrd that
//! holds its modules and this very program.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use bulkhead_jail::monitor::BRIDGE;
use object::elf::{FileHeader64, PT_INTERP};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian, ReadCache};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::Step;
use crate::agent::IN_MACHINE;
use crate::monitors::KERNEL;

/// The kernel, uncompressed, in a prepared folder.
pub const IMAGE: &str = "vmlinux";
const MODULES: &str = "modules.cpio";
/// Its first line is the folder's version, and its second the kernel's release.
const ABOUT: &str = "about";
const VERSION: &str = "1";

/// The agent loads each group when it needs it.
const GROUPS: [(&str, &str); 5] = [
    ("serial", "virtio_mmio virtio_console"),
    ("vsock", "virtio_mmio vmw_vsock_virtio_transport"),
    ("fuse", "fuse"),
    ("virtiofs", "virtiofs"),
    ("network", "nf_tables nft_tproxy nft_log nfnetlink_log nft_reject_ipv4 nft_reject_ipv6"),
];
/// Each starts a compressed file, and names the program that unpacks it.
const PACKERS: [(&[u8], &str); 3] =
    [(b"\x1f\x8b", "gzip"), (b"\xfd7zXZ", "xz"), (b"\x28\xb5\x2f\xfd", "zstd")];
const LZ4: &[u8] = b"\x02\x21\x4c\x18";
const SIGNED: &[u8] = b"~Module signature appended~\n";

/// The release of the kernel in a prepared folder.
pub fn release(folder: &Path) -> io::Result<String> {
    match fs::read_to_string(folder.join(ABOUT))?.lines().collect::<Vec<_>>()[..] {
        [VERSION, release] => Ok(release.into()),
        _ => Err(io::Error::other("it was prepared by another version of Bulkhead")),
    }
}

/// Prepares the empty folder `out` from `root`, which has `boot/vmlinuz-RELEASE` and
/// `lib/modules/RELEASE`. Returns the release: the running one if it is there, else the last.
pub fn prepare(root: &Path, out: &Path, progress: &dyn Fn(&str)) -> io::Result<String> {
    let (release, image, modules) = locate(root)?;
    progress(&format!("unpacking Linux {release}"));
    let image = fs::read(&image).step(format_args!("read {}", image.display()))?;
    let image = uncompressed(&image).step("unpack the kernel")?;
    progress("collecting its modules");
    let modules = pack_modules(&modules)?;
    let about = format!("{VERSION}\n{release}\n").into_bytes();
    for (name, contents) in [(IMAGE, image), (MODULES, modules), (ABOUT, about)] {
        fs::write(out.join(name), contents).step(format_args!("write {name}"))?;
        fs::set_permissions(out.join(name), fs::Permissions::from_mode(0o644))?;
    }
    fs::set_permissions(out, fs::Permissions::from_mode(0o755)).map(|()| release)
}

fn locate(root: &Path) -> io::Result<(String, PathBuf, PathBuf)> {
    let mut found = Vec::new();
    for folder in ["usr/lib/modules", "lib/modules"] {
        for entry in fs::read_dir(root.join(folder)).into_iter().flatten().flatten() {
            let (release, modules) =
                (entry.file_name().to_string_lossy().into_owned(), entry.path());
            let images = [root.join(format!("boot/vmlinuz-{release}")), modules.join("vmlinuz")];
            found
                .extend(images.into_iter().find(|it| it.exists()).map(|it| (release, it, modules)));
        }
    }
    let running = rustix::system::uname().release().to_string_lossy().into_owned();
    let numbers = |release: &str| -> Vec<u32> {
        release.split(['.', '-', '+']).map_while(|part| part.parse().ok()).collect()
    };
    found
        .into_iter()
        .max_by_key(|(release, ..)| (*release == running, numbers(release)))
        .ok_or_else(|| {
            io::Error::other(format!(
                "{} holds no kernel; it needs boot/vmlinuz-RELEASE and lib/modules/RELEASE",
                root.display()
            ))
        })
}

/// The ELF file in a `bzImage`. It boots sooner, and Firecracker takes nothing else.
fn uncompressed(image: &[u8]) -> io::Result<Vec<u8>> {
    let payload = || {
        let number =
            |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
        let start = (usize::from(*image.get(0x1f1)?) + 1) * 512 + number(0x248)?;
        image.get(start..start + number(0x24c)?).filter(|_| image[0x202..].starts_with(b"HdrS"))
    };
    let payload = payload().ok_or_else(|| io::Error::other("it is not a kernel for x86-64"))?;
    // All but gzip have the unpacked length added at their end.
    let end = if payload.starts_with(PACKERS[0].0) { 0 } else { 4 };
    let elf = unpack(&payload[..payload.len().saturating_sub(end)])?;
    match elf.starts_with(b"\x7fELF") {
        true => Ok(elf),
        false => Err(io::Error::other("it is packed with none of gzip, LZ4, xz and zstd")),
    }
}

fn unpack(packed: &[u8]) -> io::Result<Vec<u8>> {
    if let Some(mut rest) = packed.strip_prefix(LZ4) {
        let mut out = Vec::new();
        while let Some((length, blocks)) = rest.split_first_chunk() {
            let parts = blocks.split_at_checked(u32::from_le_bytes(*length) as usize);
            let (block, next) = parts.ok_or(io::ErrorKind::UnexpectedEof)?;
            out.extend(lz4_flex::block::decompress(block, 8 << 20).map_err(io::Error::other)?);
            rest = next;
        }
        return Ok(out);
    }
    let Some((_, program)) = PACKERS.iter().find(|(magic, _)| packed.starts_with(magic)) else {
        return Ok(packed.into());
    };
    let mut input = tempfile::tempfile()?;
    input.write_all(packed).and_then(|()| input.rewind())?;
    let mut command = Command::new(program);
    let output = command.arg("-dc").stdin(input).stderr(Stdio::null()).output();
    let output =
        output.map_err(|error| io::Error::other(format!("{program}: {error}; install it")))?;
    output
        .status
        .success()
        .then_some(output.stdout)
        .ok_or_else(|| io::Error::other("it is damaged"))
}

fn pack_modules(folder: &Path) -> io::Result<Vec<u8>> {
    let name_of =
        |path: &str| Some(path.rsplit('/').next()?.split_once(".ko")?.0.replace('-', "_"));
    let (mut paths, mut folders) = (BTreeMap::new(), vec![folder.join("kernel")]);
    while let Some(folder) = folders.pop() {
        for entry in
            fs::read_dir(&folder).step(format_args!("read {}", folder.display()))?.flatten()
        {
            match entry.file_type()?.is_dir() {
                true => folders.push(entry.path()),
                false => paths
                    .extend(name_of(&entry.file_name().to_string_lossy()).zip(Some(entry.path()))),
            }
        }
    }
    let built_in = fs::read_to_string(folder.join("modules.builtin")).unwrap_or_default();
    let built_in: Vec<_> = built_in.lines().filter_map(name_of).collect();

    let (mut archive, mut modules) = (Vec::new(), BTreeMap::new());
    entry(&mut archive, "modules", 0o040_755, (0, 0), &[][..], 0)?;
    for (group, names) in GROUPS {
        let mut order = Vec::new();
        for name in names.split(' ').filter(|name| !built_in.iter().any(|it| it == name)) {
            add_module(name, &paths, &mut modules, &mut order, 0)?;
        }
        let list = order.join("\n");
        file(&mut archive, &format!("modules/{group}.list"), list.as_bytes())?;
    }
    for (name, module) in modules {
        file(&mut archive, &format!("modules/{name}"), &module)?;
    }
    Ok(archive)
}

/// Adds a module to `order`, after those that it depends on.
fn add_module(
    name: &str,
    paths: &BTreeMap<String, PathBuf>,
    modules: &mut BTreeMap<String, Vec<u8>>,
    order: &mut Vec<String>,
    depth: u8,
) -> io::Result<()> {
    if order.iter().any(|it| it == name) {
        return Ok(());
    }
    let path = paths.get(name).filter(|_| depth < 16).ok_or_else(|| {
        io::Error::other(format!("this kernel lacks the module {name}; use Debian's cloud kernel"))
    })?;
    let mut module =
        fs::read(path).and_then(|it| unpack(&it)).step(format_args!("unpack {name}"))?;
    let strings = || module.split(|byte| *byte == 0);
    let needs = strings().find_map(|it| it.strip_prefix(b"depends=")).unwrap_or_default();
    for need in String::from_utf8_lossy(needs).split_terminator(',') {
        add_module(&need.replace('-', "_"), paths, modules, order, depth + 1)?;
    }
    lighten(&mut module);
    modules.insert(name.into(), module);
    order.push(name.into());
    Ok(())
}

/// Takes out the signature and the type records. Checking them is most of the time of a load, and
/// the modules come with the kernel itself.
fn lighten(module: &mut Vec<u8>) {
    let unsigned = || {
        let (signed, length) = module.strip_suffix(SIGNED)?.split_last_chunk()?;
        signed.len().checked_sub(8 + u32::from_be_bytes(*length) as usize)
    };
    module.truncate(unsigned().unwrap_or(module.len()));
    if let Some(at) = module.windows(5).rposition(|name| name == b".BTF\0") {
        module[at + 1] = b'_';
    }
}

fn file(archive: &mut impl Write, name: &str, contents: &[u8]) -> io::Result<()> {
    entry(archive, name, 0o100_644, (0, 0), contents, contents.len() as u64)
}

/// One entry in the kernel's `newc` format.
fn entry(
    archive: &mut impl Write,
    name: &str,
    mode: u64,
    (major, minor): (u64, u64),
    contents: impl Read,
    length: u64,
) -> io::Result<()> {
    let fields = [0, mode, 0, 0, 1, 0, length, 0, 0, major, minor, name.len() as u64 + 1, 0];
    let header = format!("070701{}{name}\0", fields.map(|it| format!("{it:08x}")).concat());
    let padding = |length: u64| &[0; 3][..length.wrapping_neg() as usize % 4];
    archive.write_all(&[header.as_bytes(), padding(header.len() as u64)].concat())?;
    io::copy(&mut contents.take(length), archive)?;
    archive.write_all(padding(length))
}

/// How much of a program is needed to run it. One that needs libraries is refused.
pub(crate) fn loaded_length(program: &File) -> io::Result<u64> {
    let data = &ReadCache::new(program);
    let segments = FileHeader64::<LittleEndian>::parse(data)
        .and_then(|header| header.program_headers(LittleEndian, data))
        .map_err(io::Error::other)?;
    if segments.iter().any(|segment| segment.p_type(LittleEndian) == PT_INTERP) {
        return Err(io::Error::other(
            "it is not linked statically; name the `bulkhead` binary as the launcher",
        ));
    }
    let ends = segments.iter().map(|segment| segment.file_range(LittleEndian));
    Ok(ends.map(|(start, length)| start + length).max().unwrap_or(0))
}

/// For the bridge. The agent is always the same build as the bridge that talks to it.
pub(crate) fn initrd() -> io::Result<File> {
    let mut archive = File::from(memfd_create("initrd", MemfdFlags::CLOEXEC)?);
    io::copy(&mut File::open(format!("{KERNEL}/{MODULES}"))?, &mut archive)?;
    let mut program = File::open(BRIDGE)?;
    let length = loaded_length(&program)?;
    program.rewind()?;
    entry(&mut archive, &IN_MACHINE[1..], 0o100_755, (0, 0), program, length)?;
    entry(&mut archive, "dev", 0o040_755, (0, 0), &[][..], 0)?;
    entry(&mut archive, "dev/console", 0o020_600, (5, 1), &[][..], 0)?;
    entry(&mut archive, "TRAILER!!!", 0, (0, 0), &[][..], 0).map(|()| archive)
}
