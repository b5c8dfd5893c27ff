//! What init, a guest, a keeper's caller and a sandbox's kernel send.

use std::fmt::Debug;

use bulkhead_jail::monitor::Request;
use bulkhead_jail::{Channel, Ending, Notice};
use bulkhead_plan::event::Kind;
use bulkhead_runtime::fuzzing::keeper_request;
use bulkhead_tiers::fuzzing::{JOB, READER, hear};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::arrived;

/// A stream of frames, read in both directions. Each message survives being sent on.
pub fn init(input: &[u8]) -> Option<()> {
    (pass_on::<Notice>(input) + pass_on::<Request>(input) > 0).then_some(())
}

fn pass_on<T: Debug + Serialize + DeserializeOwned>(input: &[u8]) -> usize {
    let (from, (to, next)) = (Channel::from(arrived(input).0), Channel::pair().unwrap());
    let (next, mut count) = (Channel::from(next), 0);
    while let Ok((message, _)) = from.receive::<T>() {
        to.send(&message, &[]).unwrap();
        assert_eq!(format!("{:?}", next.receive::<T>().unwrap().0), format!("{message:?}"));
        count += 1;
    }
    count
}

/// Frames for the bridge. Init hears only of its own jobs, and each thing once and in order.
pub fn guest(input: &[u8]) -> Option<()> {
    let (outcome, told, _output) = hear(input).unwrap();
    let mut last = [0; 2];
    for notice in &told {
        let (id, stage) = match notice {
            Notice::Pid(id, _) => (id, 1),
            Notice::Started(id) => (id, 2),
            Notice::Used(id, totals) if totals.cpu.as_secs() <= 1 << 32 => (id, 3),
            Notice::Ended(_, Ending::Signal(0 | 65..)) => panic!("no such signal: {notice:?}"),
            Notice::Ended(id, _) => (id, 4),
            Notice::Counted(..) | Notice::Vacant(_) | Notice::TracingRefused => continue,
            _ => panic!("a guest cannot say {notice:?}"),
        };
        let job = [JOB, READER].iter().position(|own| own == id).expect("no such job");
        assert!(std::mem::replace(&mut last[job], stage) < stage, "{told:?}");
    }
    assert!(told.len() <= 13, "{told:?}");
    outcome.ok().filter(|()| !told.is_empty())
}

/// The JSON of a request. What was understood is understood again.
pub fn keeper(input: &[u8]) -> Option<()> {
    let read = |text: &str| {
        let (ours, theirs) = Channel::pair().unwrap();
        ours.send(&text, &[]).unwrap();
        keeper_request(theirs.into())
    };
    let written = read(str::from_utf8(input).ok()?).ok()?;
    read(&written).map(drop).map(Some).unwrap()
}

/// The kernel's note of a packet that it refused.
pub fn packets(input: &[u8]) -> Option<()> {
    let (kind, to) = bulkhead_plan::packet::refused(input)?;
    assert!(matches!(kind, Kind::Connect | Kind::Datagram));
    assert!(crate::holds(input, to.port().to_be_bytes()));
    Some(())
}
