//! The signals that ask a program to stop. They are only noted, so that `apply` can roll back first.

use std::rc::Rc;
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::SeqCst};

use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, c_int};
use rescind::ErrorKind;
use serde_json::json;
use signal_hook::low_level::{emulate_default_handler, register, signal_name};

use crate::output::{Failure, Outcome};

static FIRST: AtomicI32 = AtomicI32::new(0);
static COUNT: AtomicU32 = AtomicU32::new(0);

fn note(signal: c_int) {
    let _ = FIRST.compare_exchange(0, signal, SeqCst, SeqCst);
    COUNT.fetch_add(1, SeqCst);
}

fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeros are a valid action, and with no new one the call only fills that in.
    unsafe {
        let mut old: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut old) == 0
            && old.sa_sigaction == libc::SIG_IGN
    }
}

/// One that is ignored, as under `nohup`, stays so.
pub fn catch() {
    for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM].into_iter().filter(|&each| !is_ignored(each)) {
        // SAFETY: the action touches only atomics.
        unsafe { register(signal, move || note(signal)) }.expect("these signals can be caught");
    }
    // SAFETY: the default is no handler. If the parent ignored it, the check's status would be lost.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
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
    let Some((signal, name)) = first().zip(first().and_then(signal_name)) else { return Ok(()) };
    Err(Failure::new(ErrorKind::Interrupted, format_args!("interrupted by signal {name}")).with(
        |refusal| {
            (refusal.signal, refusal.json["reason"], refusal.json["signal"]) =
                (Some(signal), json!("signal"), json!(signal));
        },
    ))
}

/// A shell stops its script only if the command died of the signal.
pub fn die_of(signal: c_int) {
    let _ = emulate_default_handler(signal);
}
