//! The outer end of a driver. Whatever answers may be the sandbox's own work, so each answer has a
//! size and a time that are fixed here.

use std::os::fd::OwnedFd;
use std::thread::sleep;
use std::time::{Duration, Instant};

use bulkhead_runtime::kept::{Handle, Kept, Streams};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ioctl_fionbio, read, write};

use super::geometry::{Point, Region};
use super::protocol::{Reply, Request};
use super::{command, inside};
use crate::error::{Error, Result, Step, refused, shown};
use crate::toolbox::Cancel;
use crate::wire;

/// For one request, and for the desktop's start, under a small CPU quota.
const PATIENCE: Duration = Duration::from_secs(60);
/// For a driver to let go of its keys.
const GRACE: Duration = Duration::from_secs(3);
const GLANCE: Duration = Duration::from_millis(25);
const REPLY_BYTES: usize = 1024;

pub struct Driver {
    handle: Handle,
    /// Absent only while it is dropped.
    requests: Option<OwnedFd>,
    replies: OwnedFd,
    _errors: Option<OwnedFd>,
    deadline: Instant,
}

impl Driver {
    pub(super) fn start(kept: &Kept) -> Result<Self> {
        let process =
            kept.launch(&command(&[inside::DRIVER]), Streams::Pipes { stdin: true }, None)?;
        let Some(requests) = process.stdin.filter(|_| process.id != 0) else {
            let notes = process.handle.wait()?.notes.join("; ");
            return refused(format!("cannot reach the desktop: {notes}"));
        };
        for pipe in [&requests, &process.stdout] {
            ioctl_fionbio(pipe, true).step("reach the desktop")?;
        }
        Ok(Self {
            handle: process.handle,
            requests: Some(requests),
            replies: process.stdout,
            _errors: process.stderr,
            deadline: Instant::now(),
        })
    }

    pub(super) fn await_desktop(
        &mut self,
        cancel: &Cancel,
        is_running: &dyn Fn() -> Result<bool>,
    ) -> Result<()> {
        let start = Instant::now();
        while let Err(problem) = self.exchange(&Request::Connect, cancel)? {
            if start.elapsed() > PATIENCE || !is_running()? {
                return refused(format!(
                    "the desktop did not start ({}); the sandbox's log has its output",
                    shown(&problem)
                ));
            }
            sleep(GLANCE);
        }
        Ok(())
    }

    /// Returns where the pointer is afterwards.
    pub fn ask(&mut self, request: &Request, cancel: &Cancel) -> Result<Point> {
        self.exchange(request, cancel)?.map_err(|problem| Error::Refused(shown(&problem)))
    }

    /// A PNG of `region` at `size`. It is encoded here, so the sandbox chooses only its pixels.
    pub fn capture(
        &mut self,
        region: Region,
        size: Point,
        pointer: bool,
        cancel: &Cancel,
    ) -> Result<Vec<u8>> {
        self.ask(&Request::Capture { region, size, pointer }, cancel)?;
        let mut pixels = vec![0; 3 * usize::from(size[0]) * usize::from(size[1])];
        self.fill(&mut pixels, cancel)?;

        let mut png = Vec::new();
        let mut encoder = png::Encoder::new(&mut png, size[0].into(), size[1].into());
        encoder.set_color(png::ColorType::Rgb);
        encoder.set_compression(png::Compression::Fast);
        let written = encoder.write_header().and_then(|mut writer| {
            writer.write_image_data(&pixels)?;
            writer.finish()
        });
        written.step("encode the screenshot").map(|()| png)
    }

    fn exchange(&mut self, request: &Request, cancel: &Cancel) -> Result<Reply> {
        self.deadline = Instant::now() + PATIENCE;
        let mut line = Vec::new();
        wire::send(&mut line, request).step("ask the desktop")?;
        let mut rest = &line[..];
        while let Some(pipe) = self.requests.as_ref().filter(|_| !rest.is_empty()) {
            rest = &rest[self.transfer(pipe, PollFlags::OUT, cancel, || write(pipe, rest))?..];
        }
        let (mut line, mut byte) = (Vec::new(), [0]);
        while byte != *b"\n" && line.len() < REPLY_BYTES {
            self.fill(&mut byte, cancel)?;
            line.extend(byte);
        }
        serde_json::from_slice(&line).or_else(|_| refused("the desktop's answer makes no sense"))
    }

    fn fill(&self, mut room: &mut [u8], cancel: &Cancel) -> Result<()> {
        while !room.is_empty() {
            let pipe = &self.replies;
            let count = self.transfer(pipe, PollFlags::IN, cancel, || read(pipe, &mut *room))?;
            room = &mut room[count..];
        }
        Ok(())
    }

    /// Makes one read or write that moves some bytes.
    fn transfer(
        &self,
        pipe: &OwnedFd,
        ready: PollFlags,
        cancel: &Cancel,
        mut attempt: impl FnMut() -> Result<usize, Errno>,
    ) -> Result<usize> {
        while Instant::now() < self.deadline {
            cancel.check()?;
            match attempt() {
                Ok(count @ 1..) => return Ok(count),
                Err(Errno::AGAIN | Errno::INTR) => {
                    _ = poll(
                        &mut [PollFd::new(pipe, ready)],
                        Timespec::try_from(GLANCE).ok().as_ref(),
                    );
                }
                _ => return refused("the desktop's driver was ended, perhaps at the memory limit"),
            }
        }
        refused("the desktop does not answer; a program may have frozen it")
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.requests = None;
        // One that is in the middle of a picture would wait for it to be read.
        let (start, mut unread) = (Instant::now(), vec![0; 64 << 10]);
        while matches!(self.handle.try_wait(), Ok(None)) && start.elapsed() < GRACE {
            _ = read(&self.replies, &mut unread[..]);
            sleep(Duration::from_millis(1));
        }
    }
}
