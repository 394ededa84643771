//! Damage to the store's own files: flipped bits, blocks that are zeroed, old or swapped, and old copies.

use std::collections::BTreeSet;

use rescind::ErrorKind;
use rescind::store::Durability::{Power, Process};

use crate::disk::{Crash, Id, Plan, Sim};
use crate::model::Root;
use crate::world::{World, unfinished_run};

const FILES: [&str; 7] =
    ["log", "index", "stamps", "hint", "checkpoint.0", "checkpoint.1", "shared"];

fn read(sim: &Sim, name: &str) -> Vec<u8> {
    let mut state = sim.state();
    let id = state.own_file(name).unwrap();
    state.machine.inode(id).contents.bytes().to_vec()
}

fn write(sim: &Sim, name: &str, bytes: &[u8]) {
    let mut state = sim.state();
    let id = state.own_file(name).unwrap();
    let contents = &mut state.machine.inode(id).contents;
    contents.resize(bytes.len());
    contents.write(0, bytes);
}

pub fn put_back(sim: &Sim, name: &str, past: &Sim) {
    write(sim, name, &read(past, name));
}

/// A machine on which nothing runs, and what has come of damaging it.
struct Victim {
    intact: Sim,
    /// The files that the root must come to hold, however the prepared transactions are decided.
    originals: BTreeSet<Id>,
    right: u32,
    refused: u32,
}

impl Victim {
    /// After a kill, after a close, and with all on the disk after a power cut.
    fn all_of(world: &mut World) -> Vec<Self> {
        let mut machines = vec![world.sim.after(Crash::Kill)];
        machines.extend(
            world.judge.setting.is_power().then(|| world.sim.synced().after(Crash::PowerCut)),
        );
        world.open.clear();
        world.stores.clear();
        world.sim.state().plan = Plan::default();
        machines.push(world.sim.after(Crash::Kill));
        let victim = |intact: Sim| {
            let [committed, undone] = [true, false].map(|commit| -> BTreeSet<Id> {
                let sim = intact.after(Crash::Kill);
                let store = world.judge.setting.open(&sim).unwrap();
                for gid in store.prepared().unwrap() {
                    if commit {
                        store.commit_prepared(&gid)
                    } else {
                        store.rollback_prepared(&gid, false)
                    }
                    .unwrap();
                }
                store.settle(".").unwrap();
                Root::read(&sim).paths.into_values().collect()
            });
            Self { intact, originals: &committed & &undone, right: 0, refused: 0 }
        };
        machines.into_iter().map(victim).collect()
    }

    fn suffer(
        &mut self,
        world: &mut World,
        name: &str,
        bytes: &[u8],
        what: std::fmt::Arguments<'_>,
    ) {
        let sim = self.intact.after(Crash::Kill);
        write(&sim, name, bytes);
        let Err(objection) = world.judge.judge(&sim, std::slice::from_ref(&world.model), 3) else {
            self.right += 1;
            return;
        };
        // Only the log cannot be derived again. A flipped bit can also make the others accuse it.
        let error = objection.downcast_ref::<rescind::store::Error>();
        let is_clear = error.is_some_and(|error| {
            // Without the time of the last power cut, a write from before it looks like another's.
            let is_stuck = name == "shared" && error.kind() == ErrorKind::Unrestored;
            (is_stuck || matches!(error.kind(), ErrorKind::Damaged | ErrorKind::Unvouched))
                && error.path().is_some()
        });
        let script = &world.script;
        assert!(
            is_clear && matches!(name, "log" | "shared"),
            "{what} of {name} in {script:?}: {objection}"
        );
        assert!(
            self.originals.is_subset(&sim.state().named()),
            "{what} of {name} in {script:?} lost an original"
        );
        self.refused += 1;
    }
}

#[test]
fn any_flipped_byte_gives_the_right_result_or_a_clear_error() {
    let mut world = unfinished_run(0..100, Power, 25).next().unwrap();
    let (mut right, mut refused) = (0, 0);
    for mut victim in Victim::all_of(&mut world).into_iter().take(2) {
        for name in FILES {
            let intact = read(&victim.intact, name);
            for offset in 0..intact.len() {
                let mut bytes = intact.clone();
                bytes[offset] ^= 1 << (offset % 7);
                victim.suffer(&mut world, name, &bytes, format_args!("byte {offset}"));
            }
        }
        (right, refused) = (right + victim.right, refused + victim.refused);
    }
    assert!(right > 100 && refused > 100, "{right} right and {refused} refused");
}

#[test]
fn any_zeroed_old_or_swapped_block_gives_the_right_result_or_a_clear_error() {
    let (mut right, mut refused) = (0, 0);
    for mut world in unfinished_run(0..24, Power, 70).chain(unfinished_run(24..36, Process, 70)) {
        let past = std::mem::take(&mut world.past);
        for mut victim in Victim::all_of(&mut world) {
            for name in FILES {
                let intact = read(&victim.intact, name);
                let olds: Vec<_> = past.iter().map(|sim| read(sim, name)).collect();
                let mut harms: Vec<(String, Vec<u8>)> =
                    olds.iter().map(|old| ("an old copy".into(), old.clone())).collect();
                let block_bytes = *world.rng.choice(&[256, 512, 4096]).unwrap();
                for start in (0..intact.len()).step_by(block_bytes) {
                    let (block, other) = (
                        start..intact.len().min(start + block_bytes),
                        world.rng.usize(..intact.len()),
                    );
                    let mut harm = |what, source: &[u8], from: usize| {
                        let mut bytes = intact.clone();
                        block.clone().for_each(|at| {
                            bytes[at] = source.get(from + at - start).copied().unwrap_or(0)
                        });
                        harms.push((format!("{what} at {block:?}"), bytes));
                    };
                    harm("zeros", &[], 0);
                    harm("another block", &intact, other / block_bytes * block_bytes);
                    harm("an old block", world.rng.choice(&olds).unwrap(), start);
                }
                for (what, bytes) in harms.iter().filter(|(_, bytes)| *bytes != intact) {
                    victim.suffer(&mut world, name, bytes, format_args!("{what}"));
                }
            }
            (right, refused) = (right + victim.right, refused + victim.refused);
        }
    }
    assert!(right > 2000 && refused > 200, "{right} right and {refused} refused");
}
