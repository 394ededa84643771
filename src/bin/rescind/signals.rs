//! The signals that ask a program to stop. They are only noted, so that `apply` can roll back first.

use std::rc::Rc;
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::SeqCst};

use libc::{SIG_DFL, SIG_IGN, SIGHUP, SIGINT, SIGQUIT, SIGTERM, c_int, sighandler_t};
use rescind::ErrorKind;
use serde_json::json;

use crate::output::{Failure, Outcome};

const STOPPING: [(c_int, &str); 4] =
    [(SIGHUP, "SIGHUP"), (SIGINT, "SIGINT"), (SIGQUIT, "SIGQUIT"), (SIGTERM, "SIGTERM")];

static FIRST: AtomicI32 = AtomicI32::new(0);
static COUNT: AtomicU32 = AtomicU32::new(0);

extern "C" fn note(signal: c_int) {
    let _ = FIRST.compare_exchange(0, signal, SeqCst, SeqCst);
    COUNT.fetch_add(1, SeqCst);
}

/// One that is ignored, as under `nohup`, stays so.
pub fn catch() {
    for (signal, _) in STOPPING {
        // SAFETY: the handler touches only atomics.
        unsafe {
            if libc::signal(signal, note as extern "C" fn(c_int) as sighandler_t) == SIG_IGN {
                libc::signal(signal, SIG_IGN);
            }
        }
    }
    // SAFETY: the default is no handler. If the parent ignored it, the check's status would be lost.
    unsafe { libc::signal(libc::SIGCHLD, SIG_DFL) };
    end_waits_after(0);
}

/// A wait for another process ends once more than so many signals have come.
pub fn end_waits_after(signals: u32) {
    rescind::store::set_interrupt(Some(Rc::new(move |_| count() > signals)));
}

pub fn count() -> u32 {
    COUNT.load(SeqCst)
}

pub fn first() -> Option<c_int> {
    Some(FIRST.load(SeqCst)).filter(|&signal| signal != 0)
}

/// Fails once one has come.
pub fn check() -> Outcome {
    let Some(&(signal, name)) = STOPPING.iter().find(|&&(signal, _)| Some(signal) == first())
    else {
        return Ok(());
    };
    Err(Failure::new(ErrorKind::Interrupted, format_args!("interrupted by signal {name}")).with(
        |refusal| {
            (refusal.signal, refusal.json["reason"], refusal.json["signal"]) =
                (Some(signal), json!("signal"), json!(signal));
        },
    ))
}

/// A shell stops its script only if the command died of the signal.
pub fn die_of(signal: c_int) {
    // SAFETY: neither call touches this program's memory.
    unsafe {
        libc::signal(signal, SIG_DFL);
        libc::raise(signal);
    }
}
