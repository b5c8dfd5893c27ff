//! Where a connection's requests must be addressed.

use bulkhead_plan::event::{Event, Reason};
use bulkhead_plan::host::Host;
use bulkhead_plan::text::Printable;

use super::body::Ambiguous;
use super::request::Refusal;

/// The host and port that were dialled.
pub struct Origin {
    pub host: Host,
    pub port: u16,
    /// Whether the connection is inside TLS, whose server was verified.
    pub tls: bool,
}

impl Origin {
    /// Checks that a `Host` header or its like names this origin.
    pub fn check(&self, authority: &[u8]) -> Result<(), Refusal> {
        // The server would not normalise Unicode as we do.
        let text =
            str::from_utf8(authority).ok().filter(|text| text.is_ascii()).ok_or(Ambiguous)?;
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if !port.ends_with(']') => (host, Some(port)),
            _ => (text, None),
        };
        match host.parse::<Host>() {
            Ok(host) if host.clone().one_localhost() != self.host => {
                Err(Refusal { reason: Reason::OtherName, claimed: Some(host) })
            }
            Ok(_) if port.is_none_or(|port| port == self.port.to_string()) => Ok(()),
            _ => Err(Ambiguous.into()),
        }
    }

    /// The body of a 403, for the request that `event` describes.
    pub fn explain(&self, event: &Event, reason: Reason) -> String {
        let what = match (&event.method, &event.path) {
            (Some(method), Some(path)) => format!("{method} {} on", Printable(path)),
            _ => "this request to".into(),
        };
        let why = match (&event.claimed, &event.request_rule, &event.secret) {
            (Some(claimed), ..) => format!("it is for {claimed}"),
            (_, _, Some(secret)) => format!("{reason} ({secret})"),
            (_, Some(rule), _) => format!("it matches the rule `{rule}`"),
            _ if reason == Reason::NoName => "it has no Host header".into(),
            _ => reason.to_string(),
        };
        format!("Bulkhead refused {what} {}:{}: {why}.\n", self.host, self.port)
    }
}
