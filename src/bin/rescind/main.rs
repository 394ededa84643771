//! The `rescind` command: change files as one transaction; look at a store, recover it, and decide
//! its prepared transactions.

mod apply;
mod arguments;
mod change;
mod check;
mod copy;
mod finding;
mod look;
mod neighbours;
mod output;
mod plan;
mod signals;
mod signs;
mod undoing;

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use arguments::{Arguments, Command, Root};
use finding::Site;
use output::{Failure, Outcome, Output};

fn run(out: &mut Output, command: &Command) -> Outcome {
    let site = |root: &Path| Site::find(root, |_| true);
    match command {
        Command::Apply(arguments) => apply::apply(out, arguments),
        Command::Status(Root { root }) => look::status(out, &site(root)?),
        Command::Prepared(Root { root }) => look::prepared(out, &site(root)?),
        Command::Kept(Root { root }) => look::kept(out, &site(root)?),
        Command::Dump(name) => look::dump(out, &site(name.root())?, name),
        Command::Verify(Root { root }) => look::verify(out, &site(root)?),
        Command::Recover { root: Root { root }, accept_unvouched, wait } => {
            change::recover(out, &site(root)?, *accept_unvouched, wait.undo())
        }
        Command::Commit(name) => change::commit(out, &site(name.root())?, name),
        Command::Rollback { name, wait } => {
            change::rollback(out, &site(name.root())?, name, wait.undo())
        }
        Command::Abandon(place) => change::abandon(out, &site(place.root())?, place.path()),
        Command::PutBack(place) => change::put_back(out, &site(place.root())?, place.path()),
    }
}

fn main() -> ExitCode {
    let arguments = Arguments::read();
    let mut out = Output::new(arguments.json);
    match run(&mut out, &arguments.command).and(out.flush()) {
        Ok(()) => return ExitCode::SUCCESS,
        // The reader has seen all that it wants, as `head` does.
        Err(Failure::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => {
            return ExitCode::SUCCESS;
        }
        Err(Failure::Output(error)) => {
            drop(writeln!(io::stderr(), "rescind: writing the output: {error}"))
        }
        Err(Failure::Refused(mut refusal)) => {
            out.report(&mut refusal);
            refusal.signal.into_iter().for_each(signals::die_of);
        }
    }
    ExitCode::FAILURE
}
