//! Machines that are set up in ways that are unusual, but real.

use std::fs;
use std::process::Command;

use rescind::ErrorKind;
use rescind::files::DEFAULT_MODE;
use rescind::store::{Durability, Scope};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::child::{Child, killed_after, wait_until};
use crate::costs::{log_pages, pull_all};
use crate::place::{Place, can, is_root, quiet};

#[test]
fn an_overlay_whose_inode_numbers_do_not_last_is_refused_by_name() {
    for (xino, is_refused) in [("off", true), ("on", false)] {
        let mut place = Place::with(&["lower/", "upper/", "work/", "merged/"]);
        if !place.mount(&["-t", "tmpfs", "tmpfs"], "lower") {
            return;
        }
        let [lower, upper, work] =
            ["lower", "upper", "work"].map(|name| place.at(name).display().to_string());
        let options = format!("lowerdir={lower},upperdir={upper},workdir={work},xino={xino}");
        if place.mount(&["-t", "overlay", "-o", &options, "overlay"], "merged") {
            let refusal = rescind::open(place.at("merged"), quiet()).err();
            assert_eq!(refusal.is_some(), is_refused, "{refusal:?}");
            assert!(refusal.is_none_or(|error| error.kind() == ErrorKind::Unsupported
                && error.to_string().contains("xino=on")));
        }
    }
}

/// Runs a test of this program in a process of its own, which has read nothing of `/proc` yet.
pub fn fresh_process(program: &std::path::Path, test: &str) -> Command {
    let mut command = Command::new(program);
    command
        .args(["--exact", "--ignored", "--nocapture", "--quiet", test])
        .stdout(std::process::Stdio::null());
    command
}

#[test]
#[ignore = "another test runs it"]
fn without_a_boot_id() {
    // SAFETY: no descriptor table is unshared.
    unsafe { unshare_unsafe(UnshareFlags::FS | UnshareFlags::NEWNS) }.unwrap();
    for arguments in
        [&["--make-rprivate", "/"][..], &["-t", "proc", "-o", "subset=pid", "proc", "/proc"]]
    {
        assert!(Command::new("mount").args(arguments).status().unwrap().success());
    }
    assert!(!fs::exists("/proc/sys").unwrap());
    for durability in [Durability::Power, Durability::Process] {
        let (place, options) = (Place::with(&["file"]), quiet().durability(durability));
        killed_after(&place, options.clone(), |store| {
            let mut transaction = log_pages(store, 0..10);
            transaction.replace("file", b"new").map(|()| transaction).unwrap()
        });
        let store = rescind::open(&place.root, options).unwrap();
        assert_eq!(pull_all(&store, Scope::Any), 10);
        store.drain().unwrap();
        assert_eq!(place.read("file"), "file");
    }
}

#[test]
fn proc_may_show_only_processes() {
    if can(
        is_root()
            && Command::new("unshare").args(["-m", "true"]).status().is_ok_and(|run| run.success()),
        "a mount namespace",
    ) {
        let program = std::env::current_exe().unwrap();
        assert!(fresh_process(&program, "setups::without_a_boot_id").status().unwrap().success());
    }
}

#[test]
fn the_first_thread_may_have_ended() {
    let place = Place::with(&["file"]);
    let root = place.root.clone();
    let child = Child::start(|| {
        std::thread::spawn(move || {
            wait_until(|| !fs::exists("/proc/self/fd/2").unwrap_or(false));
            let work = || {
                let mut transaction = rescind::open(root, quiet())?.begin()?;
                transaction.create("new", b"new", 0o600)?;
                transaction.setxattr("file", b"user.note", b"x")?;
                transaction.chmod("file", 0o640)?;
                transaction.commit()
            };
            // SAFETY: it ends the process.
            unsafe { libc::_exit(work().is_err().into()) }
        });
        // SAFETY: it ends only this thread, as `pthread_exit` would.
        unsafe { libc::syscall(libc::SYS_exit, 0) };
    });
    child.join();
    assert_eq!((place.read("new"), place.mode("file")), ("new".into(), 0o640));
}

#[test]
fn a_file_of_the_default_mode_gets_all_that_a_default_acl_grants() {
    let place = Place::with(&["shared/"]);
    let entry = |tag: u16, id: u32| {
        [&tag.to_le_bytes()[..], &6u16.to_le_bytes(), &id.to_le_bytes()].concat()
    };
    let entries = [(1, u32::MAX), (2, 4321), (4, u32::MAX), (0x10, u32::MAX), (0x20, u32::MAX)];
    let acl =
        [vec![2, 0, 0, 0], entries.into_iter().flat_map(|(tag, id)| entry(tag, id)).collect()]
            .concat();
    let set = rustix::fs::setxattr(
        place.at("shared"),
        "system.posix_acl_default",
        &acl,
        rustix::fs::XattrFlags::empty(),
    );
    if can(set.is_ok(), "ACLs") {
        let mut transaction = place.open().begin().unwrap();
        transaction
            .create("shared/ours", b"", DEFAULT_MODE)
            .and_then(|()| transaction.commit())
            .unwrap();
        fs::write(place.at("shared/theirs"), "").unwrap();
        let tree = place.tree().without_history();
        let [ours, theirs] =
            ["shared/ours", "shared/theirs"].map(|path| tree.0[std::path::Path::new(path)].alone());
        assert_eq!((ours, place.mode("shared/ours")), (theirs, 0o666));
    }
}

#[test]
fn a_release_that_cannot_share_the_store_is_named() {
    use std::os::unix::fs::FileExt;
    let place = Place::new();
    let _store = place.open();
    let shared = fs::File::options().write(true).open(place.at(".rescind/shared")).unwrap();
    shared.write_all_at(b"9.8.7\0", 72).unwrap();
    for (layout, name) in [(b"RSCDshm1", "0.1"), (b"RSCDshm9", "9.8.7")] {
        shared.write_all_at(layout, 0).unwrap();
        let error = rescind::open(&place.root, quiet()).unwrap_err();
        assert!(error.kind() == ErrorKind::Version && error.to_string().contains(name), "{error}");
    }
}
