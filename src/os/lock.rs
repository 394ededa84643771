//! A mutex between processes that survives the death of its holder.
//!
//! The word holds the store's own id for the holder, so it means the same in every PID namespace
//! and under every C library.
//! 1. Only the holder clears the word, and a waiter replaces it only once the holder is dead.
//! 2. An id is not used twice, so a waiter cannot take a newcomer for the one that died.
//! 3. Every sleep is short, so a wake-up that dies with its sender is not missed for long.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::shared::Word;

const HAS_WAITERS: u32 = 1 << 31;
const SPINS: u32 = if cfg!(all(loom, test)) { 0 } else { 200 };

/// The processes that share a mutex, as one of them sees them.
pub(crate) trait Peers {
    type Error;

    /// Above 0, and below 2^31.
    fn id(&self) -> u32;
    /// Once false for an id, it stays so.
    fn is_alive(&self, id: u32) -> Result<bool, Self::Error>;
    /// Sleeps for a while if the word is `seen`. An error ends the wait.
    fn doze(&self, word: &Word, seen: u32, earlier_dozes: u32) -> Result<(), Self::Error>;
    fn wake_one(&self, word: &Word);
}

#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Mutex(Word);

pub(crate) struct Held<'a, P: Peers> {
    word: &'a Word,
    peers: &'a P,
    /// The last holder died, perhaps halfway through a change.
    pub holder_died: bool,
}

impl Mutex {
    #[inline(always)]
    pub fn lock<'a, P: Peers>(&'a self, peers: &'a P) -> Result<Held<'a, P>, P::Error> {
        let holder_died = !self.replace(0, peers.id()) && self.wait(peers, u32::MAX)? == Some(true);
        Ok(Held { word: &self.0, peers, holder_died })
    }

    /// `None` if a live holder still has it after so many sleeps.
    pub fn lock_within<'a, P: Peers>(
        &'a self,
        peers: &'a P,
        dozes: u32,
    ) -> Result<Option<Held<'a, P>>, P::Error> {
        let taken =
            if self.replace(0, peers.id()) { Some(false) } else { self.wait(peers, dozes)? };
        Ok(taken.map(|holder_died| Held { word: &self.0, peers, holder_died }))
    }

    #[inline(always)]
    fn replace(&self, old: u32, new: u32) -> bool {
        self.0.compare_exchange(old, new, Acquire, Relaxed).is_ok()
    }

    /// Takes the mutex, and says whether from the dead.
    #[cold]
    fn wait<P: Peers>(&self, peers: &P, most_dozes: u32) -> Result<Option<bool>, P::Error> {
        for _ in 0..SPINS {
            if self.0.load(Relaxed) == 0 && self.replace(0, peers.id()) {
                return Ok(Some(false));
            }
            core::hint::spin_loop();
        }
        let (own, mut dozes) = (peers.id() | HAS_WAITERS, 0);
        loop {
            let Err(seen) = self.0.compare_exchange(0, own, Acquire, Relaxed) else {
                return Ok(Some(false));
            };
            let flagged = seen | HAS_WAITERS;
            if !self.replace(seen, flagged) {
                continue;
            }
            if dozes < most_dozes {
                peers.doze(&self.0, flagged, dozes)?;
            }
            let is_unchanged = self.0.load(Relaxed) == flagged;
            if is_unchanged && !peers.is_alive(seen & !HAS_WAITERS)? && self.replace(flagged, own) {
                return Ok(Some(true));
            }
            if dozes == most_dozes {
                return Ok(None);
            }
            dozes = (dozes + 1).min(u32::MAX - 1);
        }
    }
}

impl<P: Peers> Drop for Held<'_, P> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.word.swap(0, Release) & HAS_WAITERS != 0 {
            self.peers.wake_one(self.word);
        }
    }
}
