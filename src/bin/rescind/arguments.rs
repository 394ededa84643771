//! The command line.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use clap::{Args, CommandFactory, Parser, Subcommand};
use rescind::store::{Access, Options, Result, Store};

/// Looks at, recovers and decides the transactions of a rescind store.
///
/// status, prepared, dump and verify change nothing. Exit status: 0 on success, 1 on failure, 2 for
/// a mistake in the command line.
#[derive(Parser)]
#[command(name = "rescind", version)]
pub struct Arguments {
    /// Print JSON: one object a line
    #[arg(long, global = true)]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Show the store's counters and its unfinished transactions
    Status {
        #[command(flatten)]
        root: Root,
    },
    /// List the prepared transactions, oldest first
    Prepared {
        #[command(flatten)]
        root: Root,
    },
    /// Show an unfinished transaction's records, newest first
    Dump {
        #[command(flatten)]
        root: Root,
        /// The transaction, as `status` shows it
        xid: u64,
    },
    /// Check the checkpoint, the key index and every record
    Verify {
        #[command(flatten)]
        root: Root,
    },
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
    Commit {
        #[command(flatten)]
        root: Root,
        #[command(flatten)]
        gid: Gid,
    },
    /// Roll a prepared transaction back
    Rollback {
        #[command(flatten)]
        root: Root,
        #[command(flatten)]
        gid: Gid,
        #[command(flatten)]
        wait: Wait,
    },
    /// Give up on undo that keeps failing, and leave what is there now
    Abandon {
        #[command(flatten)]
        root: Root,
        /// The path that the error named, from the root
        path: PathBuf,
    },
}

#[derive(Args)]
pub struct Root {
    /// The directory that holds .rescind
    root: PathBuf,
}

impl Root {
    pub fn open(&self, access: Access, accept_unvouched: bool) -> Result<Store> {
        let root =
            if self.root.ends_with(".rescind") { self.root.join("..") } else { self.root.clone() };
        rescind::open(
            root,
            Options::default().access(access).worker(false).accept_unvouched(accept_unvouched),
        )
    }
}

#[derive(Args)]
pub struct Gid {
    /// The transaction's global identifier
    gid: OsString,
    /// The GID is in hexadecimal, as in the JSON's gid_hex
    #[arg(long)]
    hex: bool,
}

impl Gid {
    pub fn bytes(&self) -> Vec<u8> {
        if !self.hex {
            return self.gid.as_bytes().to_vec();
        }
        hex::decode(self.gid.as_bytes()).unwrap_or_else(|error| {
            let message = format!("the GID is not hexadecimal: {error}");
            Arguments::command().error(clap::error::ErrorKind::InvalidValue, message).exit()
        })
    }
}

#[derive(Args)]
pub struct Wait {
    /// Return before the files are restored; whoever next opens the store settles them
    #[arg(long)]
    no_wait: bool,
}

impl Wait {
    pub fn is_wanted(&self) -> bool {
        !self.no_wait
    }
}
