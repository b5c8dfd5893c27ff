//! What the servers of a fleet share. Kubernetes keeps it, and decides every race.
//!
//! Each pod renews a Lease with its address and load ([`Members`]). One Secret holds the fleet's
//! key and its tokens ([`State`]). Pods call each other over TLS that the key authenticates
//! ([`Identity`]).

pub mod bucket;
mod claims;
mod cluster;
mod identity;
mod members;
mod state;

pub use self::claims::{Claim, Claims, Standing};
pub use self::cluster::{Change, Cluster, follow};
pub use self::identity::{Identity, Key, Link, tag};
pub use self::members::{Load, Member, Members, Notice, Phase, RENEWAL, Share};
pub use self::state::State;

/// A failure of the cluster or of the store. Its text names the fix where there is one.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

/// The result of a call to the cluster or the store.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// A failure to do `step`, with the deepest reason that `cause` has.
    pub fn of(step: &str, cause: &(dyn std::error::Error + 'static)) -> Self {
        let root = std::iter::successors(Some(cause), |it| it.source()).last().unwrap_or(cause);
        Self(format!("cannot {step}: {root}"))
    }
}
