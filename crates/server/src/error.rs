//! Why a call was refused. Each adapter turns the kind into its own protocol's error.

use std::io::{self, ErrorKind};

use axum::http::StatusCode;
use bulkhead_plan::text::Printable;

/// A refusal or a failure. Its text names the fix where there is one.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub(crate) kind: Kind,
    pub(crate) message: String,
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    BadRequest,
    Unauthorized,
    /// Above a ceiling, off an access list, or a file that the sandbox may not use.
    Forbidden,
    /// Also for one of another tenant's.
    NoSandbox,
    NotFound,
    Exists,
    Paused,
    NoSpace,
    TooSlow,
    TooLarge,
    /// The sandbox or this host cannot do it.
    Refused,
    RateLimited,
    Quota,
    BadGateway,
    Unavailable,
    /// The pod that has the sandbox is down.
    PodUnavailable,
    Internal,
}

impl Kind {
    pub fn status_and_code(self) -> (StatusCode, &'static str) {
        match self {
            Self::BadRequest => (StatusCode::BAD_REQUEST, "bad_request"),
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "unauthorized"),
            Self::Forbidden => (StatusCode::FORBIDDEN, "forbidden"),
            Self::NoSandbox => (StatusCode::NOT_FOUND, "no_sandbox"),
            Self::NotFound => (StatusCode::NOT_FOUND, "not_found"),
            Self::Exists => (StatusCode::CONFLICT, "exists"),
            Self::Paused => (StatusCode::CONFLICT, "paused"),
            Self::NoSpace => (StatusCode::CONFLICT, "no_space"),
            Self::TooSlow => (StatusCode::REQUEST_TIMEOUT, "too_slow"),
            Self::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "too_large"),
            Self::Refused => (StatusCode::UNPROCESSABLE_ENTITY, "refused"),
            Self::RateLimited => (StatusCode::TOO_MANY_REQUESTS, "rate_limited"),
            Self::Quota => (StatusCode::TOO_MANY_REQUESTS, "quota"),
            Self::BadGateway => (StatusCode::BAD_GATEWAY, "bad_gateway"),
            Self::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
            Self::PodUnavailable => (StatusCode::SERVICE_UNAVAILABLE, "pod_unavailable"),
            Self::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "internal"),
        }
    }

    /// The seconds for `Retry-After`, if trying again can help.
    pub fn retry_after(self) -> Option<u32> {
        match self {
            Self::RateLimited | Self::Unavailable => Some(1),
            Self::Quota | Self::PodUnavailable => Some(10),
            _ => None,
        }
    }

    pub fn because(self, message: impl Into<String>) -> Error {
        Error { kind: self, message: message.into() }
    }

    pub fn fail<T>(self, message: impl Into<String>) -> Result<T> {
        Err(self.because(message))
    }
}

impl Error {
    /// A failure to `verb` a path in a sandbox.
    pub(crate) fn of_file(verb: &str, path: &str, cause: &io::Error) -> Self {
        let kind = match cause.kind() {
            ErrorKind::NotFound => Kind::NotFound,
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => Kind::Forbidden,
            ErrorKind::AlreadyExists | ErrorKind::DirectoryNotEmpty => Kind::Exists,
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Kind::NoSpace,
            _ => Kind::BadRequest,
        };
        kind.because(format!("cannot {verb} {}: {cause}", quoted(path)))
    }

    /// A failure of the server's own to `step`.
    pub(crate) fn of_host(step: &str, cause: impl std::fmt::Display) -> Self {
        Kind::Unavailable.because(format!("cannot {step}: {cause}"))
    }
}

/// The start of a client's text, for a message.
pub(crate) fn quoted(text: &str) -> String {
    format!("`{}`", Printable(&text.chars().take(200).collect::<String>()))
}

impl From<bulkhead_runtime::Error> for Error {
    fn from(error: bulkhead_runtime::Error) -> Self {
        match error {
            bulkhead_runtime::Error::Io { .. } => Kind::Unavailable.because(error.to_string()),
            _ => Kind::Refused.because(error.to_string()),
        }
    }
}

impl From<bulkhead_tools::Error> for Error {
    fn from(error: bulkhead_tools::Error) -> Self {
        Kind::Refused.because(error.to_string())
    }
}

impl From<bulkhead_fleet::Error> for Error {
    fn from(error: bulkhead_fleet::Error) -> Self {
        Kind::Unavailable.because(error.0)
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        Self::of_host("use the server's database", error)
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Kind::Internal.because(format!("the server's database has a damaged record: {error}"))
    }
}
