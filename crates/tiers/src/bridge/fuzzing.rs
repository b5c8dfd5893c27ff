//! The bridge with bytes in place of a guest, for its tests and for `fuzz/`. None of this is API.

use std::io::{self, PipeReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use bulkhead_jail::{Channel, Job, Notice, Stream};
use rustix::event::PollFlags;

use super::network::Network;
use super::{Bridge, Wire};

/// The job that writes, to stream 2.
pub const JOB: u32 = 7;
/// The job that reads. Some of its input, which is stream 4, is lent to the guest.
pub const READER: u32 = 100;

/// How hearing went, what init was told, and the job's output, which nobody has read.
pub type Heard = (io::Result<()>, Vec<Notice>, PipeReader);

/// Has a bridge with those two jobs hear `bytes`. It has no network, so it dials nothing.
pub fn hear(bytes: &[u8]) -> io::Result<Heard> {
    hear_with(bytes, None)
}

pub(super) fn hear_with(bytes: &[u8], network: Option<Network>) -> io::Result<Heard> {
    let ((init, theirs), (wire, mut guest)) = (Channel::pair()?, UnixStream::pair()?);
    let ((output, sink), (source, mut input)) = (io::pipe()?, io::pipe()?);
    let channel = Channel::from(theirs);
    let mut bridge = Bridge::new(&channel, Wire::over(wire.into())?);
    (bridge.network, bridge.deadline) = (network, None);
    for (id, number, pipe) in [(JOB, 1, OwnedFd::from(sink)), (READER, 0, source.into())] {
        let mut job = Job::default();
        (job.id, job.stdio[number]) = (id, Stream::Pipe);
        bridge.jobs.start(job, vec![pipe], &mut bridge.streams, &mut bridge.wire)?;
    }
    input.write_all(b"some input")?;

    let outcome = bytes.chunks(4096).try_for_each(|part| {
        bridge.streams.advance(4, PollFlags::IN, &mut bridge.wire);
        guest.write_all(part)?;
        bridge.wire.fill()?;
        bridge.hear_all()?;
        bridge.streams.tick(&mut bridge.wire);
        bridge.jobs.tick(&mut bridge.streams, &mut bridge.wire, &channel).map(drop)
    });
    drop(bridge);
    drop(channel);
    Ok((outcome, std::iter::from_fn(|| Some(init.receive().ok()?.0)).collect(), output))
}
