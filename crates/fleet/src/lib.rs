//! What the servers of a fleet share.
