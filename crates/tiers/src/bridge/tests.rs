//! The bridge against a mock guest that sends what it must not.

use std::io::Read;

use bulkhead_jail::Ending;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::fuzzing::{Heard, JOB, hear_with};
use super::*;
use crate::protocol::{Flow, Target};
use crate::streams::WINDOW;

/// The job's standard output.
const OUTPUT: StreamId = 2;

fn hear(bytes: &[u8]) -> Heard {
    hear_with(bytes, Some(Network::default())).unwrap()
}

fn frame(message: ToHost, payload: &[u8]) -> Vec<u8> {
    let message = postcard::to_stdvec(&message).unwrap();
    let lengths = [message.len(), payload.len()].map(|it| (it as u32).to_le_bytes());
    [lengths.as_flattened(), &message, payload].concat()
}

fn data(bytes: &[u8]) -> Vec<u8> {
    frame(ToHost::Flow(Flow::Data(OUTPUT)), bytes)
}

fn end() -> Vec<u8> {
    frame(ToHost::Flow(Flow::End { id: OUTPUT, reset: false }), &[])
}

fn exit(job: u32) -> Vec<u8> {
    frame(ToHost::Ended(job, Ending::Exited(3)), &[])
}

#[test]
fn a_jobs_end_is_told_only_after_its_output() {
    let (outcome, told, _) = hear(&[exit(JOB), data(b"late")].concat());
    assert!(outcome.is_ok() && told.is_empty());
    let (outcome, told, mut output) = hear(&[exit(JOB), data(b"late"), end()].concat());
    assert!(
        outcome.is_ok()
            && matches!(told[..], [Notice::Vacant(false), Notice::Ended(JOB, Ending::Exited(3))])
    );
    let mut text = String::new();
    output.read_to_string(&mut text).unwrap();
    assert_eq!(text, "late");
}

#[test]
fn what_is_out_of_turn_or_out_of_bounds_ends_the_sandbox() {
    let plain = |message| frame(message, &[]);
    for (bytes, words) in [
        (vec![0xff; 8], "too long"),
        (vec![1, 0, 0, 0, 0, 0, 0, 0, 200], "malformed"),
        (plain(ToHost::Failed("x".repeat(5000))), "too long"),
        (plain(ToHost::Booted), "out of turn"),
        (plain(ToHost::Frozen), "out of turn"),
        (plain(ToHost::Files), "out of turn"),
        (exit(JOB + 1), "does not run"),
        ([exit(JOB), exit(JOB)].concat(), "does not run"),
        (plain(ToHost::Ended(JOB, Ending::Signal(200))), "does not exist"),
        (plain(ToHost::Stopped(JOB, 20)), "cannot have happened"),
        (plain(ToHost::Dial(OUTPUT, Target::Socket(0))), "not its own"),
        (plain(ToHost::Dial(1, Target::Socket(0))), "unknown socket"),
        (plain(ToHost::Flow(Flow::Credit(OUTPUT, 1))), "credit for more"),
        (data(&[0; WINDOW / 2]).repeat(4), "more than it had credit for"),
    ] {
        let (outcome, told, _output) = hear(&bytes);
        assert!(
            outcome.as_ref().is_err_and(|it| it.to_string().contains(words)),
            "{words}: {outcome:?}"
        );
        assert!(told.is_empty(), "{words}: {told:?}");
    }
}

#[test]
fn a_guest_cannot_flood_init() {
    let flood = [
        frame(ToHost::TracingRefused, &[]),
        frame(ToHost::Counted(1, 2), &[]),
        frame(ToHost::Vacant(true), &[]),
    ]
    .concat();
    let (outcome, told, _) = hear(&flood.repeat(10_000));
    assert!(outcome.is_ok() && matches!(told[..], [Notice::TracingRefused]));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]

    #[test]
    fn any_frames_tell_init_of_no_other_job(
        messages in prop::collection::vec(prop::collection::vec(0..15_u8, 1..6), 1..20),
    ) {
        // Addresses are left out, since a bridge dials them.
        let dials = |it: &ToHost| matches!(it, ToHost::Dial(..) | ToHost::Query(_) | ToHost::Refused { .. });
        let messages = messages.iter().flat_map(|bytes| postcard::from_bytes(bytes).ok());
        let frames = messages.filter(|it| !dials(it)).flat_map(|it| frame(it, b"bytes"));
        let (_, told, _output) = hear(&frames.collect::<Vec<_>>());
        prop_assert!(told.len() <= 7);
        for notice in told {
            prop_assert!(matches!(
                notice,
                Notice::Ended(JOB, _) | Notice::Used(JOB, _) | Notice::Started(JOB)
                    | Notice::Pid(JOB, _) | Notice::Counted(..) | Notice::Vacant(_) | Notice::TracingRefused
            ));
        }
    }
}
