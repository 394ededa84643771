//! Printing each result as text or as JSON.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io::{self, BufWriter, Stdout, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use indicatif::{ProgressBar, ProgressStyle};
use rescind::ErrorKind;
use rescind::files::{Kept, Remedy, Stuck};
use rescind::store::Error;
use serde_json::{Value, json};

pub enum Failure {
    Refused(Box<Refusal>),
    Output(io::Error),
}

/// Why a command failed.
pub struct Refusal {
    pub message: String,
    /// The lines that follow it.
    pub notes: Vec<String>,
    pub json: Value,
    /// The signal that the command is to die of.
    pub signal: Option<i32>,
}

impl Failure {
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        let mut json = json!({ "status": kind as i32, "offset": null, "errno": null });
        add_path(&mut json, "path", None);
        Self::Refused(Box::new(Refusal {
            message: message.to_string(),
            notes: Vec::new(),
            json,
            signal: None,
        }))
    }

    pub fn io(path: &Path, error: io::Error) -> Self {
        Self::new(ErrorKind::Io, format_args!("{path:?}: {error}")).with(|refusal| {
            refusal.json["errno"] = json!(error.raw_os_error());
            add_path(&mut refusal.json, "path", Some(path));
        })
    }

    pub fn with(mut self, change: impl FnOnce(&mut Refusal)) -> Self {
        if let Self::Refused(refusal) = &mut self {
            change(refusal);
        }
        self
    }

    pub fn listing_stuck(self, stuck: &[Stuck]) -> Self {
        self.with(|refusal| {
            let (lines, objects): (Vec<_>, Vec<_>) = stuck.iter().map(describe_stuck).unzip();
            refusal.notes.extend(lines);
            refusal.json["stuck"] = objects.into();
        })
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::new(error.kind(), &error).with(|refusal| {
            (refusal.json["offset"], refusal.json["errno"]) =
                (json!(error.offset()), json!(error.errno()));
            add_path(&mut refusal.json, "path", error.path());
        })
    }
}

pub type Outcome<T = ()> = Result<T, Failure>;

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
    pub fn report(&mut self, refusal: &mut Refusal) {
        for line in [&refusal.message].into_iter().chain(&refusal.notes) {
            let _ = writeln!(io::stderr(), "rescind: {line}");
        }
        if self.is_json {
            refusal.json["error"] = json!(refusal.message);
            let _ = self.print("", &refusal.json).and_then(|()| self.flush());
        }
    }
}

pub fn describe_stuck(stuck: &Stuck) -> (String, Value) {
    let Stuck { xid, path, cause, .. } = stuck;
    let (remedy, advice) = match stuck.remedy {
        Remedy::SetAside => (
            "set aside",
            "`rescind recover --set-aside` keeps what is in the way and finishes the undo; `rescind abandon` leaves it in place",
        ),
        Remedy::Abandon => (
            "abandon",
            "bring the file back and run `rescind recover`, or give up on this path with `rescind abandon`",
        ),
        _ => (
            "retry",
            "remove the cause and run `rescind recover`, or give up on this path with `rescind abandon`",
        ),
    };
    let mut json = json!({ "xid": xid, "cause": cause, "remedy": remedy, "advice": advice });
    add_path(&mut json, "path", Some(path));
    (format!("{path:?} is stuck in transaction {xid}: {cause}\n  {advice}"), json)
}

pub fn describe_kept(kept: &Kept) -> (String, Value) {
    let mut json = json!({ "is_partial": kept.is_partial });
    add_path(&mut json, "path", kept.path.as_deref());
    add_path(&mut json, "location", Some(&kept.location));
    let what = kept
        .path
        .as_ref()
        .map_or("a file whose path is unknown".into(), |path| format!("{path:?}"));
    let part = if kept.is_partial { "part of " } else { "" };
    (format!("{part}{what} is kept as {:?}", kept.location), json)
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

pub fn add_path(object: &mut Value, field: &str, path: Option<&Path>) {
    add_bytes(object, field, path.map(|path| path.as_os_str().as_bytes()));
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// It shows only on a terminal, and goes when it is dropped.
pub fn progress_bar(template: &str, length: u64) -> ProgressBar {
    let style =
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(length).with_style(style)
}
