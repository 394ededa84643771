//! Every interleaving of the mutex, with its holder dying.

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::{AtomicBool, AtomicU32 as Word, Ordering::SeqCst};
use loom::thread;

use lock::{Mutex, Peers};

#[allow(dead_code)]
#[path = "lock.rs"]
mod lock;
mod shared {
    pub(crate) type Word = loom::sync::atomic::AtomicU32;
}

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
    deaths: u32,
    is_half_done: bool,
    repairs: u32,
}

struct Process {
    world: Arc<World>,
    id: u32,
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

    /// Any sleep may end at once, so nothing relies on a wake-up. The second is interrupted, which
    /// keeps the model finite.
    fn doze(&self, _: &Word, _: u32, earlier_dozes: u32) -> Result<(), ()> {
        if earlier_dozes == 0 { Ok(()) } else { Err(()) }
    }

    fn wake_one(&self, _: &Word) {}
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Leaves,
    DiesInside,
    DiesAfter,
    IsBlind,
}

/// Says whether the process got in.
fn live(world: Arc<World>, id: u32, fate: Fate) -> bool {
    let process = Process { world, id, is_blind: fate == Fate::IsBlind };
    let Ok(held) = process.world.mutex.lock(&process) else { return false };
    process.world.guarded.with_mut(|guarded| {
        // SAFETY: loom checks that the mutex makes it ours.
        let guarded = unsafe { &mut *guarded };
        assert_eq!(
            held.holder_died, guarded.is_half_done,
            "a death is told to the next holder, and only then"
        );
        guarded.repairs += u32::from(held.holder_died);
        (guarded.entries, guarded.is_half_done) = (guarded.entries + 1, fate == Fate::DiesInside);
        guarded.deaths += u32::from(guarded.is_half_done);
    });
    if fate == Fate::DiesInside {
        core::mem::forget(held)
    } else {
        drop(held)
    }
    process.world.is_dead[id as usize]
        .store(matches!(fate, Fate::DiesInside | Fate::DiesAfter), SeqCst);
    true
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
        let first = u32::from(live(world.clone(), 1, fates[0]));
        let rest: u32 = others.into_iter().map(|other| u32::from(other.join().unwrap())).sum();
        assert!(live(world.clone(), 4, Fate::Leaves), "the mutex is held by no one alive");
        // SAFETY: every other thread has been joined.
        let guarded = world.guarded.with(|guarded| unsafe { guarded.read() });
        assert_eq!((guarded.entries, guarded.repairs), (first + rest + 1, guarded.deaths));
    });
}

#[test]
fn model_check_that_one_waiter_takes_over_from_the_dead() {
    check(&[Fate::DiesInside, Fate::Leaves]);
    check(&[Fate::DiesInside, Fate::DiesInside]);
    check(&[Fate::DiesInside, Fate::Leaves, Fate::Leaves]);
}

#[test]
fn model_check_that_no_one_takes_over_from_the_living() {
    check(&[Fate::Leaves, Fate::Leaves]);
    check(&[Fate::DiesAfter, Fate::Leaves]);
    check(&[Fate::DiesAfter, Fate::Leaves, Fate::Leaves]);
}

#[test]
#[should_panic]
fn model_check_objects_to_a_wrong_verdict_of_death() {
    check(&[Fate::Leaves, Fate::IsBlind]);
}
