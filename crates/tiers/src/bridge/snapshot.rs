//! A virtual machine in a file: `MAGIC`, a version, a header, and then its pages that are not zero.

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use bulkhead_jail::Notice;
use bulkhead_jail::monitor::Request;
use rustix::event::PollFlags;
use rustix::fs::{FallocateFlags, SeekFrom as Sparse, fallocate, seek};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::Bridge;
use super::files::Files;
use crate::Step;
use crate::protocol::{Fresh, ToGuest, ToHost};
use crate::waits::Waits;

const MAGIC: &[u8; 16] = b"bulkhead memory\n";
/// Of the file alone: its agent is only ever resumed by the build of Bulkhead that saved it.
const VERSION: u32 = 1;
const PAGE: usize = 4096;
const MAX_HEADER: u64 = 256 << 20;
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
struct Header {
    /// The monitor's own record of the processors and devices.
    devices: Vec<u8>,
    /// The file server's. A machine that has only warmed up has none.
    files: Option<Vec<u8>>,
    /// The start and length of each run of pages.
    runs: Vec<(u64, u64)>,
}

/// One that is being resumed.
pub struct Snapshot {
    file: File,
    header: Header,
}

impl Snapshot {
    /// Where the monitor's root has it.
    pub const PATH: &str = "/snapshot";

    pub fn open() -> io::Result<Self> {
        File::open(Self::PATH).and_then(Self::read).step("read the snapshot of memory")
    }

    fn read(mut file: File) -> io::Result<Self> {
        let (mut magic, mut version, mut length) = ([0; 16], [0; 4], [0; 8]);
        [&mut magic[..], &mut version, &mut length]
            .into_iter()
            .try_for_each(|it| file.read_exact(it))?;
        let (version, length) = (u32::from_le_bytes(version), u64::from_le_bytes(length));
        if magic != *MAGIC || length > MAX_HEADER {
            return Err(io::Error::other("it is damaged"));
        }
        if version != VERSION {
            let why = format!("its version is {version}, and this Bulkhead knows only {VERSION}");
            return Err(io::Error::other(why));
        }
        let mut header = vec![0; length as usize];
        file.read_exact(&mut header)?;
        Ok(Self { file, header: postcard::from_bytes(&header).map_err(io::Error::other)? })
    }

    pub fn devices(&self) -> &[u8] {
        &self.header.devices
    }

    pub fn into_files(self) -> Option<Vec<u8>> {
        self.header.files
    }

    /// Copies the pages to a new machine's memory.
    pub fn fill(&mut self, mut memory: &File) -> io::Result<()> {
        for &(start, length) in &self.header.runs {
            memory.seek(SeekFrom::Start(start))?;
            if io::copy(&mut (&self.file).take(length), &mut memory)? < length {
                return Err(io::Error::other("the snapshot of memory is cut short"));
            }
        }
        Ok(())
    }
}

fn write(out: File, mut header: Header, memory: &File) -> io::Result<()> {
    each_page(memory, |at, _| {
        match header.runs.last_mut() {
            Some((start, length)) if *start + *length == at => *length += PAGE as u64,
            _ => header.runs.push((at, PAGE as u64)),
        }
        Ok(())
    })?;
    let header = postcard::to_stdvec(&header).map_err(io::Error::other)?;
    let mut out = BufWriter::with_capacity(1 << 20, out);
    let length = (header.len() as u64).to_le_bytes();
    out.write_all(&[&MAGIC[..], &VERSION.to_le_bytes(), &length, &header].concat())?;
    each_page(memory, |_, page| out.write_all(page))?;
    out.flush()
}

/// Visits the pages that are not zero, and skips the holes without touching them.
fn each_page(memory: &File, mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<()> {
    let (mut at, mut pages) = (0, vec![0; 64 * PAGE]);
    loop {
        at = match seek(memory, Sparse::Data(at)) {
            Err(Errno::NXIO) => return Ok(()),
            found => found?,
        };
        let length = memory.read_at(&mut pages, at)?;
        for page in pages[..length].chunks(PAGE) {
            if page != [0; PAGE] {
                visit(at, page)?;
            }
            at += PAGE as u64;
        }
    }
}

/// Drops the pages that held the initrd, which the kernel filled with one byte as it freed them. Only
/// for a machine in which no command has run: nothing else there has so long a run of that byte.
fn forget_initrd(memory: &File) -> io::Result<()> {
    const RUN: usize = 4 << 20;
    let (freed, mut run) = (vec![0xcc; RUN], vec![0; RUN]);
    for at in (0..memory.metadata()?.len()).step_by(RUN) {
        let mut holds = |length| {
            memory.read_exact_at(&mut run[..length], at).map(|()| run[..length] == freed[..length])
        };
        if holds(PAGE)? && holds(RUN)? {
            fallocate(
                memory,
                FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                at,
                RUN as u64,
            )?;
        }
    }
    Ok(())
}

impl Bridge<'_> {
    /// Stops the machine, and saves it as often as init asks. Returns the request that ends that.
    pub(super) fn save(&mut self, mut out: Option<OwnedFd>) -> io::Result<(Request, Vec<OwnedFd>)> {
        let Some(mut machine) = self.machine.take() else {
            let why = "this monitor cannot save memory".into();
            return self
                .init
                .send(&Notice::MemorySaved(Err(why)), &[])
                .map(|()| (Request::GoOn, Vec::new()));
        };
        // The first round ends the guest's requests, and the second delivers our last replies. Then
        // no frame is half-way along the wire. Files come last, since the agent may wait for one.
        let deadline = Instant::now() + PATIENCE;
        self.freeze(deadline)
            .and_then(|()| self.freeze(deadline))
            .and_then(|()| self.files.iter_mut().try_for_each(|files| files.freeze(deadline)))
            .step("freeze the guest")?;
        let devices = machine.stop().step("stop the guest")?;
        let is_sandbox = self.network.is_some();
        if !is_sandbox {
            forget_initrd(machine.memory())?;
        }
        loop {
            let saved = out.map_or(Ok(()), |out| {
                let files =
                    self.files.as_ref().filter(|_| is_sandbox).map(Files::save).transpose()?;
                let header = Header { devices: devices.clone(), files, runs: Vec::new() };
                write(out.into(), header, machine.memory())
            });
            self.init.send(&Notice::MemorySaved(saved.map_err(|error| error.to_string())), &[])?;
            match self.init.receive()? {
                (Request::SaveMemory, mut fds) => out = fds.pop(),
                other => {
                    machine.resume().step("resume the guest")?;
                    self.machine = Some(machine);
                    let fresh = Fresh::now()?;
                    self.files.iter_mut().for_each(|files| files.thaw(fresh));
                    self.wire.send(ToGuest::Thaw(fresh));
                    return Ok(other);
                }
            }
        }
    }

    fn freeze(&mut self, deadline: Instant) -> io::Result<()> {
        self.wire.send(ToGuest::Freeze);
        // What we send from here on waits until the next round, or until the machine is saved.
        let mut due = self.wire.unsent();
        loop {
            due -= self.wire.flush_at_most(due)?;
            while let Some((message, payload)) = self.wire.next()? {
                match message {
                    ToHost::Frozen => return Ok(()),
                    message => self.hear(message, &payload)?,
                }
            }
            let left =
                deadline.checked_duration_since(Instant::now()).ok_or(ErrorKind::TimedOut)?;
            let mut waits = Waits::default();
            waits.input((), self.wire.input());
            if let Some(output) = self.wire.blocked().filter(|_| due > 0) {
                waits.add((), output, PollFlags::OUT);
            }
            self.files.iter().for_each(|files| files.waits(&mut waits, ()));
            waits.wait(Some(left))?;
            self.files.iter_mut().try_for_each(Files::advance)?;
            self.wire.fill()?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file_of(bytes: &[u8]) -> File {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(bytes, 0).unwrap();
        file
    }

    #[test]
    fn version_one_is_written_and_read_as_it_always_was() {
        let (page, mut pages) = ([7; PAGE], vec![0; 3 * PAGE]);
        pages[PAGE..2 * PAGE].copy_from_slice(&page);
        let header = [1, 9, 1, 1, 8, 1, 0x80, 0x20, 0x80, 0x20];
        let pinned = [&MAGIC[..], &[1, 0, 0, 0, 10, 0, 0, 0, 0, 0, 0, 0], &header, &page].concat();

        let (mut out, mut written) = (file_of(&[]), Vec::new());
        let header = Header { devices: vec![9], files: Some(vec![8]), runs: Vec::new() };
        write(out.try_clone().unwrap(), header, &file_of(&pages)).unwrap();
        out.rewind().and_then(|()| out.read_to_end(&mut written)).unwrap();
        assert!(written == pinned);

        let (memory, mut restored) = (file_of(&[0; 3 * PAGE]), vec![0; 3 * PAGE]);
        Snapshot::read(file_of(&pinned)).unwrap().fill(&memory).unwrap();
        memory.read_exact_at(&mut restored, 0).unwrap();
        assert!(restored == pages);

        let short = Snapshot::read(file_of(&pinned[..100])).unwrap().fill(&memory);
        assert!(short.unwrap_err().to_string().contains("cut short"));
        let later = Snapshot::read(file_of(&[&MAGIC[..], &[2], &pinned[17..]].concat()));
        assert!(later.is_err_and(|error| error.to_string().contains("version is 2")));
    }
}
