//! The store and file operations on a simulated disk: crashed at every call, failed at every call,
//! damaged at every byte and block, filled up, and shared by processes that wait for each other.
//!
//! `RESCIND_SEED=N cargo test --test sim random_runs` replays a run that the soak reports.

mod bystander;
mod damage;
mod disk;
mod host;
mod intruder;
mod model;
mod operation;
mod outsider;
mod pages;
mod recovery;
mod scenarios;
mod space;
mod steps;
mod trees;
mod turns;
mod world;
mod writers;

use std::time::{Duration, Instant};

use disk::{Crash, Feature, Kernel, Sim, Synced};
use rescind::ErrorKind;
use rescind::store::Durability::{Power, Process};
use rescind::store::{Access, Durability};
use world::{Script, Work, unfinished_run};

fn number_in(variable: &str) -> Option<u64> {
    std::env::var(variable)
        .ok()
        .map(|text| text.parse().unwrap_or_else(|_| panic!("{variable} is no number")))
}

fn is_tracing() -> bool {
    std::env::var_os("RESCIND_TRACE").is_some()
}

fn trace_end(sim: &Sim) {
    if is_tracing() {
        println!("[{}] the end", sim.digest());
    }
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
fn a_kernel_that_reuses_mount_ids_or_hides_its_boot_id_loses_nothing() {
    for (seed, durability) in [Power, Power, Process].into_iter().cycle().take(6).enumerate() {
        let kernel = Kernel { reuses_mount_ids: seed % 2 == 0, hides_boot_id: seed != 0 };
        assert!(
            Script { kernel, ..Script::new(seed as u64, Work::Both, durability) }
                .run()
                .judge
                .crashes
                > 100
        );
    }
}

/// With no sync, a loss that leaves no trace in the store's files cannot be noticed.
#[test]
fn process_durability_owns_up_to_a_remount_that_leaves_a_trace() {
    let (mut right, mut refused) = (0, 0);
    for seed in 0..120 {
        let kernel = Kernel { reuses_mount_ids: seed % 2 == 0, hides_boot_id: false };
        let script = Script {
            crashes_everywhere: false,
            steps: 30,
            kernel,
            ..Script::new(seed, Work::Both, Process)
        };
        let mut world = script.run();
        // All reaches the disk but one of the store's files, which is as it was earlier.
        for name in ["log", "index", "stamps", "hint", "shared"] {
            let sim = world.sim.synced().after(Crash::Remount);
            damage::put_back(&sim, name, world.rng.choice(&world.past).unwrap());
            match world.judge.judge(&sim, &[world.model.clone()], 3) {
                Ok(_) => right += 1,
                Err(objection) => {
                    let kind = objection.downcast_ref().map(rescind::store::Error::kind);
                    let again = world.judge.setting.open(&sim).err().map(|error| error.kind());
                    assert!(name == "log" && kind.is_some(), "{script:?}, {name}: {objection}");
                    assert!(
                        kind == Some(ErrorKind::Damaged)
                            || [kind, again] == [Some(ErrorKind::Unvouched); 2]
                    );
                    refused += 1;
                }
            }
        }
    }
    assert!(right > 400 && refused > 50, "{right} right and {refused} refused");
}

#[test]
fn random_runs() {
    for seed in number_in("RESCIND_SEED").map_or(0..8, |seed| seed..seed + 1) {
        Script::random(seed).run();
    }
}

#[test]
fn a_seed_leaves_the_same_bytes_each_time() {
    for seed in 8..11 {
        let [first, second] = [(); 2].map(|()| Script::random(seed).run().sim.digest());
        assert_eq!(first, second, "seed {seed}");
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
fn three_calls_in_a_row_fail_in_turn() {
    let script =
        Script { crashes_everywhere: false, steps: 150, ..Script::new(4, Work::Files, Power) };
    for call in 1..200 {
        let world = Script { failing: (call..call + 3).collect(), ..script.clone() }.run();
        assert!(world.sim.state().failures > 0);
    }
}

/// The index is checked, and built again, so its syncs buy only speed.
#[test]
fn a_disk_that_ignores_the_syncs_of_the_index_loses_nothing() {
    for seed in 0..4 {
        Script { ignored: Some(Synced::Index), ..Script::new(seed, Work::Both, Power) }.run();
    }
}

#[test]
fn the_model_objects_to_each_kind_of_missing_sync() {
    for ignored in
        [Synced::Log, Synced::Checkpoint, Synced::Directory, Synced::File, Synced::FileSystem]
    {
        let script =
            |seed| Script { ignored: Some(ignored), ..Script::new(seed, Work::Both, Power) };
        assert!(
            (0..200).any(|seed| script(seed).try_run().is_err()),
            "nothing missed the syncs of {ignored:?}"
        );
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

/// Runs every kind of simulation on these seeds.
fn run_seeds(seeds: impl Iterator<Item = u64>) {
    let (mut runs, mut crashes, mut failures) = (0, 0, 0);
    for seed in seeds {
        let world = Script::random(seed).run();
        crashes += intruder::run(seed).0;
        if seed.is_multiple_of(4) {
            writers::run(seed);
            crashes += pages::run(seed / 4, seed.is_multiple_of(32)) as u64;
        }
        (runs, crashes, failures) =
            (runs + 1, crashes + world.judge.crashes, failures + world.sim.state().failures);
    }
    println!("[{runs} seeds] {crashes} simulated crashes, {failures} failed calls: nothing lost");
}

#[test]
#[ignore = "`make test-seeds` runs it"]
fn first_seeds() {
    run_seeds(0..number_in("RESCIND_SEEDS").unwrap_or(8));
}

/// Takes four fifths of the time, and leaves the rest to real kills.
#[test]
#[ignore = "`make soak` runs it"]
fn soak() {
    let limit = Duration::from_secs(number_in("RESCIND_SOAK_SECONDS").unwrap_or(10)) * 4 / 5;
    let first = number_in("RESCIND_SEED").unwrap_or_else(|| fastrand::u64(..1 << 40));
    println!("from seed {first}");
    let start = Instant::now();
    run_seeds((first..).take_while(|_| start.elapsed() < limit));
}
