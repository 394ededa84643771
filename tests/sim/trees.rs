//! Setting another program's files aside and putting them back, crashed and failed at every call.

use std::path::Path;

use rescind::store::disk::{Disk, Reach};
use rescind::store::{Durability, Result, Store};

use crate::disk::{Crash, Plan, Sim};
use crate::host::Host;
use crate::model::Root;
use crate::outsider;
use crate::recovery::Setting;

const SETTING: Setting = Setting::small(Durability::Power);
/// Each holds its own path: new and changed in a staged tree, in a made directory, and at an old name.
const THEIRS: [&str; 6] =
    ["app/cache/new", "app/lib/changed", "app/lib/new", "app/lib/replaced", "made/new", "removed"];

fn sync_all(sim: &Sim) {
    let disk = sim.reliable();
    disk.sync(disk.open_root(b"").unwrap().0, Reach::FileSystem).unwrap();
}

/// An aborted upgrade that another program has got in the way of, and the root as it was before.
fn disturbed_upgrade(seed: u64) -> Result<(Sim, Store, Root)> {
    let sim = Sim::new(seed);
    let make = |path: &Path, data| outsider::make(&sim, path, data);
    Host::open(&sim, true);
    make("app".as_ref(), None);
    ["app/old", "removed", "again"].into_iter().for_each(|path| make(path.as_ref(), Some(b"old")));
    sync_all(&sim);
    let (before, store) = (Root::read(&sim), SETTING.open(&sim)?);
    let mut transaction = store.begin()?;
    let staged = transaction.stage("app")?;
    make(&staged.join("lib"), None);
    ["lib/changed", "lib/replaced", "lib/same"]
        .into_iter()
        .for_each(|path| make(&staged.join(path), Some(b"new")));
    transaction.publish(staged)?;
    transaction.replace("app/lib/replaced", b"ours")?;
    transaction.mkdir("made", 0o755)?;
    // With this many records, settling takes detours.
    for number in 0..seed % 2 * 9 {
        transaction.create(format!("made/{number}"), b"ours", 0o600)?;
        transaction.create(format!("app/lib/{number}"), b"ours", 0o600)?;
        transaction.replace("again", &[number as u8])?;
    }
    transaction.unlink("removed")?;
    make("app/cache".as_ref(), None);
    THEIRS.into_iter().for_each(|path| make(path.as_ref(), Some(path.as_bytes())));
    sync_all(&sim);
    transaction.rollback(false).map(|()| (sim.clone(), store, before))
}

/// Finishes the undo, and checks that all is back and exactly their files are kept.
fn judge(sim: &Sim, before: &Root) {
    let store = SETTING.open(sim).unwrap();
    store.set_aside().unwrap();
    assert_eq!(before.differs(&Root::read(sim)), None);
    let kept = store.kept().unwrap();
    for theirs in THEIRS {
        let holder = kept.iter().find_map(|kept| {
            let rest = Path::new(theirs).strip_prefix(kept.path.as_ref()?).ok()?;
            Some(
                kept.location.components().chain(rest.components()).collect::<std::path::PathBuf>(),
            )
        });
        let found = holder.and_then(|location| outsider::read(sim, &location));
        assert_eq!(found.as_deref(), Some(theirs.as_bytes()), "{theirs} in {kept:?}");
    }
    assert_eq!((kept.len(), sim.state().holds()), (THEIRS.len(), vec![]), "{kept:?}");
}

fn undo(store: &Store) -> Result<()> {
    store.settle("app/old")?;
    store.settle("again")?;
    // It may be stuck, or take a detour.
    let _ = store.settle("made");
    store.set_aside()
}

#[test]
fn no_crash_loses_a_file_that_is_being_set_aside() {
    let mut crashes = 0;
    for seed in 0..6 {
        let (sim, store, before) = disturbed_upgrade(seed).unwrap();
        sim.state().plan.crashes = SETTING.crashes();
        undo(&store).unwrap();
        let images = std::mem::take(&mut sim.state().images);
        crashes += images.len();
        images.iter().for_each(|image| judge(&image.sim, &before));
        judge(&sim.after(Crash::PowerCut), &before);
    }
    assert!(crashes > 500, "only {crashes} crashes");
}

#[test]
fn no_failed_call_loses_a_file_that_is_being_set_aside() {
    for seed in 0..2 {
        for call in 1.. {
            let (sim, store, before) = disturbed_upgrade(seed).unwrap();
            let failing = vec![sim.state().calls + call];
            sim.state().plan = Plan { failing, ..Plan::default() };
            let _ = undo(&store);
            judge(&sim.after(Crash::Kill), &before);
            if sim.state().failures == 0 {
                assert!(call > 100);
                break;
            }
        }
    }
}

#[test]
fn a_file_that_is_being_put_back_is_always_in_its_place_or_kept() {
    let (sim, store, _) = disturbed_upgrade(0).unwrap();
    undo(&store).unwrap();
    sim.state().plan.crashes = SETTING.crashes();
    assert_eq!(store.put_back(".").unwrap().len(), THEIRS.len());
    let images = std::mem::take(&mut sim.state().images);
    for sim in images.iter().map(|image| &image.sim) {
        let store = SETTING.open(sim).unwrap();
        let kept = store.drain().and_then(|()| store.kept()).unwrap();
        for (path, data) in [("made/new", "made/new"), ("removed", "removed"), ("removed", "old")] {
            let locations = kept.iter().filter(|kept| kept.path.as_deref() == Some(path.as_ref()));
            let mut places = locations.map(|kept| &*kept.location).chain([path.as_ref()]);
            assert!(places.any(|place| outsider::read(sim, place) == Some(data.into())), "{path}");
        }
    }
    let after = Root::read(&sim.after(Crash::PowerCut));
    assert!(THEIRS.iter().all(|path| after.bytes(path) == Some(path.as_bytes())));
}
