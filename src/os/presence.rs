//! Who has the store open: kernel locks on the bytes of the file `lock`, which die with their holder.
//!
//! Byte 0 is the gate, held while a process opens or closes the store. Byte N is process N,
//! and the byte after the last is a turn for long work. A
//! process's *id* is its number, below a count of the times that the number has been taken.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::disk::{Disk, Errno, Lock, Open};
use super::error::{Doing, Error, Result};
use super::forks::Uninherited;
use super::home::Home;
use super::lock::Peers;
use super::patience;
use super::shared::{Carver, Part, shareable};
use crate::ErrorKind;

/// The most times that a store may be open at once, in all processes together.
pub const MAX_PROCESSES: usize = 1024;

pub(crate) const FILE: &str = "lock";
const NUMBERS: u32 = 2 * MAX_PROCESSES as u32;
const TURN: u32 = MAX_PROCESSES as u32 + 1;
const HAS_LEFT: u32 = 1 << 31;
/// How soon a waiter notices that a process has died, or that it should give up.
const LONGEST_SLEEP: Duration = Duration::from_millis(20);
const UNLOCK_ATTEMPTS: u32 = 16;

/// The open lock file.
pub(crate) struct Gate {
    pub disk: Arc<dyn Disk>,
    file: Uninherited,
    /// 1 while a thread has the turn, since they all share one descriptor.
    has_turn: AtomicU32,
}

pub(crate) struct Turn<'g>(&'g Gate);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let _ = self.0.unlock(TURN);
        self.0.has_turn.store(0, SeqCst);
    }
}

impl Gate {
    /// Opens the lock file, and waits for the gate. `None` if the store was removed meanwhile.
    pub fn enter(home: &Home, how: Open) -> Result<Option<Self>> {
        let file = match Uninherited::open(&home.disk, home.fd, FILE.as_bytes(), how) {
            Err(Errno::NOENT) if how == Open::Create => return Ok(None),
            file => file.doing("opening", FILE)?,
        };
        let gate = Self { disk: home.disk.clone(), file, has_turn: 0.into() };
        gate.take()?;
        let is_gone = home.is_in_the_way()
            && home.disk.stat(gate.file.fd, b"").doing("reading", FILE)?.links == 0;
        Ok((!is_gone).then_some(gate))
    }

    pub fn take(&self) -> Result<()> {
        let mut dozes = 0;
        while !self.lock(0, Lock::Try)? {
            self.doze(&AtomicU32::new(0), 0, dozes, Duration::from_micros(100))?;
            dozes += 1;
        }
        Ok(())
    }

    pub fn release(&self) -> Result<()> {
        self.unlock(0)
    }

    /// It can fail for want of memory, which would shut everyone else out, so it tries again.
    fn unlock(&self, byte: u32) -> Result<()> {
        let attempt = || self.lock(byte, Lock::Release).map(drop);
        (1..UNLOCK_ATTEMPTS).fold(attempt(), |result, _| result.or_else(|_| attempt()))
    }

    /// Waits until no other thread or process has the turn. Its holder waits for nothing else.
    pub fn take_turn(&self) -> Result<Turn<'_>> {
        let mut dozes = 0;
        loop {
            let turn = (self.has_turn.swap(1, SeqCst) == 0).then(|| Turn(self));
            if let Some(turn) = turn
                && self.lock(TURN, Lock::Try)?
            {
                return Ok(turn);
            }
            self.doze(&AtomicU32::new(0), 0, dozes, Duration::from_micros(100))?;
            dozes += 1;
        }
    }

    pub fn is_alone(&self) -> Result<bool> {
        Ok(!self.is_locked(1, MAX_PROCESSES as u32)?)
    }

    fn lock(&self, byte: u32, how: Lock) -> Result<bool> {
        self.disk.lock(self.file.fd, byte.into(), how).doing("locking", FILE)
    }

    fn is_locked(&self, first: u32, count: u32) -> Result<bool> {
        self.disk.is_locked(self.file.fd, first.into(), count.into()).doing("testing a lock", FILE)
    }

    /// The first sleeps for a lock are not counted as waiting: its holder is all but done.
    fn doze(&self, word: &AtomicU32, seen: u32, dozes: u32, first: Duration) -> Result<()> {
        let limit = (first * (1 << dozes.min(8))).min(LONGEST_SLEEP);
        if limit < LONGEST_SLEEP {
            self.disk.sleep(word, seen, limit);
        } else if !self.sleep(word, seen, None)? {
            let cause = "another process has held the store's lock for the whole timeout";
            return Err(Error::new(ErrorKind::NotReady, cause));
        }
        Ok(())
    }

    /// Sleeps for a while if the word is `seen`. False if the call's timeout has run out.
    fn sleep(&self, word: &AtomicU32, seen: u32, blocker: Option<u64>) -> Result<bool> {
        let limit = patience::time_left().unwrap_or(LONGEST_SLEEP).min(LONGEST_SLEEP);
        if limit.is_zero() {
            return Ok(false);
        }
        if !patience::may_wait(blocker) {
            return Err(ErrorKind::Interrupted.into());
        }
        let slept = self.disk.sleep(word, seen, limit);
        patience::set_time_left(patience::time_left().map(|left| left.saturating_sub(slept)));
        Ok(true)
    }
}

/// The id of the last process to take each number.
#[repr(C)]
struct Roster([AtomicU32; MAX_PROCESSES]);

shareable!(atomic Roster);

/// A process, for people.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Who {
    /// In its own PID namespace.
    pub pid: u64,
    /// As `ps` shows it, padded with zeros.
    pub program: [u8; 16],
}

impl Who {
    fn this_process(disk: &dyn Disk) -> Self {
        let (pid, name) = disk.process();
        let mut who = Self { pid: pid.into(), program: [0; 16] };
        who.program[..15].iter_mut().zip(name).for_each(|(to, byte)| *to = byte);
        who
    }
}

/// The [`Who`] of the last process to take a number.
#[repr(C)]
struct Nameplate([AtomicU64; 3]);

shareable!(atomic Nameplate);

/// This process, among those that have the store open.
pub(crate) struct Presence {
    pub gate: Gate,
    roster: Part<Roster>,
    nameplates: Part<Nameplate>,
    id: AtomicU32,
}

impl Presence {
    /// Until it joins, its id serves only for memory that no one shares.
    pub fn new(gate: Gate, carver: &mut Carver) -> Self {
        let (roster, nameplates) = (carver.state(), carver.array(MAX_PROCESSES));
        Self { gate, roster, nameplates, id: NUMBERS.into() }
    }

    /// Takes a number, first of those that were given back. The caller holds the gate.
    pub fn join(&self) -> Result<()> {
        let numbers = |was_returned| {
            (1..).zip(&self.roster.0).filter(move |(_, last)| {
                matches!(last.load(SeqCst), 0 | HAS_LEFT..) == was_returned
            })
        };
        for (number, last) in numbers(true).chain(numbers(false)) {
            if self.gate.lock(number, Lock::Try)? {
                let times = (last.load(SeqCst) / NUMBERS).wrapping_add(1);
                let id = (times.wrapping_mul(NUMBERS) | number) & !HAS_LEFT;
                let words: [u64; 3] = zerocopy::transmute!(Who::this_process(&*self.gate.disk));
                let nameplate = &self.nameplates.all()[number as usize - 1].0;
                nameplate.iter().zip(words).for_each(|(to, word)| to.store(word, Relaxed));
                last.store(id, SeqCst);
                self.id.store(id, SeqCst);
                return Ok(());
            }
        }
        let cause = std::format!("{MAX_PROCESSES} processes have the store open");
        Err(Error::new(ErrorKind::Limit, cause))
    }

    /// The last thing that a process does with the store.
    pub fn leave(&self) {
        self.entry(self.id()).map(|last| last.fetch_or(HAS_LEFT, SeqCst));
    }

    /// The process with an id, if it has joined.
    pub fn who(&self, id: u32) -> Option<Who> {
        let nameplate = self.nameplates.all().get(((id % NUMBERS) as usize).wrapping_sub(1))?;
        Some(zerocopy::transmute!(nameplate.0.each_ref().map(|word| word.load(Relaxed))))
    }

    fn entry(&self, id: u32) -> Option<&AtomicU32> {
        self.roster.0.get(((id % NUMBERS) as usize).wrapping_sub(1))
    }

    #[inline(always)]
    pub fn is_forked(&self) -> bool {
        self.gate.file.is_forked()
    }

    #[inline(always)]
    pub fn check_process(&self) -> Result<()> {
        if !self.is_forked() {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Forked, "the store was opened before a fork; open it again"))
    }

    /// Sleeps for a while, unless the signal has been raised since it gave `token`. False if the
    /// call's timeout has run out. `blocker` is the transaction in the way of a key.
    pub fn await_signal(&self, signal: &Signal, token: u32, blocker: Option<u64>) -> Result<bool> {
        self.gate.sleep(&signal.0, token, blocker)
    }

    /// A sleep that is short enough for nothing to interrupt. Says how long it was.
    pub fn nap(&self, signal: &Signal, token: u32, limit: Duration) -> Duration {
        self.gate.disk.sleep(&signal.0, token, limit)
    }

    #[inline(always)]
    pub fn raise(&self, signal: &Signal) {
        if signal.0.load(SeqCst) % 2 == 1 {
            signal.0.fetch_add(1, SeqCst);
            self.gate.disk.wake(&signal.0, u32::MAX);
        }
    }
}

impl Peers for Presence {
    type Error = Error;

    #[inline(always)]
    fn id(&self) -> u32 {
        self.id.load(Relaxed)
    }

    fn is_alive(&self, id: u32) -> Result<bool> {
        let is_current = self.entry(id).is_some_and(|last| last.load(SeqCst) == id);
        Ok(id == self.id() || (is_current && self.gate.is_locked(id % NUMBERS, 1)?))
    }

    fn doze(&self, word: &AtomicU32, seen: u32, earlier_dozes: u32) -> Result<()> {
        self.gate.doze(word, seen, earlier_dozes, Duration::from_millis(2))
    }

    fn wake_one(&self, word: &AtomicU32) {
        self.gate.disk.wake(word, 1);
    }
}

/// Something to sleep on. It is odd while anyone listens, so raising it is otherwise free.
#[repr(transparent)]
pub(crate) struct Signal(AtomicU32);

impl Signal {
    /// The token for [`Presence::await_signal`]. Take it before the last look at what is awaited.
    pub fn listen(&self) -> u32 {
        self.0.fetch_or(1, SeqCst) | 1
    }

    pub fn was_raised_since(&self, token: u32) -> bool {
        self.0.load(SeqCst) != token
    }
}
