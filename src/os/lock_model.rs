//! Every interleaving of the mutex, with its holder dying.

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::{AtomicBool, Ordering::SeqCst};
use loom::thread;

use super::lock::{Mutex, Peers, Word};

#[derive(Default)]
struct World {
    mutex: Mutex,
    /// By id. A kernel lock orders a death before whoever learns of it.
    is_dead: [AtomicBool; 5],
    /// Loom objects to any access that the mutex has not ordered.
    guarded: UnsafeCell<Guarded>,
}

#[derive(Default)]
struct Guarded {
    entries: u32,
    is_half_done: bool,
    repairs: u32,
}

struct Process {
    world: Arc<World>,
    id: u32,
    gives_up: bool,
    /// The negative control: it takes every other process for dead.
    is_blind: bool,
}

impl Peers for Process {
    type Error = ();

    fn id(&self) -> u32 {
        self.id
    }

    fn is_alive(&self, id: u32) -> Result<bool, ()> {
        Ok(!self.is_blind && !self.world.is_dead[id as usize].load(SeqCst))
    }

    /// Any sleep may end at any time, so nothing relies on a wake-up.
    fn doze(&self, _: &Word, _: u32, _: u32) -> Result<(), ()> {
        thread::yield_now();
        if self.gives_up { Err(()) } else { Ok(()) }
    }

    fn wake_one(&self, _: &Word) {}
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Leaves,
    DiesInside,
    DiesAfter,
    GivesUp,
    IsBlind,
}

fn live(world: Arc<World>, id: u32, fate: Fate) {
    let process =
        Process { world, id, gives_up: fate == Fate::GivesUp, is_blind: fate == Fate::IsBlind };
    let Ok(held) = process.world.mutex.lock(&process) else { return };
    process.world.guarded.with_mut(|guarded| {
        // SAFETY: loom checks that the mutex makes it ours.
        let guarded = unsafe { &mut *guarded };
        assert_eq!(
            held.holder_died, guarded.is_half_done,
            "a death is told to the next holder, and only then"
        );
        guarded.repairs += u32::from(held.holder_died);
        (guarded.entries, guarded.is_half_done) = (guarded.entries + 1, fate == Fate::DiesInside);
    });
    if fate == Fate::DiesInside {
        core::mem::forget(held)
    } else {
        drop(held)
    }
    process.world.is_dead[id as usize]
        .store(matches!(fate, Fate::DiesInside | Fate::DiesAfter), SeqCst);
}

/// The first process runs on the model's own thread, and a last one comes when all are done.
fn check(fates: &'static [Fate]) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = (fates.len() > 2).then_some(3);
    model.check(move || {
        let world = Arc::new(World::default());
        let spawn = |(id, &fate)| {
            let world = world.clone();
            thread::spawn(move || live(world, id, fate))
        };
        let others: std::vec::Vec<_> = (2..).zip(&fates[1..]).map(spawn).collect();
        live(world.clone(), 1, fates[0]);
        others.into_iter().for_each(|other| other.join().unwrap());
        live(world.clone(), 4, Fate::Leaves);
        let count = |fate| fates.iter().filter(|&&each| each == fate).count() as u32;
        // SAFETY: every other thread has been joined.
        let (entries, repairs) =
            world.guarded.with(|guarded| unsafe { ((*guarded).entries, (*guarded).repairs) });
        assert!(entries + count(Fate::GivesUp) > fates.len() as u32);
        assert_eq!(repairs, count(Fate::DiesInside));
    });
}

#[test]
fn model_check_that_one_waiter_takes_over_from_the_dead() {
    check(&[Fate::DiesInside, Fate::Leaves]);
    check(&[Fate::DiesInside, Fate::DiesInside]);
    check(&[Fate::DiesInside, Fate::Leaves, Fate::GivesUp]);
}

#[test]
fn model_check_that_no_one_takes_over_from_the_living() {
    check(&[Fate::Leaves, Fate::Leaves]);
    check(&[Fate::DiesAfter, Fate::Leaves]);
    check(&[Fate::DiesAfter, Fate::Leaves, Fate::GivesUp]);
}

#[test]
#[should_panic]
fn model_check_objects_to_a_wrong_verdict_of_death() {
    check(&[Fate::Leaves, Fate::IsBlind]);
}
