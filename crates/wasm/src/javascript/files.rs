//! File calls for QuickJS, whose build has none, confined to the granted folders as WASI's are.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use bulkhead_plan::Access;
use cap_primitives::fs::{self, DirOptions, FollowSymlinks, OpenOptions, OpenOptionsExt};
use rustix::fs::OFlags;
use rustix::io::Errno;
use serde_json::json;

use super::api::{Handle, Js};
use crate::Folder;

/// Gives a buffer, or the number of the error as text.
pub async fn serve(
    js: &mut Js<'_>,
    operation: &str,
    path: &str,
    data: Handle,
) -> wasmtime::Result<Handle> {
    let writes = matches!(operation, "write" | "append");
    let data = if writes { js.bytes(data).await? } else { Vec::new() };
    let host = js.0.data();
    let room = host.limiter.limits.memory.unwrap_or(u32::MAX.into());
    match perform(&host.javascript.folders, operation, Path::new(path), &data, room) {
        Ok(bytes) => js.buffer(&bytes).await,
        Err(error) => {
            js.string(&error.raw_os_error().unwrap_or(Errno::ACCESS.raw_os_error()).to_string())
                .await
        }
    }
}

fn perform(
    folders: &[Folder],
    operation: &str,
    path: &Path,
    data: &[u8],
    room: u64,
) -> io::Result<Vec<u8>> {
    let holders = folders.iter().filter_map(|it| Some((it, path.strip_prefix(&it.target).ok()?)));
    let (folder, rest) = holders.max_by_key(|(it, _)| it.target.len()).ok_or(Errno::NOENT)?;
    if folder.access != Access::ReadWrite && !matches!(operation, "read" | "list" | "stat") {
        return Err(Errno::ROFS.into());
    }
    let (root, rest) = (&File::open(&folder.source)?, &Path::new(".").join(rest));
    let mut how = OpenOptions::new();
    // Without it, a FIFO would hold the thread past the wall time.
    how.custom_flags(OFlags::NONBLOCK.bits() as i32);
    let mut answer = Vec::new();
    match operation {
        "read" => _ = fs::open(root, rest, how.read(true))?.take(room).read_to_end(&mut answer)?,
        "write" => {
            fs::open(root, rest, how.write(true).create(true).truncate(true))?.write_all(data)?
        }
        "append" => fs::open(root, rest, how.append(true).create(true))?.write_all(data)?,
        "stat" => {
            let found = fs::stat(root, rest, FollowSymlinks::Yes)?;
            answer = json!({"size": found.len(), "folder": found.is_dir()}).to_string().into();
        }
        "list" => {
            let names = fs::read_dir(root, rest)?.flatten().map(|it| it.file_name());
            let names: Vec<_> = names.map(|name| name.to_string_lossy().into_owned()).collect();
            answer = json!(names).to_string().into();
        }
        "mkdir" => fs::create_dir(root, rest, &DirOptions::new())?,
        "unlink" => fs::remove_file(root, rest)?,
        _ => return Err(Errno::NOSYS.into()),
    }
    Ok(answer)
}
