//! Counts a flood of denials, so that it can neither fill the log nor bury a new kind.

use std::time::{Duration, Instant};

use bulkhead_plan::event::{Event, Kind, Reason};
use bulkhead_plan::host::Host;
use serde::Serialize;

const WINDOW: Duration = Duration::from_secs(60);
/// In one window: how many of one denial are written, and how many different ones.
const EACH: u64 = 10;
const DIFFERENT: usize = 100;

#[derive(Debug, PartialEq, Eq, Serialize)]
struct Denial {
    kind: Kind,
    host: Option<Host>,
    port: Option<u16>,
    reason: Option<Reason>,
}

#[derive(Debug, Serialize)]
struct Counted {
    #[serde(flatten)]
    denial: Denial,
    count: u64,
}

/// The denials of one window that were not written.
#[derive(Debug, Serialize)]
pub struct Summary {
    kind: &'static str,
    count: u64,
    /// Repeats of those that were. The rest of the count were further different ones.
    repeats: Vec<Counted>,
}

#[derive(Debug)]
pub struct Flood {
    since: Instant,
    seen: Vec<Counted>,
    left_out: u64,
}

impl Flood {
    pub fn new(now: Instant) -> Self {
        Self { since: now, seen: Vec::new(), left_out: 0 }
    }

    /// Whether `event` is to be written.
    pub fn admits(&mut self, event: &Event) -> bool {
        if event.kind != Kind::Lost && event.decision.as_ref().is_none_or(|it| it.allowed) {
            return true;
        }
        let reason = event.decision.as_ref().map(|decision| decision.reason);
        let denial =
            Denial { kind: event.kind, host: event.host.clone(), port: event.port, reason };
        let count = match self.seen.iter().position(|known| known.denial == denial) {
            Some(index) => &mut self.seen[index].count,
            None if self.seen.len() < DIFFERENT => {
                &mut self.seen.push_mut(Counted { denial, count: 0 }).count
            }
            None => &mut { EACH },
        };
        *count += 1;
        self.left_out += u64::from(*count > EACH);
        *count <= EACH
    }

    /// Starts a new window if this one is over, and sums it up.
    pub fn turn(&mut self, now: Instant) -> Option<Summary> {
        (now - self.since >= WINDOW).then(|| self.end(now)).flatten()
    }

    pub fn end(&mut self, now: Instant) -> Option<Summary> {
        let Self { mut seen, left_out, .. } = std::mem::replace(self, Self::new(now));
        seen.retain(|counted| counted.count > EACH);
        seen.iter_mut().for_each(|counted| counted.count -= EACH);
        (left_out > 0).then_some(Summary { kind: "suppressed", count: left_out, repeats: seen })
    }
}

#[cfg(test)]
mod tests {
    use bulkhead_plan::event::Decision;

    use super::*;

    fn lookup(name: &str, allowed: bool) -> Event {
        let mut event = Event::new(Kind::Lookup);
        event.host = name.parse().ok();
        let decide = if allowed { Decision::allow } else { Decision::refuse };
        event.decision = Some(decide(Reason::NotAllowed, None));
        event
    }

    #[test]
    fn repeats_and_endless_names_are_counted_until_the_next_window() {
        let start = Instant::now();
        let mut flood = Flood::new(start);
        let mut written =
            |event: &dyn Fn(u32) -> Event| (0..500).filter(|n| flood.admits(&event(*n))).count();
        assert_eq!(written(&|_| lookup("same.test", false)), 10);
        assert_eq!(written(&|n| lookup(&format!("n{n}.test"), false)), 99);
        assert_eq!(written(&|_| lookup("fine.test", true)), 500);

        assert!(flood.turn(start + WINDOW / 2).is_none());
        let summary = flood.turn(start + WINDOW).unwrap();
        assert_eq!((summary.count, summary.repeats.len(), summary.repeats[0].count), (891, 1, 490));
        assert!(flood.admits(&lookup("same.test", false)));
    }
}
