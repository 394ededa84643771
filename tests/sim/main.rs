//! The store and file operations on a simulated disk: crashed at every call, failed at every call,
//! and damaged at every byte.
//!
//! `RESCIND_SEED=N cargo test --test sim random_runs` replays a run that the soak reports.

mod bystander;
mod disk;
mod host;
mod model;
mod operation;
mod recovery;
mod steps;
mod world;

use std::time::{Duration, Instant};

use disk::{Crash, Feature, Plan, Sim, Synced};
use rescind::ErrorKind;
use rescind::store::Durability::{Power, Process};
use rescind::store::disk::{Disk, Reach};
use rescind::store::{Access, Durability, Scope};
use world::{Script, Work, World};

fn number_in(variable: &str) -> Option<u64> {
    std::env::var(variable)
        .ok()
        .map(|text| text.parse().unwrap_or_else(|_| panic!("{variable} is no number")))
}

fn crash_everywhere(work: Work, durability: Durability) {
    let crashes: u64 =
        (0..6).map(|seed| Script::new(seed, work, durability).run().judge.crashes).sum();
    assert!(crashes > 1000, "only {crashes} crashes");
}

#[test]
fn pages_survive_a_power_cut_at_every_call() {
    crash_everywhere(Work::Pages, Power);
}

#[test]
fn files_survive_a_power_cut_at_every_call() {
    crash_everywhere(Work::Files, Power);
}

#[test]
fn pages_and_files_survive_a_kill_at_every_call() {
    crash_everywhere(Work::Both, Process);
}

#[test]
fn a_copy_taken_at_any_call_is_undone_or_says_that_it_cannot_be() {
    let judges = (10..22).map(|seed| Script::new(seed, Work::Files, Power).run().judge);
    let (copies, ambiguous) =
        judges.fold((0, 0), |sum, judge| (sum.0 + judge.copies, sum.1 + judge.ambiguous_copies));
    assert!(copies > 1000 && ambiguous < copies / 50, "{ambiguous} of {copies}");
}

#[test]
fn random_runs() {
    for seed in number_in("RESCIND_SEED").map_or(0..8, |seed| seed..seed + 1) {
        Script::random(seed).run();
    }
}

#[test]
fn each_call_fails_in_turn() {
    for (seed, work, durability) in
        [(1, Work::Pages, Power), (2, Work::Files, Power), (3, Work::Both, Process)]
    {
        let script =
            Script { crashes_everywhere: false, steps: 50, ..Script::new(seed, work, durability) };
        for call in 1..=script.run().first_calls.unwrap() {
            let world = Script { failing: vec![call], ..script.clone() }.run();
            assert!(world.sim.state().failures > 0);
        }
    }
}

#[test]
fn the_model_objects_to_each_kind_of_missing_sync() {
    for ignored in [
        Synced::Log,
        Synced::Index,
        Synced::Checkpoint,
        Synced::Directory,
        Synced::File,
        Synced::FileSystem,
    ] {
        let script =
            |seed| Script { ignored: Some(ignored), ..Script::new(seed, Work::Both, Power) };
        assert!(
            (0..200).any(|seed| script(seed).try_run().is_err()),
            "nothing missed the syncs of {ignored:?}"
        );
    }
}

/// A run that has ended with work of every phase unfinished.
fn unfinished_run(
    seeds: std::ops::Range<u64>,
    durability: Durability,
    steps: u32,
) -> impl Iterator<Item = World> {
    let run = move |seed| {
        Script { crashes_everywhere: false, steps, ..Script::new(seed, Work::Both, durability) }
            .run()
    };
    seeds.map(run).filter(|world| world.open.iter().any(|open| open.changes.len() > 3))
}

#[test]
fn a_full_disk_does_not_stop_rollback_or_recovery() {
    for mut world in unfinished_run(0..40, Power, 60) {
        world.sim.state().plan.is_full = true;
        let transaction = &mut world.open[0].transaction;
        let full = loop {
            let result =
                transaction.append(rescind::undo::NewRecord::host(host::KIND_PAGES, &[1000], &[]));
            if let Err(error) = result {
                break error;
            }
        };
        assert_eq!((full.kind(), full.errno()), (ErrorKind::Io, Some(libc::ENOSPC)));
        // Space that a power cut takes back would be free again, so let it take none.
        let disk = world.sim.reliable();
        disk.sync(disk.open_root(b"").unwrap().0, Reach::FileSystem).unwrap();
        for crash in [Crash::Kill, Crash::PowerCut] {
            let sim = world.sim.after(crash);
            sim.state().plan.is_full = true;
            let (host, store) =
                (host::Host::open(&sim, true), world.judge.setting.open(&sim).unwrap());
            host.settle(&store, Scope::Any, &mut world.rng).unwrap();
            world.judge.judge(&sim.after(Crash::Kill), &[world.model.clone()], 0).unwrap();
        }
        world.open.drain(..).for_each(|open| open.transaction.rollback(false).unwrap());
        world.host.settle(&world.stores[0], Scope::Any, &mut world.rng).unwrap();
        world.stores[0].drain().unwrap();
        world.judge.judge(&world.sim.after(Crash::PowerCut), &[world.model.clone()], 0).unwrap();
    }
}

#[test]
fn process_durability_owns_up_to_a_power_cut() {
    let mut refusals = 0;
    for world in unfinished_run(0..300, Process, 40) {
        let (sim, setting) = (world.sim.after(Crash::PowerCut), world.judge.setting);
        let has_store =
            rescind::open("/root", setting.options(&sim).access(Access::Inspect)).is_ok();
        if let (true, Err(error)) = (has_store, setting.open(&sim)) {
            assert_eq!(error.kind(), ErrorKind::Unvouched, "{:?}: {error}", world.script);
            let store = rescind::open("/root", setting.options(&sim).accept_unvouched(true));
            store
                .and_then(|store| store.close())
                .unwrap_or_else(|error| panic!("{:?}: {error}", world.script));
            setting.open(&sim).unwrap();
            refusals += 1;
        }
    }
    assert!(refusals > 5, "only {refusals} refusals");
}

#[test]
fn opening_names_the_feature_that_is_missing() {
    let world = unfinished_run(0..100, Power, 25).next().unwrap();
    for (feature, words) in [
        (Feature::MountId, "Linux 5.8"),
        (Feature::BootId, "/proc"),
        (Feature::Exchange, "exchange two names"),
        (Feature::Allocation, "reserving space"),
        (Feature::Identity, "birth times"),
    ] {
        for sim in [Sim::new(0), world.sim.copied()] {
            sim.state().lacks = Some(feature);
            let error = world.judge.setting.open(&sim).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}

fn own_bytes<T>(sim: &Sim, name: &str, visit: impl FnOnce(&mut [u8]) -> T) -> T {
    let mut state = sim.state();
    let id = state.own_file(name).unwrap();
    visit(state.machine.inode(id).contents.bytes())
}

#[test]
fn any_flipped_byte_gives_the_right_result_or_a_clear_error() {
    let mut world = unfinished_run(0..100, Power, 25).next().unwrap();
    let killed = world.sim.after(Crash::Kill);
    world.open.clear();
    world.stores.clear();
    world.sim.state().plan = Plan::default();
    let (mut right, mut refused) = (0, 0);
    for intact in [killed, world.sim.after(Crash::PowerCut)] {
        for name in ["log", "index", "hint", "checkpoint.0", "checkpoint.1", "shared"] {
            for offset in 0..own_bytes(&intact, name, |bytes| bytes.len()) {
                let sim = intact.after(Crash::Kill);
                own_bytes(&sim, name, |bytes| bytes[offset] ^= 1 << (offset % 7));
                let Err(objection) = world.judge.judge(&sim, &[world.model.clone()], 3) else {
                    right += 1;
                    continue;
                };
                let error = objection.downcast_ref::<rescind::store::Error>();
                let is_clear = error.is_some_and(|error| {
                    error.kind() == ErrorKind::Damaged && error.path().is_some()
                });
                assert!(is_clear, "byte {offset} of {name}: {objection}");
                refused += 1;
            }
        }
    }
    assert!(right > 100 && refused > 100, "{right} right and {refused} refused");
}

/// Takes four fifths of the time, and leaves the rest to real kills.
#[test]
#[ignore = "`make soak` runs it"]
fn soak() {
    let (start, limit) = (
        Instant::now(),
        Duration::from_secs(number_in("RESCIND_SOAK_SECONDS").unwrap_or(10)) * 4 / 5,
    );
    let first = number_in("RESCIND_SEED").unwrap_or_else(|| fastrand::u64(..1 << 40));
    let (mut seed, mut crashes, mut failures) = (first, 0, 0);
    while start.elapsed() < limit {
        let world = Script::random(seed).run();
        (seed, crashes, failures) =
            (seed + 1, crashes + world.judge.crashes, failures + world.sim.state().failures);
    }
    println!(
        "{crashes} simulated crashes and {failures} failed calls, in seeds {first}..{seed}: nothing lost"
    );
}
