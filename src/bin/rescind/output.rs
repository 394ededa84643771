//! Printing each result as text or as JSON.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io::{self, BufWriter, Stdout, Write};
use std::os::unix::ffi::OsStrExt;

use rescind::ErrorKind;
use rescind::store::Error;
use serde_json::{Value, json};

pub enum Failure {
    Store(Error),
    Output(io::Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Store(error)
    }
}

pub type Outcome = Result<(), Failure>;

pub struct Output {
    pub is_json: bool,
    stdout: BufWriter<Stdout>,
}

impl Output {
    pub fn new(is_json: bool) -> Self {
        Self { is_json, stdout: BufWriter::new(io::stdout()) }
    }

    pub fn print(&mut self, text: impl Display, json: &Value) -> Outcome {
        let line: &dyn Display = if self.is_json { json } else { &text };
        writeln!(self.stdout, "{line}").map_err(Failure::Output)
    }

    pub fn flush(&mut self) -> Outcome {
        self.stdout.flush().map_err(Failure::Output)
    }

    /// The message goes to standard error; with `--json` the detail goes to standard output too.
    pub fn report(&mut self, error: &Error) {
        let _ = writeln!(io::stderr(), "rescind: {error}");
        if error.kind() == ErrorKind::Unrestored {
            let advice = "remove the cause and run `rescind recover`, or keep what is there with `rescind abandon`";
            let _ = writeln!(io::stderr(), "rescind: {advice}");
        }
        if self.is_json {
            let mut detail = json!({ "error": error.to_string(), "status": error.kind() as i32, "offset": error.offset(), "errno": error.errno() });
            add_bytes(&mut detail, "path", error.path().map(|path| path.as_os_str().as_bytes()));
            let _ = self.print("", &detail).and_then(|()| self.flush());
        }
    }
}

/// Bytes as text that cannot be mistaken for more of the output.
pub fn quoted(bytes: &[u8]) -> String {
    format!("{:?}", OsStr::from_bytes(bytes))
}

/// JSON cannot hold all bytes, so a name comes both readable and exact.
pub fn add_bytes(object: &mut Value, field: &str, bytes: Option<&[u8]>) {
    object[field] = json!(bytes.map(String::from_utf8_lossy));
    object[format!("{field}_hex")] = json!(bytes.map(hex::encode));
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
