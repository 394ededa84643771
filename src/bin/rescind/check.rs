//! Running the command on which `apply`'s commit depends.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use rescind::ErrorKind;
use serde_json::json;

use crate::output::{Failure, Outcome};
use crate::signals;

/// How long a check has to stop, once it has been passed a signal.
const GRACE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

/// With `spares_stdout`, what it prints goes to standard error.
pub fn run(words: &[OsString], spares_stdout: bool) -> Outcome {
    let Some((program, arguments)) = words.split_first() else { return Ok(()) };
    let mut command = Command::new(program);
    command.args(arguments);
    if spares_stdout {
        command.stdout(io::stderr());
    }
    // In a group of its own a signal reaches all that it starts, but it could not use a terminal.
    let has_group = File::open("/dev/tty").is_err();
    if has_group {
        command.process_group(0);
    }
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe {
        command.pre_exec(|| {
            Ok(rustix::process::set_parent_process_death_signal(Some(
                rustix::process::Signal::TERM,
            ))?)
        });
    }
    let ended = command.spawn().and_then(|mut child| wait(&mut child, has_group));
    signals::check()?;
    let how = match &ended {
        Ok(status) if status.success() => return Ok(()),
        Ok(status) => format!("failed ({status})"),
        Err(error) => format!("could not be run: {error}"),
    };
    let status = ended.ok();
    Err(Failure::new(ErrorKind::State, format_args!("the check {program:?} {how}")).with(
        |refusal| {
            refusal.json["reason"] = json!("check");
            refusal.json["check_status"] = json!(status.and_then(|status| status.code()));
            refusal.json["check_signal"] = json!(status.and_then(|status| status.signal()));
        },
    ))
}

/// Passes a signal on. After a second one, or the grace, it kills the check.
fn wait(child: &mut Child, has_group: bool) -> io::Result<ExitStatus> {
    let target = if has_group { -(child.id() as i32) } else { child.id() as i32 };
    // SAFETY: it touches no memory, and the child has not been reaped, so the number is still its own.
    let send = |signal| unsafe { libc::kill(target, signal) };
    let (start, mut passed_on) = (Instant::now(), None::<Instant>);
    loop {
        match (signals::first(), passed_on) {
            (Some(signal), None) => {
                send(signal);
                passed_on = Some(Instant::now());
            }
            (_, Some(since)) if signals::count() > 1 || since.elapsed() > GRACE => {
                send(libc::SIGKILL);
            }
            _ => {}
        }
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        std::thread::sleep((start.elapsed() / 8).min(LONGEST_PAUSE));
    }
}
