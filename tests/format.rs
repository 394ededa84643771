//! What was stored with a release opens, whole, in every later one. The samples in tests/format are
//! never rewritten: `cargo test --test format -- --ignored` adds those of a new release.

#[expect(dead_code, reason = "the rest serves the undo tests")]
#[path = "undo/host.rs"]
mod host;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use host::bytes_of;
use rescind::pages::{Guard, Pages, View};
use rescind::prepared::{Entry, Table, spill};
use rescind::store::{Access, Options, Phase, Scope, Store, Transaction};
use rescind::undo::{Chain, Host, Log, NewRecord, Tracker};
use rescind::{ErrorKind, Line, Region};
use tempfile::TempDir;

/// The folder `1` is that of release 0.1. All have format version 1.
const NEWEST: &str = "0.3";

const PRIVATE: &str = ".rescind/.private-00112233445566778899aabbccddeeff";

fn sample(version: &str, name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format").join(version).join(name)
}

fn tar(directory: &Path, options: &str, archive: &Path, rest: &[&str]) {
    let status =
        Command::new("tar").current_dir(directory).arg(options).arg(archive).args(rest).status();
    assert!(status.unwrap().success());
}

fn unpack(version: &str, name: &str) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    tar(root.path(), "-xzf", &sample(version, name), &["--no-same-owner", "--same-permissions"]);
    root
}

fn open(root: &TempDir, access: Access) -> Store {
    rescind::open(root, Options::default().worker(false).access(access)).unwrap()
}

/// Confirms all of a scope's records, and gives their payloads in order.
fn undo(store: &Store, scope: Scope) -> String {
    let mut payloads = Vec::new();
    while let Some(batch) = store.pull(scope, 1).unwrap() {
        payloads.push(String::from_utf8(batch.records()[0].payload().to_vec()).unwrap());
        batch.confirm(1).unwrap();
    }
    payloads.join(", ")
}

/// Each file and directory but the store's, with a file's mode and contents.
fn listing(root: &TempDir) -> String {
    let describe = |name: &str| {
        let stat = fs::metadata(root.path().join(name)).ok()?;
        let contents = fs::read_to_string(root.path().join(name));
        let file = contents.map(|contents| format!(" {:o} {contents}", stat.mode() & 0o777));
        Some(format!("{name}{}", file.unwrap_or_default()))
    };
    let names = ["d/a", "d/b", "d/e", "gone", "half", "made", "renamed", "settled", "swapped"];
    Vec::from_iter(names.into_iter().filter_map(describe)).join(", ")
}

fn check_store(root: &TempDir, commit_files: bool) {
    let store = open(root, Access::Existing);
    assert!(store.verify().unwrap() > 0);
    let unfinished = store.unfinished().unwrap();
    let found: Vec<_> = unfinished.iter().map(|each| (each.phase, each.records)).collect();
    let (aborted, prepared) = (Phase::Aborted, Phase::Prepared);
    assert_eq!(found, [(aborted, 5), (prepared, 1), (prepared, 9), (prepared, 1), (aborted, 2)]);
    assert_eq!(store.prepared().unwrap(), [&b"pages"[..], b"files \xFF", b"owner"]);

    let mut chain = Vec::new();
    let mut note = |what, path: &[u8]| chain.push(format!("{what} {}", path.escape_ascii()));
    let visit = |found: &rescind::store::Described<'_>| {
        note(found.what, if found.what == "scratch" { b"" } else { found.path.as_ref().unwrap() });
        true
    };
    store.dump(unfinished[2].xid, visit).unwrap();
    let expected = "remove gone, rename d/b, replace d/a, attribute d/a, contents d/a, \
                    mode d/a, create d/e, scratch , share d";
    assert_eq!(chain.join(", "), expected);

    assert_eq!(undo(&store, Scope::Key(1)), "", "committed");
    assert_eq!(undo(&store, Scope::Key(3)), "", "settled already");
    assert_eq!(undo(&store, Scope::Key(4)), "tied");
    assert_eq!(undo(&store, Scope::Key(2)), "second, first");
    assert_eq!(undo(&store, Scope::Any), "unfinished");
    let mut transaction = store.begin().unwrap();
    let taken = transaction.append(NewRecord::page_image(&6, 0, b"")).unwrap_err();
    assert_eq!((taken.kind(), taken.owner()), (ErrorKind::Conflict, Some(unfinished[1].xid)));
    transaction.commit().unwrap();
    store.rollback_prepared(b"pages", false).unwrap();
    assert_eq!(undo(&store, Scope::Key(6)), "prepared");

    let taken = store.begin().unwrap().unlink("d/b").unwrap_err();
    assert_eq!((taken.kind(), taken.owner()), (ErrorKind::Conflict, Some(unfinished[2].xid)));
    store.settle("swapped").unwrap();
    assert_eq!(fs::read(root.path().join("swapped")).unwrap(), b"old");
    let decided = if commit_files {
        store.commit_prepared(b"files \xFF").map(|()| "d/b 600 replaced, d/e")
    } else {
        store.rollback_prepared(b"files \xFF", false).map(|()| "d/a 644 original, gone 644 old")
    };
    // The sample is root's, to whom only root can give a file back.
    if rustix::process::geteuid().is_root() {
        store.rollback_prepared(b"owner", true).unwrap();
        assert_eq!(fs::metadata(root.path().join("owned")).unwrap().uid(), 1);
    } else {
        store.commit_prepared(b"owner").unwrap();
    }
    store.drain().unwrap();
    let undone = "half 644 old, settled 644 old, swapped 644 old";
    assert_eq!(listing(root), format!("{}, {undone}", decided.unwrap()));
    assert!(!root.path().join(format!(".rescind/hold-{}", unfinished[2].xid)).exists());
    assert_eq!(store.unfinished().unwrap(), []);
}

#[test]
fn stores_of_version_1_open() {
    for name in ["killed.tar.gz", "closed.tar.gz"] {
        for release in ["1", "0.2", "0.3"] {
            check_in_each_way(release, name, check_store);
        }
    }
    for release in ["0.2", "0.3"] {
        check_in_each_way(release, "trees_and_pages.tar.gz", check_trees_and_pages);
    }
    check_in_each_way("0.3", "private_and_erased.tar.gz", check_private_and_erased);
    check_in_each_way("0.3", "idle.tar.gz", check_idle);
    check_in_each_way("0.3", "half_abandoned.tar.gz", check_half_abandoned);
}

fn check_in_each_way(release: &str, name: &str, check: fn(&TempDir, bool)) {
    for commits in [false, true] {
        check(&unpack(release, name), commits);
        let without_index = unpack(release, name);
        let home = if name.starts_with("private") { PRIVATE } else { ".rescind" };
        fs::remove_file(without_index.path().join(home).join("index")).unwrap();
        check(&without_index, commits);
    }
}

fn paged_files(store: &Store) -> [Pages; 2] {
    let guard = Guard::new(19, 72).unwrap();
    [("guarded", Some(guard)), ("plain", None)]
        .map(|(name, guard)| store.pages(name, 512, guard).unwrap())
}

fn check_trees_and_pages(root: &TempDir, commits: bool) {
    let store = open(root, Access::Existing);
    assert!(store.verify().unwrap() > 0);
    let prepared = store.unfinished().unwrap().into_iter().find(|each| each.gid.is_some()).unwrap();
    assert_eq!(store.details(prepared.xid).unwrap().label.unwrap(), b"upgrade");
    let [guarded, plain] = paged_files(&store);
    let last_page = |pages: &Pages| {
        let (size_bytes, mut byte) = (pages.size_bytes(View::Committed).unwrap(), [0]);
        pages.read(View::Committed, size_bytes - 1, &mut byte).unwrap();
        (size_bytes / 512, byte[0])
    };
    assert_eq!([last_page(&guarded), last_page(&plain)], [(2, b'1'); 2]);
    if commits { store.commit_prepared(b"gid") } else { store.rollback_prepared(b"gid", false) }
        .unwrap();
    assert_eq!(last_page(&plain), if commits { (3, b'2') } else { (2, b'1') });
    store.drain().unwrap();
    store.put_back("app/cache").unwrap();
    let text = |name| fs::read_to_string(root.path().join(name)).unwrap();
    assert_eq!(text("app/main"), if commits { "2" } else { "1" });
    assert_eq!(["app/cache", "image", "tree/main"].map(text), ["theirs", "1", "1"]);
    assert_eq!(text("guarded"), "\0".repeat(512) + &"1".repeat(512));
    assert_eq!((store.unfinished().unwrap(), store.kept().unwrap()), (vec![], vec![]));
}

fn check_private_and_erased(root: &TempDir, commits: bool) {
    let store = open(root, Access::Existing);
    assert!(store.verify().unwrap() > 0);
    assert_eq!(store.prepared().unwrap(), [b"gid"]);
    if commits { store.commit_prepared(b"gid") } else { store.rollback_prepared(b"gid", true) }
        .unwrap();
    assert_eq!(listing(root), if commits { "half 644 NEW, made 644 new" } else { "half 644 new" });
    assert_eq!((store.unfinished().unwrap(), store.kept().unwrap()), (vec![], vec![]));
}

fn check_idle(root: &TempDir, commits: bool) {
    let store = open(root, Access::Existing);
    store.put_back("made").unwrap();
    let mut transaction = store.begin().unwrap();
    transaction.write("made", 0, b"T").unwrap();
    if commits { transaction.commit() } else { transaction.rollback(true) }.unwrap();
    assert_eq!(listing(root), if commits { "made 644 Theirs" } else { "made 644 theirs" });
    assert!(store.verify().unwrap() > 0);
}

fn check_half_abandoned(root: &TempDir, _: bool) {
    let store = open(root, Access::Existing);
    let stuck = store.drain().unwrap_err();
    assert!(stuck.to_string().contains("under another name, was abandoned"), "{stuck}");
    store.abandon("half").and_then(|_| store.drain()).unwrap();
    assert_eq!(listing(root), "half 644 Ou!");
    let mut names = fs::read_dir(root.path().join(".rescind")).unwrap().flatten();
    assert!(!names.any(|entry| entry.file_name().to_string_lossy().starts_with("hold-")));
}

/// Pages of one byte.
struct Cells([u8; 4]);

impl Host for Cells {
    type Error = rescind::Error;

    fn lock(&mut self, page: u64) -> Result<&mut [u8], Self::Error> {
        Ok(std::slice::from_mut(&mut self.0[page as usize]))
    }
}

#[test]
fn a_recoverable_log_of_release_0_3_undoes_only_what_was_pending() {
    let file = fs::read(sample("0.3", "undo_log")).unwrap();
    let mut memory = vec![Line::ZERO; Line::count(file.len())];
    bytes_of(&mut memory).copy_from_slice(&file);
    let mut log = Log::attach(Region::new(&mut memory)).unwrap();
    let (mut chains, mut cells) = ([Chain::default(); 4], Cells(*b"nnnn"));
    assert_eq!(log.find_unfinished(None, &mut chains), Ok(2));
    log.recover(&mut chains[..2], &mut cells, usize::MAX).unwrap();
    assert_eq!(&cells.0, b"nn23");
}

/// The fuzzer overflowed a count that it had planted under a good checksum.
#[test]
fn extreme_numbers_in_a_checkpoint_never_overflow() {
    let sample = unpack("1", "closed.tar.gz");
    let checkpoint = fs::read(sample.path().join(".rescind/checkpoint.0")).unwrap();
    let mut refused = 0;
    for at in (64..checkpoint.len() - 8).step_by(8) {
        let (root, mut bytes) = (unpack("1", "closed.tar.gz"), checkpoint.clone());
        bytes[at..at + 8].fill(0xFF);
        let checksum = xxhash_rust::xxh3::xxh3_64(&bytes[8..]);
        bytes[..8].copy_from_slice(&checksum.to_le_bytes());
        for name in [".rescind/checkpoint.0", ".rescind/checkpoint.1"] {
            fs::write(root.path().join(name), &bytes).unwrap();
        }
        let used = rescind::open(&root, Options::default().worker(false)).and_then(|store| {
            store.begin()?.append(NewRecord::page_image(&99, 0, b"new"))?;
            store.pull(Scope::Any, 9)?.map_or(Ok(()), |batch| batch.confirm(1))?;
            store.close()
        });
        assert!(
            used.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Damaged),
            "{at}: {used:?}"
        );
        refused += usize::from(used.is_err());
    }
    assert!(refused > 30, "{refused}");
}

#[test]
fn extreme_numbers_in_the_stamps_only_have_the_index_built_again() {
    for at in [8, 16, 24] {
        let root = unpack("0.3", "closed.tar.gz");
        let [checkpoint, mut stamps] = ["checkpoint.0", "stamps"]
            .map(|name| fs::read(root.path().join(".rescind").join(name)).unwrap());
        stamps[at..at + 8].fill(0xFF);
        let salt = u64::from_le_bytes(checkpoint[24..32].try_into().unwrap());
        let checksum = xxhash_rust::xxh3::xxh3_64_with_seed(&stamps[8..32], salt);
        stamps[..8].copy_from_slice(&checksum.to_le_bytes());
        fs::write(root.path().join(".rescind/stamps"), stamps).unwrap();
        check_store(&root, true);
    }
}

const SPILLED: [(Entry<'_>, &[u8]); 2] =
    [(Entry::new(7, b"", 10, 20), b"locks"), (Entry::new(1 << 40, b"order \xFF", 20, 30), b"")];

#[test]
fn a_spill_file_of_version_1_loads() {
    let file = fs::read(sample("1", "spill")).unwrap();
    for release in ["0.2", "0.3"] {
        assert_eq!(file, fs::read(sample(release, "spill")).unwrap());
    }
    let reader = spill::Reader::new(&file).unwrap();
    let fields = |entry: Entry<'_>, state: &[u8]| {
        (entry.xid, entry.gid.to_vec(), entry.start, entry.end, state.to_vec())
    };
    let found: Vec<_> =
        reader.records().flatten().map(|record| fields(record.entry, record.state)).collect();
    assert_eq!(
        (reader.redo(), &found[..]),
        (99, &SPILLED.map(|(entry, state)| fields(entry, state))[..])
    );
    with_table(|table| {
        table.load(reader).unwrap();
        assert_eq!(table.find_gid(b"order \xFF").unwrap().unwrap().xid, 1 << 40);
    });
}

fn with_table(work: impl FnOnce(&mut Table<'_>)) {
    let mut memory = vec![Line::ZERO; Line::count(Table::size(2).unwrap())];
    work(&mut Table::init(Region::new(&mut memory), 2, 0).unwrap());
}

/// Returns the transaction that is left open.
fn fill_store(store: &Store) -> rescind::store::Result<Transaction> {
    let mut committed = store.begin()?;
    committed.append(NewRecord::page_image(&1, 0, b"committed"))?;
    committed.mkdir("d", 0o755)?;
    committed.create("d/a", b"original", 0o644)?;
    for name in ["gone", "half", "owned", "settled", "swapped"] {
        committed.create(name, b"old", 0o644)?;
    }
    committed.chown("owned", Some(1), None)?;
    committed.commit()?;

    let mut aborted = store.begin()?;
    aborted.append(NewRecord::page_image(&2, 0, b"first"))?;
    aborted.append(NewRecord::page_image(&3, 0, b"settled"))?;
    aborted.append(NewRecord::page_image(&2, 8, b"second"))?;
    aborted.append(NewRecord::host(300, &[4, 5], b"tied"))?;
    aborted.truncate("settled", 1)?;
    aborted.rename("half", "renamed")?;
    aborted.create("made", b"new", 0o644)?;
    aborted.rollback(false)?;
    store.settle("settled")?;
    undo(store, Scope::Key(3));

    let mut pages = store.begin()?;
    pages.append(NewRecord::page_image(&6, 0, b"prepared"))?;
    pages.prepare(b"pages")?;

    let mut files = store.begin()?;
    files.mkdir("d/e", 0o755)?;
    files.chmod("d/a", 0o600)?;
    files.write("d/a", 1, b"X")?;
    files.setxattr("d/a", b"user.a", b"1")?;
    files.replace("d/a", b"replaced")?;
    files.rename("d/a", "d/b")?;
    files.unlink("gone")?;
    files.prepare(b"files \xFF")?;

    let mut owner = store.begin()?;
    owner.chown("owned", Some(0), None)?;
    owner.prepare(b"owner")?;

    let mut unfinished = store.begin()?;
    unfinished.replace("swapped", b"new")?;
    store.flush(unfinished.append(NewRecord::page_image(&7, 0, b"unfinished"))?)?;
    Ok(unfinished)
}

/// Returns the transaction that is left open.
fn fill_trees_and_pages(store: &Store, root: &Path) -> rescind::store::Result<Transaction> {
    let [guarded, plain] = paged_files(store);
    let publish = |transaction: &mut Transaction, path, version| {
        let staged = transaction.stage(path)?;
        fs::write(staged.join("main"), version).unwrap();
        transaction.publish(staged)
    };
    let mut committed = store.begin()?;
    publish(&mut committed, "app", "1")?;
    publish(&mut committed, "tree", "1")?;
    committed.create("image", b"1", 0o644)?;
    guarded.write(&mut committed, 512, &[b'1'; 512])?;
    plain.write(&mut committed, 512, &[b'1'; 512])?;
    committed.commit()?;

    let mut failed = store.begin()?;
    publish(&mut failed, "app", "bad")?;
    fs::write(root.join("app/cache"), "theirs").unwrap();
    failed.rollback(true)?;

    let mut prepared = store.begin()?;
    prepared.set_label(b"upgrade")?;
    prepared.lock("missing")?;
    publish(&mut prepared, "app", "2")?;
    plain.write(&mut prepared, 512, &[b'2'; 1024])?;
    prepared.prepare(b"gid")?;

    let mut unfinished = store.begin()?;
    guarded.write(&mut unfinished, 512, &[b'3'; 1024])?;
    unfinished.rmtree("tree")?;
    let staged = unfinished.stage_file("image")?;
    fs::write(&staged, "three").unwrap();
    unfinished.publish(staged)?;
    Ok(unfinished)
}

/// The log is short, and has an erased record between two that are pending.
fn fill_private_and_erased(store: &Store) -> rescind::store::Result<()> {
    let mut declared = store.begin()?;
    declared.declare_gid(b"gid")?;
    declared.create("made", b"new", 0o644)?;
    let mut committed = store.begin()?;
    committed.create("half", b"old", 0o644)?;
    committed.write("half", 0, b"new")?;
    committed.commit()?;
    declared.write("half", 0, b"NEW")?;
    declared.prepare(b"gid")?;
    store.erase()
}

/// Another program wrote between two writes, and the later was abandoned. Returns a transaction
/// that has a staged file.
fn fill_half_abandoned(store: &Store, root: &Path) -> rescind::store::Result<Transaction> {
    let mut committed = store.begin()?;
    committed.create("half", b"old", 0o644)?;
    committed.commit()?;
    let mut aborted = store.begin()?;
    aborted.write("half", 0, b"our")?;
    aborted.savepoint()?;
    fs::write(root.join("half"), "Our").unwrap();
    fs::hard_link(root.join("half"), root.join("link")).unwrap();
    aborted.write("link", 2, b"!")?;
    fs::remove_file(root.join("link")).unwrap();
    aborted.rollback(false).and_then(|()| store.abandon("link"))?;
    let mut unfinished = store.begin()?;
    unfinished.stage_file("made")?;
    Ok(unfinished)
}

/// Page 0 is committed, and 1 settled out of turn. Page 2 is aborted, and 3 is an open transaction's.
fn fill_undo_log(memory: &mut [Line]) -> Result<(), rescind::Error> {
    let mut log = Log::init_recoverable(Region::new(memory), 4)?;
    let mut memory = vec![Line::ZERO; Line::count(Tracker::size(4, 8)?)];
    let mut tracker = Tracker::init(Region::new(&mut memory), 4, 8, 0)?;
    let [committed, aborted, open] = [7, 8, 9].map(|xid| log.begin(Some(&mut tracker), xid));
    for (page, transaction) in (0..).zip([committed, aborted, aborted, open]) {
        let image = [b'0' + page as u8];
        log.write(Some(&mut tracker), transaction?, NewRecord::page_image(&page, 0, &image))?;
    }
    log.commit(Some(&mut tracker), committed?)?;
    log.abort(Some(&mut tracker), aborted?)?;
    let batch = tracker.settle(1, &mut [0])?.unwrap();
    log.confirm(&mut tracker, batch.transaction, 1)
}

#[test]
#[ignore = "writes the samples of a new release, as root"]
fn write_samples() {
    fs::create_dir(sample(NEWEST, "")).expect("this release has its samples already");
    let root = tempfile::tempdir().unwrap();
    let store = open(&root, Access::Create);
    let unfinished = fill_store(&store).unwrap();
    let rest = ["--format=posix", "--sparse", "--numeric-owner", "--exclude=shared", "."];
    tar(root.path(), "-czf", &sample(NEWEST, "killed.tar.gz"), &rest);
    drop((unfinished, store));
    tar(root.path(), "-czf", &sample(NEWEST, "closed.tar.gz"), &rest);

    let root = tempfile::tempdir().unwrap();
    let store = open(&root, Access::Create);
    let _unfinished = fill_trees_and_pages(&store, root.path()).unwrap();
    tar(root.path(), "-czf", &sample(NEWEST, "trees_and_pages.tar.gz"), &rest);

    let root = tempfile::tempdir().unwrap();
    fs::create_dir_all(root.path().join(PRIVATE)).unwrap();
    let store = open(&root, Access::Create);
    fill_private_and_erased(&store).unwrap();
    tar(root.path(), "-czf", &sample(NEWEST, "private_and_erased.tar.gz"), &rest);

    let root = tempfile::tempdir().unwrap();
    let store = open(&root, Access::Create);
    let mut transaction = store.begin().unwrap();
    transaction.create("made", b"ours", 0o644).unwrap();
    fs::write(root.path().join("made"), "theirs").unwrap();
    transaction.rollback(true).and_then(|()| store.close()).unwrap();
    tar(root.path(), "-czf", &sample(NEWEST, "idle.tar.gz"), &rest);

    let root = tempfile::tempdir().unwrap();
    let _unfinished = fill_half_abandoned(&open(&root, Access::Create), root.path()).unwrap();
    tar(root.path(), "-czf", &sample(NEWEST, "half_abandoned.tar.gz"), &rest);

    let mut memory = [Line::ZERO; 32];
    fill_undo_log(&mut memory).unwrap();
    fs::write(sample(NEWEST, "undo_log"), bytes_of(&mut memory)).unwrap();

    with_table(|table| {
        let mut file = [0; 256];
        let mut writer = spill::Writer::begin(&mut file, 99, table, None).unwrap();
        SPILLED.into_iter().try_for_each(|(entry, state)| writer.append(entry, state)).unwrap();
        let size_bytes = writer.finish();
        fs::write(sample(NEWEST, "spill"), &file[..size_bytes]).unwrap();
    });
}
