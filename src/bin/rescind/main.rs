//! The `rescind` command: look at a store, recover it, and decide its prepared transactions.

mod arguments;
mod change;
mod look;
mod output;

use std::io::{self, Write};
use std::process::ExitCode;

use arguments::{Arguments, Command};
use clap::Parser;
use output::{Failure, Output};

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let mut out = Output::new(arguments.json);
    let result = match &arguments.command {
        Command::Status { root } => look::status(&mut out, root),
        Command::Prepared { root } => look::prepared(&mut out, root),
        Command::Dump { root, xid } => look::dump(&mut out, root, *xid),
        Command::Verify { root } => look::verify(&mut out, root),
        Command::Recover { root, accept_unvouched, wait } => {
            change::recover(&mut out, root, *accept_unvouched, wait.is_wanted())
        }
        Command::Commit { root, gid } => change::commit(&mut out, root, &gid.bytes()),
        Command::Rollback { root, gid, wait } => {
            change::rollback(&mut out, root, &gid.bytes(), wait.is_wanted())
        }
        Command::Abandon { root, path } => change::abandon(&mut out, root, path),
    };
    match result.and(out.flush()) {
        Ok(()) => return ExitCode::SUCCESS,
        // The reader has seen all that it wants, as `head` does.
        Err(Failure::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => {
            return ExitCode::SUCCESS;
        }
        Err(Failure::Output(error)) => {
            drop(writeln!(io::stderr(), "rescind: writing the output: {error}"))
        }
        Err(Failure::Store(error)) => out.report(&error),
    }
    ExitCode::FAILURE
}
