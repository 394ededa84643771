//! Faults that need several rare events in a row. Each scenario sets its scene by name and then
//! tries every call, so it reaches its fault however the calls are numbered.

use rescind::ErrorKind;
use rescind::files::Operation;
use rescind::store::{Durability, Result, Store};

use crate::disk::{Crash, Plan, ROOT, Sim};
use crate::host::Host;
use crate::model::Root;
use crate::outsider::{self, Deed};
use crate::recovery::Setting;

const POWER: Setting = Setting::small(Durability::Power);

/// A durable root with the file `file`, the directory `parent`, and no store.
fn scene() -> (Sim, Root) {
    let sim = Sim::new(0);
    Host::open(&sim, true);
    outsider::make(&sim, "file".as_ref(), Some(b"old"));
    outsider::make(&sim, "parent".as_ref(), None);
    (sim.synced(), Root::read(&sim))
}

/// The machines that a crash before each call of `work` leaves.
fn crashed(start: &Sim, crashes: &'static [Crash], work: impl Fn(&Sim) -> Result<()>) -> Vec<Sim> {
    let sim = start.after(Crash::Kill);
    sim.state().plan.crashes = crashes;
    work(&sim).unwrap();
    std::mem::take(&mut sim.state().images).into_iter().map(|image| image.sim).collect()
}

/// Runs `work` once for each of its calls, with `in_a_row` calls failing from that one on. `then`
/// gets the machine, which works again, and what `work` gave.
fn fail_in_turn<T>(
    start: &Sim,
    in_a_row: u64,
    work: impl Fn(&Sim) -> Result<T>,
    mut then: impl FnMut(&Sim, Result<T>),
) {
    for call in 1.. {
        let sim = start.after(Crash::Kill);
        sim.state().plan.failing = (call..call + in_a_row).collect();
        let outcome = work(&sim);
        if sim.state().failures == 0 {
            return assert!(outcome.is_ok() && call > 10);
        }
        sim.state().plan = Plan::default();
        then(&sim, outcome);
    }
}

/// The machines that a kill at each call of `work` leaves, and a failure of each.
fn interrupted(start: &Sim, work: impl Fn(&Sim) -> Result<()>) -> Vec<Sim> {
    let mut machines = crashed(start, &[Crash::Kill], &work);
    fail_in_turn(start, 1, work, |sim, _| machines.push(sim.after(Crash::Kill)));
    machines
}

#[track_caller]
fn assert_rolls_back(setting: Setting, sim: &Sim, before: &Root) {
    let store = setting.open(sim).unwrap();
    store.drain().unwrap();
    assert_eq!(before.differs(&Root::read(sim)), None);
    let kept = store.kept().unwrap();
    assert!(kept.iter().all(|kept| kept.path.is_none()), "{kept:?}");
}

fn has_detours(sim: &Sim) -> bool {
    sim.state().machine.inodes.values().any(|inode| inode.entries.contains_key(&b"detours"[..]))
}

#[test]
fn a_detour_does_not_name_a_file_that_a_power_cut_can_take() {
    let (start, before) = scene();
    let machines = crashed(&start, &[Crash::PowerCut; 4], |sim| {
        let store = POWER.open(sim)?;
        let crashes = std::mem::take(&mut sim.state().plan.crashes);
        let mut transaction = store.begin()?;
        (0..20).try_for_each(|round| transaction.replace("file", &[round]))?;
        transaction.rollback(false)?;
        sim.state().plan.crashes = crashes;
        store.settle("file")
    });
    assert!(machines.iter().any(has_detours));
    machines.iter().for_each(|sim| assert_rolls_back(POWER, sim, &before));
}

/// A later process finds the detour in the cache, and passes over records on the strength of it.
#[test]
fn a_detour_that_was_never_synced_is_not_relied_on() -> Result<()> {
    let (sim, before) = scene();
    let mut transaction = POWER.open(&sim)?.begin()?;
    (0..20).try_for_each(|round| transaction.replace("file", &[round]))?;
    transaction.rollback(false)?;
    // A sync that fails writes each sector or drops it, by chance.
    let settle = |_| interrupted(&sim.synced(), |sim| POWER.open(sim)?.settle("file"));
    let machines: Vec<_> = (0..6).flat_map(settle).filter(has_detours).collect();
    assert!(!machines.is_empty());
    for (sim, is_full) in machines.iter().flat_map(|sim| [(sim, false), (sim, true)]) {
        let sim = sim.after(Crash::Kill);
        let store = POWER.open(&sim)?;
        let used_bytes = sim.state().used_bytes();
        sim.state().plan.capacity_bytes = is_full.then_some(used_bytes);
        store.step(3)?;
        drop(store);
        (0..4).for_each(|_| assert_rolls_back(POWER, &sim.after(Crash::PowerCut), &before));
    }
    Ok(())
}

/// Without the name that says which log is the original, a copy would pass for it.
#[test]
fn a_copy_is_known_for_one_however_the_first_open_ended() {
    let (sim, before) = scene();
    let remove = |sim: &Sim| POWER.open(sim)?.begin()?.unlink("file");
    for sim in interrupted(&sim, |sim| POWER.open(sim).map(drop)) {
        for sim in crashed(&sim, &[Crash::PowerCut; 4], remove) {
            assert_rolls_back(POWER, &sim.copied(), &before);
        }
    }
}

#[test]
fn nothing_in_a_staged_tree_is_given_up_while_its_parent_has_yet_to_move_back() -> Result<()> {
    let (sim, before) = scene();
    let mut transaction = POWER.open(&sim)?.begin()?;
    let staged = transaction.stage("parent/tree")?;
    outsider::make(&sim, &staged.join("file"), Some(b"new"));
    transaction.publish(staged)?;
    transaction.unlink("parent/tree/file")?;
    transaction.rename("parent", "moved")?;
    transaction.rollback(false)?;
    for sim in interrupted(&sim.synced(), |sim| POWER.open(sim)?.drain()) {
        assert_rolls_back(POWER, &sim, &before);
    }
    Ok(())
}

#[test]
fn a_directory_that_gets_the_inode_of_a_staged_tree_does_not_pass_for_one() -> Result<()> {
    let (sim, _) = scene();
    let inode_of = |name: &str| {
        let inodes = &sim.state().machine.inodes;
        inodes[&inodes[&ROOT].entries[name.as_bytes()]].number
    };
    let store = POWER.open(&sim)?;
    let mut transaction = store.begin()?;
    let (savepoint, staged) = (transaction.savepoint()?, transaction.stage("tree")?);
    transaction.publish(staged)?;
    let inode = inode_of("tree");
    transaction.rollback_to(savepoint)?;
    let mut names = (0..8).map(|number| format!("made{number}"));
    let heir = names.find(|name| transaction.mkdir(name, 0o755).is_ok() && inode_of(name) == inode);
    let theirs = std::path::Path::new(&heir.unwrap()).join("inner/theirs");
    transaction.mkdir(theirs.parent().unwrap(), 0o755)?;
    outsider::make(&sim, &theirs, Some(b"theirs"));
    assert_eq!(transaction.rollback(true).unwrap_err().kind(), ErrorKind::Unrestored);
    assert_eq!((outsider::read(&sim, &theirs), store.kept()?), (Some(b"theirs".into()), vec![]));
    Ok(())
}

/// A hold with two names and no record shows lost writes. Recovery's own mark is no second name.
#[test]
fn a_recovery_that_is_killed_leaves_no_sign_of_lost_writes() -> Result<()> {
    let (setting, (sim, before)) = (Setting::small(Durability::Process), scene());
    sim.state().machine.kernel.reuses_mount_ids = true;
    setting.open(&sim)?.close()?;
    let mut marked = 0;
    let replace = |sim: &Sim| setting.open(sim)?.begin()?.replace("file", b"new");
    for sim in crashed(&sim, &[Crash::Kill], replace) {
        for sim in crashed(&sim, &[Crash::Kill], |sim| setting.open(sim).map(drop)) {
            let holds = sim.state().holds();
            let mark = |xid| sim.state().own_file(&format!("hold-{xid}.distrusted"));
            marked += holds.into_iter().filter_map(mark).count();
            assert_rolls_back(setting, &sim, &before);
        }
    }
    assert!(marked > 0);
    Ok(())
}

/// A second try at letting go of a lock may fail as the first did. The simulator objects to a wait
/// that nothing can end.
#[test]
fn a_handle_that_meets_three_failures_in_a_row_shuts_no_other_out() -> Result<()> {
    let (sim, before) = scene();
    POWER.open(&sim)?.close()?;
    let use_once = |sim: &Sim| POWER.open(sim).inspect(|store| _ = store.settle("file"));
    fail_in_turn(&sim, 3, use_once, |sim, _still_open: Result<Store>| {
        assert_rolls_back(POWER, sim, &before)
    });
    Ok(())
}

#[test]
fn a_commit_in_bulk_fails_for_a_lost_write_of_its_own_and_for_no_other() -> Result<()> {
    let cases = [false, true].into_iter().flat_map(|it| [(it, false), (it, true)]);
    for ((is_overlay, is_own), is_tree) in cases.flat_map(|it| [(it, false), (it, true)]) {
        let (sim, before) = scene();
        sim.state().is_overlay = is_overlay;
        let store = POWER.open(&sim)?;
        let mut transaction = store.begin()?;
        let staged = is_tree.then(|| transaction.stage("parent")).transpose()?;
        match &staged {
            Some(tree) => outsider::make(&sim, &tree.join("file"), Some(b"new")),
            None => {
                let write = Operation::Write { path: "file".as_ref(), offset: 0, data: b"new" };
                transaction.apply(&[write; 40])?
            }
        }
        outsider::make(&sim, "unrelated".as_ref(), Some(b"theirs"));
        sim.state().lose_writes_of(if is_own { b"new" } else { b"theirs" });
        let published = staged.map_or(Ok(()), |tree| transaction.publish(tree));
        let committed = published.and_then(|()| transaction.commit());
        assert_eq!(committed.is_ok(), !is_own, "{committed:?}");
        if !is_own {
            store.begin()?.unlink("unrelated")?;
        }
        let sim = sim.after(Crash::PowerCut);
        POWER.open(&sim)?.drain()?;
        let (found, path) = (Root::read(&sim), if is_tree { "parent/file" } else { "file" });
        assert_eq!(found.bytes(path), if is_own { before.bytes(path) } else { Some(&b"new"[..]) });
    }
    Ok(())
}

#[test]
fn a_row_of_nested_directories_takes_calls_in_proportion_to_its_length() {
    let calls = [20, 80].map(|depth| {
        let (sim, _) = scene();
        let store = Setting::small(Durability::Process).open(&sim).unwrap();
        let paths = Vec::from_iter((1..=depth).map(|count| "d/".repeat(count)));
        let made = paths.iter().map(|path| Operation::Mkdir { path: path.as_ref(), mode: 0o755 });
        let mut transaction = store.begin().unwrap();
        transaction.apply(&made.collect::<Vec<_>>()).and_then(|()| transaction.commit()).unwrap();
        assert!(Root::read(&sim).node(&["d"].repeat(depth).join("/")).is_some());
        sim.state().calls
    });
    assert!(calls[1] < 5 * calls[0], "{calls:?}");
}

#[test]
fn an_edit_of_a_new_file_is_kept_even_across_a_power_cut() -> Result<()> {
    let (sim, before) = scene();
    let mut transaction = POWER.open(&sim)?.begin()?;
    transaction.replace("file", b"new")?;
    outsider::make(&sim, "file".as_ref(), Some(b"our"));
    let sim = sim.synced().after(Crash::PowerCut);
    let store = POWER.open(&sim)?;
    store.drain()?;
    assert_eq!(before.differs(&Root::read(&sim)), None);
    assert_eq!(outsider::read(&sim, &store.kept()?[0].location), Some(b"our".into()));
    Ok(())
}

/// All of a prepared transaction's stamps are durable, so a restart casts no doubt on them.
#[test]
fn an_edit_of_a_prepared_transactions_file_is_seen_after_a_restart() -> Result<()> {
    let (sim, _) = scene();
    let mut transaction = POWER.open(&sim)?.begin()?;
    transaction.write("file", 0, b"new").and_then(|()| transaction.prepare(b"g"))?;
    outsider::make(&sim, "file".as_ref(), Some(b"our"));
    let sim = sim.synced().after(Crash::PowerCut);
    let refusal = POWER.open(&sim)?.rollback_prepared(b"g", true).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Unrestored);
    assert_eq!(outsider::read(&sim, "file".as_ref()), Some(b"our".into()));
    Ok(())
}

/// Restores a backup with that time over `file`, and has undo leave it alone after the crash.
fn assert_backup_is_seen(sim: &Sim, seconds: i64, crash: Crash) {
    sim.state().machine.now += 10;
    let backup = Deed::Restore { mark: b'B', seconds: Some(seconds) };
    outsider::intrude(sim, "file".as_ref(), backup).unwrap();
    let sim = sim.synced().after(crash);
    assert_eq!(POWER.open(&sim).unwrap().drain().unwrap_err().kind(), ErrorKind::Unrestored);
    assert_eq!(outsider::read(&sim, "file".as_ref()), Some(b"\0\0\0B".into()));
}

/// A container that restarts cannot be told from a disk that has lost its last writes.
#[test]
fn a_backup_that_keeps_its_time_is_seen_after_a_remount() -> Result<()> {
    for crash in [Crash::Remount, Crash::PowerCut] {
        let (sim, _) = scene();
        sim.state().machine.now += 100;
        outsider::make(&sim, "file".as_ref(), Some(b"old"));
        let mut transaction = POWER.open(&sim)?.begin()?;
        transaction.write("file", 0, b"new")?;
        assert_backup_is_seen(&sim, 1, crash);
    }
    Ok(())
}

/// The backup is newer than the file was, and older than the power cut.
#[test]
fn a_power_cut_casts_no_doubt_on_a_transaction_that_began_after_it() -> Result<()> {
    let (sim, _) = scene();
    let mut earlier = POWER.open(&sim)?.begin()?;
    earlier.create("parent/file", b"new", 0o644)?;
    let seconds = sim.state().machine.now + 50;
    sim.state().machine.now += 100;
    let sim = sim.after(Crash::PowerCut);
    let mut later = POWER.open(&sim)?.begin()?;
    later.write("file", 0, b"new")?;
    assert_backup_is_seen(&sim, seconds, Crash::Kill);
    Ok(())
}

#[test]
fn a_link_into_a_staged_tree_is_not_kept_because_its_undo_failed_once() {
    let (start, before) = scene();
    let work = |sim: &Sim| {
        let mut transaction = POWER.open(sim)?.begin()?;
        let (savepoint, staged) = (transaction.savepoint()?, transaction.stage("tree")?);
        outsider::make(sim, &staged.join("a"), Some(b"a"));
        transaction.publish(staged).and_then(|()| transaction.link("tree/a", "parent/a"))?;
        transaction.rollback_to(savepoint)
    };
    fail_in_turn(&start, 1, work, |sim, _| {
        assert_rolls_back(POWER, &sim.after(Crash::Kill), &before)
    });
}

#[test]
fn giving_up_on_a_write_through_one_name_does_not_hide_an_edit_from_another() -> Result<()> {
    for (path, is_paged) in [("file", false), ("file", true), ("new", false)] {
        let (sim, _) = scene();
        let store = POWER.open(&sim)?;
        let mut transaction = store.begin()?;
        match (path, is_paged) {
            ("new", _) => transaction.create(path, b"", 0o644)?,
            (_, true) => store.pages(path, 2, None)?.resize(&mut transaction, 0)?,
            _ => {}
        }
        if !is_paged {
            transaction.write(path, 0, b"our")?;
        }
        transaction.savepoint()?;
        sim.state().machine.now += 10;
        for deed in [Deed::Edit(0, b'O'), Deed::Link("link".as_ref())] {
            outsider::intrude(&sim, path.as_ref(), deed).unwrap();
        }
        transaction.write("link", 2, b"!")?;
        outsider::intrude(&sim, "link".as_ref(), Deed::Remove).unwrap();
        transaction.rollback(false)?;
        let abandon = |sim: &Sim| POWER.open(sim)?.abandon("link").map(drop);
        let mut machines = interrupted(&sim.synced(), abandon);
        machines.extend(crashed(&sim.synced(), &[Crash::PowerCut; 4], abandon));
        for sim in machines {
            let store = POWER.open(&sim)?;
            if store.drain().is_err() {
                store.abandon(".")?;
            }
            let whole = store.kept()?.into_iter().find(|kept| !kept.is_partial);
            let bytes = outsider::read(&sim, &whole.map_or(path.into(), |kept| kept.location));
            assert_eq!(bytes.map(|bytes| bytes[0]), Some(b'O'), "{path}, {is_paged}");
        }
    }
    Ok(())
}

#[test]
fn a_file_that_was_moved_into_a_staged_tree_outlives_a_power_cut() -> Result<()> {
    let (sim, _) = scene();
    sim.state().machine.now += 10;
    let mut transaction = POWER.open(&sim)?.begin()?;
    let moved = transaction.stage("parent/tree")?.join("moved");
    outsider::intrude(&sim, "file".as_ref(), Deed::Move(&moved)).unwrap();
    let mut kept = 0;
    for sim in (0..100).map(|_| sim.after(Crash::PowerCut)) {
        let store = POWER.open(&sim)?;
        store.drain()?;
        let location = store.kept()?.pop().map(|kept| kept.location).inspect(|_| kept += 1);
        assert_eq!(outsider::read(&sim, &location.unwrap_or("file".into())), Some(b"old".into()));
    }
    assert!(kept > 10, "only {kept} moves lasted");
    Ok(())
}

#[test]
fn a_file_that_was_moved_onto_a_staged_one_is_kept_wherever_its_publishing_stops() {
    for target in ["file", "parent/new"] {
        let (start, _) = scene();
        start.state().machine.now += 10;
        let publish = |sim: &Sim| {
            let mut transaction = POWER.open(sim)?.begin()?;
            let staged = transaction.stage_file(target)?;
            outsider::intrude(sim, &staged, Deed::Remove).unwrap();
            outsider::intrude(sim, "file".as_ref(), Deed::Move(&staged)).unwrap();
            transaction.publish(staged)
        };
        for sim in interrupted(&start, publish) {
            let store = POWER.open(&sim).unwrap();
            store.drain().unwrap();
            let location = store.kept().unwrap().pop().map_or("file".into(), |kept| kept.location);
            assert_eq!(outsider::read(&sim, &location), Some(b"old".into()), "{target}");
        }
    }
}

#[test]
fn removing_a_tree_takes_as_many_calls_whatever_its_size() {
    let calls = [100, 400].map(|count| {
        let (sim, _) = scene();
        (0..count).for_each(|at| outsider::make(&sim, format!("parent/{at}").as_ref(), None));
        let mut transaction = POWER.open(&sim).unwrap().begin().unwrap();
        let before = sim.state().calls;
        transaction.rmtree("parent").unwrap();
        sim.state().calls - before
    });
    assert_eq!(calls[0], calls[1]);
}

/// Undoing the mode again changes the file, after a kill has left the time of a write on it.
#[test]
fn a_rollback_that_is_killed_in_a_write_does_not_take_that_for_anothers() -> Result<()> {
    let (sim, before) = scene();
    let mut transaction = POWER.open(&sim)?.begin()?;
    transaction.write("file", 0, b"new")?;
    for mode in [0o400, 0o500] {
        transaction.savepoint().and_then(|_| transaction.chmod("file", mode))?;
    }
    transaction.rollback(false)?;
    for sim in interrupted(&sim.synced(), |sim| POWER.open(sim)?.drain()) {
        assert_rolls_back(POWER, &sim, &before);
    }
    Ok(())
}

/// The second write needs no record, so the undo of the pages finds the time that it left.
#[test]
fn pages_are_undone_beneath_a_later_write_of_the_same_transaction() -> Result<()> {
    let (sim, _) = scene();
    let store = POWER.open(&sim)?;
    let mut transaction = store.begin()?;
    transaction.write("file", 0, b"new")?;
    store.pages("file", 2, None)?.resize(&mut transaction, 0)?;
    transaction.write("file", 1, b"x").and_then(|()| transaction.rollback(true))?;
    assert_eq!(outsider::read(&sim, "file".as_ref()), Some(b"old".into()));
    Ok(())
}

#[test]
fn a_rollback_of_writes_and_pages_in_turn_may_be_killed_anywhere() -> Result<()> {
    let (sim, _) = scene();
    let store = POWER.open(&sim)?;
    let (pages, mut transaction) = (store.pages("file", 2, None)?, store.begin()?);
    for _ in 0..2 {
        transaction.savepoint().and_then(|_| transaction.write("file", 0, b"new"))?;
        pages.write(&mut transaction, 1, b"paged")?;
    }
    transaction.write("file", 0, b"last").and_then(|()| transaction.rollback(false))?;
    for sim in interrupted(&sim.synced(), |sim| POWER.open(sim)?.drain()) {
        POWER.open(&sim)?.drain()?;
        assert_eq!(outsider::read(&sim, "file".as_ref()), Some(b"old".into()));
    }
    Ok(())
}
