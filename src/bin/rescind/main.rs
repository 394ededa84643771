//! The `rescind` command: change files as one transaction; look at a store, recover it, and decide
//! its prepared transactions.

mod apply;
mod arguments;
mod change;
mod check;
mod copy;
mod finding;
mod look;
mod output;
mod plan;
mod signals;
mod undoing;

use std::io::{self, Write};
use std::process::ExitCode;

use arguments::{Arguments, Command, Root};
use finding::Site;
use output::{Failure, Outcome, Output};
use undoing::Undo;

fn run(out: &mut Output, command: &Command) -> Outcome {
    let site = |root: &Root| Site::find(&root.root, |_| true);
    match command {
        Command::Apply(arguments) => apply::apply(out, arguments),
        Command::Status { root } => look::status(out, &site(root)?),
        Command::Prepared { root } => look::prepared(out, &site(root)?),
        Command::Kept { root } => look::kept(out, &site(root)?),
        Command::Dump { root, name } => look::dump(out, &site(root)?, name),
        Command::Verify { root } => look::verify(out, &site(root)?),
        Command::Recover { root, accept_unvouched, set_aside, wait } => {
            let undo = if *set_aside { Undo::SettingAside } else { Undo::Plain };
            change::recover(out, &site(root)?, *accept_unvouched, wait.is_wanted().then_some(undo))
        }
        Command::Commit { root, name } => change::commit(out, &site(root)?, name),
        Command::Rollback { root, name, wait } => {
            change::rollback(out, &site(root)?, name, wait.is_wanted())
        }
        Command::Abandon { root, path } => change::abandon(out, &site(root)?, path),
        Command::PutBack { root, path } => change::put_back(out, &site(root)?, path),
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
