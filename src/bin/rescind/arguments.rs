//! The command line.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{ArgMatches, Args, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::undoing::Undo;

/// Changes files as one transaction, and looks at, recovers and decides the transactions of a store.
///
/// status, prepared, kept, dump and verify change nothing. Exit status: 0 on success, 1 on failure,
/// 2 for a mistake in the command line.
#[derive(Parser)]
#[command(name = "rescind", version)]
pub struct Arguments {
    /// Print JSON: one object a line
    #[arg(long, global = true)]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

impl Arguments {
    /// Exits after a mistake.
    pub fn read() -> Self {
        let matches = Self::command().get_matches();
        let mut arguments = Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        if let (Command::Apply(apply), Some((_, matches))) =
            (&mut arguments.command, matches.subcommand())
        {
            apply.order_steps(matches);
        }
        arguments
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Run steps in order as one transaction, and commit if a check command succeeds
    ///
    /// A path to change is from ROOT, unless it is absolute, starts with ./ or ../, or leads into
    /// ROOT from outside. If a step or the check fails, or a signal comes, all is rolled back.
    Apply(Apply),
    /// Show the unfinished transactions, the stuck paths, what is kept, and the disk in use
    Status(Root),
    /// List the prepared transactions, oldest first
    Prepared(Root),
    /// List what undo has set aside or abandoned
    Kept(Root),
    /// Show an unfinished transaction's records, newest first
    #[command(override_usage = "rescind dump [OPTIONS] [ROOT] <TRANSACTION>")]
    Dump(Name),
    /// Check the checkpoint, the key index and every record
    Verify(Root),
    /// Abort what has no decision, and undo its file operations
    Recover {
        #[command(flatten)]
        root: Root,
        /// Go on although the machine restarted while the store was in use at process durability
        #[arg(long)]
        accept_unvouched: bool,
        #[command(flatten)]
        wait: Wait,
    },
    /// Commit a prepared transaction
    #[command(override_usage = "rescind commit [OPTIONS] [ROOT] <TRANSACTION>")]
    Commit(Name),
    /// Roll a prepared transaction back
    #[command(override_usage = "rescind rollback [OPTIONS] [ROOT] <TRANSACTION>")]
    Rollback {
        #[command(flatten)]
        name: Name,
        #[command(flatten)]
        wait: Wait,
    },
    /// Give up on undo that keeps failing, and leave what is there now
    #[command(override_usage = "rescind abandon [OPTIONS] [ROOT] <PATH>")]
    Abandon(Place),
    /// Move what is kept back to where it was; whatever is there now is kept in turn
    #[command(override_usage = "rescind put-back [OPTIONS] [ROOT] <PATH>")]
    PutBack(Place),
}

#[derive(Args)]
pub struct Root {
    /// The directory that holds .rescind, or any beneath it
    #[arg(default_value = ".")]
    pub root: PathBuf,
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("step").required(true).multiple(true))]
pub struct Apply {
    /// The directory to work beneath; a store is made there unless it lies in one already
    pub root: PathBuf,
    /// Copy a file or a tree, with modes, times, links and holes, and make it PATH in one step
    #[arg(long, group = "step", num_args = 2, value_names = ["SOURCE", "PATH"])]
    put: Vec<PathBuf>,
    /// Remove a file, a link or a whole tree
    #[arg(long, group = "step", value_name = "PATH")]
    remove: Vec<PathBuf>,
    /// Rename a file or a tree
    #[arg(long = "move", group = "step", num_args = 2, value_names = ["OLD", "NEW"])]
    moves: Vec<PathBuf>,
    #[arg(skip)]
    pub steps: Vec<Step>,
    /// Leave the decision to `rescind commit` or `rescind rollback`
    #[arg(long, value_name = "GID")]
    pub prepare: Option<OsString>,
    /// What `rescind status` calls the transaction
    #[arg(long)]
    pub label: Option<OsString>,
    /// How long a step may wait for another transaction that has its path
    #[arg(long, value_name = "SECONDS", default_value = "0", value_parser = seconds)]
    pub timeout: Duration,
    /// Say what would be done, and change and run nothing
    #[arg(long)]
    pub dry_run: bool,
    /// A command that sees the changes, and must exit with 0
    #[arg(last = true)]
    pub check: Vec<OsString>,
}

#[derive(Clone)]
pub enum Step {
    Put { source: PathBuf, path: PathBuf },
    Remove { path: PathBuf },
    Move { old: PathBuf, new: PathBuf },
}

impl Apply {
    fn order_steps(&mut self, matches: &ArgMatches) {
        let places =
            |option, width| matches.indices_of(option).into_iter().flatten().step_by(width);
        let puts = self
            .put
            .chunks(2)
            .map(|pair| Step::Put { source: pair[0].clone(), path: pair[1].clone() });
        let removals = self.remove.iter().map(|path| Step::Remove { path: path.clone() });
        let moves = self
            .moves
            .chunks(2)
            .map(|pair| Step::Move { old: pair[0].clone(), new: pair[1].clone() });
        let mut steps: Vec<_> = places("put", 2).zip(puts).collect();
        steps.extend(places("remove", 1).zip(removals).chain(places("moves", 2).zip(moves)));
        steps.sort_by_key(|&(place, _)| place);
        self.steps = steps.into_iter().map(|(_, step)| step).collect();
    }
}

fn seconds(text: &str) -> Result<Duration, Box<dyn std::error::Error + Send + Sync>> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

/// ROOT may be left out, and then the first word is the other. Clap's own way of saying so breaks
/// `ROOT --hex GID`.
fn split<'w>(first: &'w OsStr, second: &'w Option<OsString>) -> (&'w Path, &'w OsStr) {
    second.as_deref().map_or((".".as_ref(), first), |second| (first.as_ref(), second))
}

#[derive(Args)]
pub struct Place {
    /// The directory that holds .rescind, or any beneath it [default: .]
    #[arg(value_name = "ROOT")]
    first: OsString,
    /// As `status` shows it, or as the shell knows it; a directory stands for all beneath it
    #[arg(value_name = "PATH")]
    second: Option<OsString>,
}

impl Place {
    pub fn root(&self) -> &Path {
        split(&self.first, &self.second).0
    }

    pub fn path(&self) -> &Path {
        split(&self.first, &self.second).1.as_ref()
    }
}

#[derive(Args)]
pub struct Name {
    /// The directory that holds .rescind, or any beneath it [default: .]
    #[arg(value_name = "ROOT")]
    first: OsString,
    /// Its GID, or else its xid, as `status` shows them
    #[arg(value_name = "TRANSACTION")]
    second: Option<OsString>,
    /// It is a GID in hexadecimal, as in the JSON's gid_hex
    #[arg(long)]
    hex: bool,
}

impl Name {
    pub fn root(&self) -> &Path {
        split(&self.first, &self.second).0
    }

    fn typed(&self) -> &OsStr {
        split(&self.first, &self.second).1
    }

    pub fn as_gid(&self) -> Vec<u8> {
        if !self.hex {
            return self.typed().as_bytes().to_vec();
        }
        hex::decode(self.typed().as_bytes()).unwrap_or_else(|error| {
            let message = format!("the GID is not hexadecimal: {error}");
            Arguments::command().error(clap::error::ErrorKind::InvalidValue, message).exit()
        })
    }

    pub fn as_xid(&self) -> Option<u64> {
        self.typed().to_str().filter(|_| !self.hex)?.parse().ok()
    }
}

#[derive(Args)]
pub struct Wait {
    /// Return before the files are restored; whoever next opens the store settles them
    #[arg(long)]
    no_wait: bool,
    /// Move other programs' files out of undo's way, and keep them
    #[arg(long, conflicts_with = "no_wait")]
    set_aside: bool,
}

impl Wait {
    pub fn undo(&self) -> Option<Undo> {
        (!self.no_wait).then_some(if self.set_aside { Undo::SettingAside } else { Undo::Plain })
    }
}
