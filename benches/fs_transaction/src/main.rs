//! `peer DIRECTORY TEXT` gives every file in the directory that text, in one change set.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

use fs_transaction::exec::block_on;
use fs_transaction::{ChangeSet, StdFs};

fn main() -> Result<(), Box<dyn Error>> {
    let [_, directory, text] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: peer DIRECTORY TEXT".into());
    };
    let mut changes = ChangeSet::new();
    for entry in fs::read_dir(directory)? {
        changes.write(entry?.file_name(), text.as_str());
    }
    Ok(block_on(changes.apply(&StdFs, Path::new(directory)))?)
}
