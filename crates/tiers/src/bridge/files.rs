//! Serves the sandbox's files to a virtual machine, with virtiofsd's server as a library.
//!
//! Requests come through a virtiofs device, or over a wire where there can be none: Firecracker
//! lacks the device, and QEMU before 8.2 cannot save a machine that has one.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::sync::Arc;
use std::time::Instant;

use bulkhead_jail::monitor::{CACHE_TIME, VIEW};
use rustix::event::PollFlags;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Resource, getrlimit};
use vhost::vhost_user::{Backend, Listener};
use vhost_user_backend::VhostUserDaemon;
use vhost_user_backend::bitmap::BitmapMmapRegion;
use virtio_queue::desc::split::Descriptor;
use virtio_queue::{Queue, QueueT};
use virtiofsd::descriptor_utils::{Reader, Writer};
use virtiofsd::filesystem::SerializableFileSystem;
use virtiofsd::passthrough::{CachePolicy, Config, MigrationOnError, PassthroughFs};
use virtiofsd::server::Server;
use virtiofsd::vhost_user::VhostUserFsBackend;
use vm_memory::{Bytes, GuestAddress, GuestMemoryAtomic, GuestMemoryMmap};

use super::{Wire, guest_says};
use crate::protocol::{Fresh, ToGuest, ToHost};
use crate::waits::Waits;
use crate::wire::{MAX_PAYLOAD, broken};

/// Descriptors that the guest's files cannot take from the bridge's other work.
const SPARE_DESCRIPTORS: u64 = 256;

// The server takes a request only from a virtqueue. This one has a single entry, in our memory.
const RING: u64 = 64;
// Direct I/O needs the bytes after the headers of a write, and of a read's reply, to start a page.
const REQUEST: u64 = 4096 - 80;
const REPLY: u64 = 2 * 4096 + MAX_PAYLOAD as u64 - REPLY_HEADER as u64;
const HAS_NEXT: u16 = 1;
const WRITABLE: u16 = 2;
// From `linux/fuse.h`.
const OPCODE_AT: usize = 4;
const READ: u32 = 15;
const READ_SIZE_AT: usize = 56;
const REPLY_HEADER: u32 = 16;

fn filesystem(virtiofs: bool) -> io::Result<PassthroughFs> {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    PassthroughFs::new(Config {
        root_dir: VIEW.into(),
        entry_timeout: CACHE_TIME,
        attr_timeout: CACHE_TIME,
        // The guest drops a file's pages when it finds that its time or size has changed.
        cache_policy: CachePolicy::Always,
        announce_submounts: virtiofs,
        migration_on_error: MigrationOnError::GuestError,
        guest_fd_limit: descriptors.saturating_sub(SPARE_DESCRIPTORS),
        ..Config::default()
    })
}

/// Serves the monitor that connects to `socket`, on threads of its own.
pub fn serve_virtiofs(socket: &str) -> io::Result<()> {
    let mut listener = Listener::new(socket, true).map_err(failure)?;
    let backend = Arc::new(VhostUserFsBackend::new(filesystem(true)?)?);
    let memory = GuestMemoryAtomic::new(GuestMemoryMmap::new());
    let mut daemon = VhostUserDaemon::new("virtiofs".into(), backend, memory).map_err(failure)?;
    std::thread::Builder::new().spawn(move || {
        _ = daemon.start(&mut listener).and_then(|()| daemon.wait());
    })?;
    Ok(())
}

/// The server for requests that come over a wire.
pub struct Files {
    wire: Wire,
    /// Whether the guest has yet to answer a freeze.
    freezing: bool,
    server: Server<PassthroughFs>,
    memory: GuestMemoryMmap<BitmapMmapRegion>,
}

impl Files {
    /// With `saved`, it knows the files that the guest knew then, by their paths.
    pub fn new(wire: Wire, saved: Option<&[u8]>) -> io::Result<Self> {
        let whole = [(GuestAddress(0), REPLY as usize + MAX_PAYLOAD)];
        let memory = GuestMemoryMmap::from_ranges(&whole).map_err(failure)?;
        // No flags, one entry, and that is the first descriptor.
        memory.write_slice(&[0, 0, 1, 0, 0, 0], GuestAddress(RING)).map_err(failure)?;
        let server = Server::new(filesystem(false)?);
        if let Some(saved) = saved {
            let mut state = File::from(memfd_create("files", MemfdFlags::CLOEXEC)?);
            state.write_all(saved).and_then(|()| state.rewind())?;
            server.deserialize_and_apply(state)?;
        }
        Ok(Self { wire, freezing: false, server, memory })
    }

    pub fn save(&self) -> io::Result<Vec<u8>> {
        let mut state = File::from(memfd_create("files", MemfdFlags::CLOEXEC)?);
        self.server.prepare_serialization(Arc::default());
        self.server.serialize(state.try_clone()?)?;
        let mut saved = Vec::new();
        state.rewind().and_then(|()| state.read_to_end(&mut saved)).map(|_| saved)
    }

    /// The guest sends no request before this.
    pub fn thaw(&mut self, fresh: Fresh) {
        self.wire.send(ToGuest::Thaw(fresh));
    }

    /// The first round ends the guest's requests, and the second delivers our last replies.
    pub fn freeze(&mut self, deadline: Instant) -> io::Result<()> {
        for _ in 0..2 {
            self.wire.send(ToGuest::Freeze);
            self.freezing = true;
            while self.freezing {
                let left = deadline.checked_duration_since(Instant::now());
                let mut waits = Waits::default();
                self.waits(&mut waits, ());
                waits.wait(Some(left.ok_or(io::ErrorKind::TimedOut)?))?;
                self.advance()?;
            }
        }
        Ok(())
    }

    pub fn waits<'a, Name: Copy>(&'a self, waits: &mut Waits<'a, Name>, name: Name) {
        if !self.wire.congested() {
            waits.input(name, self.wire.input());
        }
        self.wire.blocked().into_iter().for_each(|fd| waits.add(name, fd, PollFlags::OUT));
    }

    /// Answers the requests that have arrived, as far as the guest takes the replies.
    pub fn advance(&mut self) -> io::Result<()> {
        self.serve_all()?;
        if !self.wire.congested() {
            self.wire.fill()?;
        }
        self.serve_all()
    }

    fn serve_all(&mut self) -> io::Result<()> {
        loop {
            self.wire.flush()?;
            if self.wire.congested() {
                return Ok(());
            }
            match self.wire.next()? {
                None => return Ok(()),
                Some((ToHost::Files, request)) => {
                    let reply = self.answer(&request);
                    let reply = reply.ok_or_else(|| broken("a malformed request for a file"))?;
                    if !reply.is_empty() {
                        self.wire.send_with(ToGuest::Files, &reply);
                    }
                }
                Some((ToHost::Frozen, _)) if self.freezing => self.freezing = false,
                Some((ToHost::Failed(why), _)) => return Err(guest_says(&why)),
                Some(_) => return Err(broken("a message out of turn")),
            }
        }
    }

    fn answer(&self, request: &[u8]) -> Option<Vec<u8>> {
        let memory = &self.memory;
        // The server fills all the room that it is given, whatever length was asked for.
        let field = |at: usize| Some(u32::from_ne_bytes(*request.get(at..)?.first_chunk()?));
        let room = match field(OPCODE_AT)? {
            READ => field(READ_SIZE_AT)?.saturating_add(REPLY_HEADER),
            _ => u32::MAX,
        };
        let chain = [
            Descriptor::new(REQUEST, request.len() as u32, HAS_NEXT, 1),
            Descriptor::new(REPLY, room.min(MAX_PAYLOAD as u32), WRITABLE, 0),
        ];
        for (at, descriptor) in [0, 16].into_iter().zip(chain) {
            memory.write_obj(descriptor, GuestAddress(at)).ok()?;
        }
        memory.write_slice(request, GuestAddress(REQUEST)).ok()?;
        let mut queue = Queue::new(2).ok()?;
        queue.try_set_avail_ring_address(GuestAddress(RING)).ok()?;
        queue.set_ready(true);
        let chain = queue.pop_descriptor_chain(memory)?;
        let (reader, writer) = (Reader::new(memory, chain.clone()), Writer::new(memory, chain));
        let length = self.server.handle_message(reader.ok()?, writer.ok()?, None::<&mut Backend>);
        let mut reply = vec![0; length.ok()?];
        memory.read_slice(&mut reply, GuestAddress(REPLY)).ok().map(|()| reply)
    }
}

fn failure(error: impl std::fmt::Display) -> io::Error {
    io::Error::other(error.to_string())
}
