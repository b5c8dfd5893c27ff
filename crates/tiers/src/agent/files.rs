//! Carries the kernel's FUSE requests over a wire of their own, where there is no virtiofs.
//!
//! This is not the agent's work, since a command can make that wait for a file: one that writes from
//! a mapped page holds its pipe's lock until the page has been read.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use bulkhead_sys::fork;
use rustix::event::PollFlags;
use rustix::fs::{Mode, OFlags, open};
use rustix::mount::mount;

use super::init::PLAIN;
use super::machine::{VIEW, open_port};
use super::{Wire, dial_bridge, fail};
use crate::Step;
use crate::protocol::{ToGuest, ToHost};
use crate::waits::Waits;
use crate::wire::MAX_PAYLOAD;

const PORT: u8 = 2;

/// Mounts the view, and starts the process that serves it from the bridge's first thaw on.
pub fn start(vsock: bool) -> io::Result<()> {
    let fuse =
        open("/devices/fuse", OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
    let options = CString::new(format!(
        "fd={},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions",
        fuse.as_raw_fd()
    ))?;
    mount("view", VIEW, "fuse", PLAIN, &*options).step("mount the files")?;
    let child = match vsock {
        true => fork::plain(fuse, |fuse| main(fuse, dial_bridge())),
        false => fork::plain(fuse, |fuse| main(fuse, open_port(PORT))),
    };
    child.map(drop).step("start the carrier of files")
}

fn main(fuse: OwnedFd, wire: io::Result<Wire>) -> u8 {
    if let Ok(mut wire) = wire
        && let Err(error) = carry(fuse.into(), &mut wire)
    {
        _ = fail(&mut wire, &error);
    }
    1
}

fn carry(mut fuse: File, wire: &mut Wire) -> io::Result<()> {
    #[derive(Clone, Copy)]
    enum Event {
        Request,
        Frames,
        Room,
    }

    let (mut frozen, mut request) = (true, vec![0; MAX_PAYLOAD]);
    loop {
        while let Some((message, reply)) = wire.next()? {
            match message {
                // The kernel refuses a reply to a request that was interrupted meanwhile.
                ToGuest::Files => _ = fuse.write(&reply),
                ToGuest::Freeze => {
                    frozen = true;
                    wire.send(ToHost::Frozen);
                }
                _ => frozen = false,
            }
        }
        wire.flush()?;
        let mut waits = Waits::default();
        wire.blocked().into_iter().for_each(|fd| waits.add(Event::Room, fd, PollFlags::OUT));
        if !frozen && !wire.congested() {
            waits.input(Event::Request, fuse.as_fd());
        }
        waits.input(Event::Frames, wire.input());
        for (event, _) in waits.wait(None)? {
            match event {
                Event::Request => match fuse.read(&mut request) {
                    Ok(length) => wire.send_with(ToHost::Files, &request[..length]),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    Err(error) => return Err(error),
                },
                Event::Frames => wire.fill()?,
                Event::Room => {}
            }
        }
    }
}
