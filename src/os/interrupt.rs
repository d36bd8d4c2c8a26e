//! Ctrl-C and its relatives. The first asks for an orderly end. A second ends the program at once,
//! but never while it has something to undo.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};

pub use super::host::catch_interrupts as catch;

/// The conventional status of a program that Ctrl-C ended.
pub const STATUS: i32 = 130;

static COUNT: AtomicU32 = AtomicU32::new(0);
static SHIELDS: AtomicUsize = AtomicUsize::new(0);

pub fn is_requested() -> bool {
    COUNT.load(SeqCst) > 0
}

/// Counts an interrupt, and returns whether the handler should end the program. Signal-safe.
pub(super) fn note() -> bool {
    COUNT.fetch_add(1, SeqCst) > 0 && SHIELDS.load(SeqCst) == 0
}

/// Held while the system is in a state that must not outlive the program.
pub struct Shield(());

impl Shield {
    pub fn raise() -> Self {
        SHIELDS.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for Shield {
    fn drop(&mut self) {
        SHIELDS.fetch_sub(1, SeqCst);
    }
}
