//! A full disk.

use rescind::ErrorKind;
use rescind::store::Durability::{Power, Process};
use rescind::store::Scope;
use rescind::store::disk::{Disk, Reach};

use crate::disk::{Crash, Plan};
use crate::host;
use crate::world::unfinished_run;

#[test]
fn a_full_disk_does_not_stop_rollback_or_recovery() {
    for mut world in unfinished_run(0..40, Power, 60) {
        // A copy of the root needs room once, to write down where its files are.
        world.stores[0].settle("missing").unwrap();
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
fn a_transaction_that_has_filled_the_disk_itself_can_be_undone() {
    let mut filled = 0;
    for mut world in unfinished_run(0..60, Power, 90).chain(unfinished_run(60..120, Process, 90)) {
        let capacity_bytes = Some(world.sim.state().used_bytes() + 512 * world.rng.usize(..16));
        let plan = Plan { capacity_bytes, ..Plan::default() };
        world.sim.state().plan = plan.clone();
        for _ in 0..150 {
            world
                .change_files(0)
                .unwrap_or_else(|objection| panic!("{:?}: {objection}", world.script));
        }
        filled += u32::from(world.sim.state().refusals != 0);
        let killed = world.sim.after(Crash::Kill);
        killed.state().plan = plan;
        let drain = |store: &rescind::store::Store| match store.drain() {
            Err(error) if error.kind() != ErrorKind::UndoPending => {
                panic!("{:?}: {error}", world.script)
            }
            _ => {}
        };
        drain(&world.judge.setting.open(&killed).unwrap());
        world.open.drain(..).for_each(|open| open.transaction.rollback(false).unwrap());
        drain(&world.stores[0]);
        for sim in [&killed, &world.sim] {
            world.judge.judge(&sim.after(Crash::Kill), &[world.model.clone()], 0).unwrap();
        }
    }
    assert!(filled > 30, "only {filled} runs filled the disk");
}
