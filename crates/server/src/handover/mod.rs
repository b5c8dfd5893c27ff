//! Moves sandboxes between the pods of a fleet, through its store.

use crate::error::Result;
use crate::http::Shared;

/// Call once, before the pod is ready. It is called again if it fails.
pub async fn start(_manager: &Shared) -> Result<()> {
    Ok(())
}

/// Hands over what it can. Says whether nothing of the fleet's is left on this pod.
pub async fn drain(_manager: &Shared) -> bool {
    false
}

/// The pod that holds the claim on a sandbox that is not here.
pub async fn holder(_manager: &Shared, _id: &str) -> Result<Option<String>> {
    Ok(None)
}
