//! The one way in which Bulkhead takes a mutex.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Takes it even if a holder has panicked, so that one thread's failure does not spread.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
