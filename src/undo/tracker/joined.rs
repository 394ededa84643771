//! What a recoverable log asks of its tracker. The log names the slots, and positions are its own.

use super::memory::{Parts, Slot};
use super::{OPEN, Transaction};
use crate::undo::record::{MAX_KEYS, check_keys};
use crate::undo::ring::{Linked, Ring};
use crate::undo::walk::Walk;
use crate::{Error, ErrorKind};

impl Parts<'_> {
    /// Begins a transaction that the log has named.
    pub fn adopt(&mut self, transaction: Transaction, xid: u64) -> Result<(), Error> {
        let at = transaction.slot();
        let full = Error::new(ErrorKind::Full, "the tracker has fewer slots than the log");
        let slot = self.slots.get_mut(at).ok_or(full)?;
        // Only `Tracker::begin` moves the clock.
        if self.state.clock != 0 || slot.state != 0 {
            return Err(Error::new(ErrorKind::State, "the tracker is in use without this log"));
        }
        let ticket = transaction.0;
        *slot = Slot { xid, ticket, state: OPEN, oldest_position: u64::MAX, ..Slot::default() };
        self.state.slots_in_use = self.state.slots_in_use.max(at as u32 + 1);
        self.state.is_joined = 1;
        Ok(())
    }

    /// The position above which nothing is pending, or `None` once the transaction has ended.
    pub fn head_position(&self, transaction: Transaction) -> Result<Option<u64>, Error> {
        let position = |at: usize| match self.index.chains[at].head {
            0 => Ok(0),
            head => self.node(head).map(|node| node.position),
        };
        self.slot(transaction).map(position).transpose()
    }

    /// Settles an open transaction's records above `head`.
    pub fn cut(&mut self, transaction: Transaction, head: u64) -> Result<(), Error> {
        let at = self.open_slot(transaction)?;
        while self.head_position(transaction)? > Some(head) {
            let (mut keys, mut older) = ([0; MAX_KEYS], [0; MAX_KEYS]);
            let links = self.links(self.index.chains[at].head, &mut keys, &mut older)?;
            self.settled(at, links, false)?;
        }
        Ok(())
    }

    /// Enters an aborted transaction, in a tracker that has freed no node since it was cleared.
    ///
    /// Its records come newest first, and must be entered oldest first. So their positions wait at
    /// the far end of the nodes, which the entering cannot reach before it has taken them.
    pub fn restore(
        &mut self,
        transaction: Transaction,
        ring: &Ring<'_>,
        mut walk: Walk,
    ) -> Result<(), Error> {
        self.adopt(transaction, walk.xid)?;
        let (mut waiting, mut keys) = (self.nodes.len(), 0);
        while !walk.is_done() {
            let Linked { record, is_settled: false } = walk.step(ring)? else { continue };
            check_keys(record.keys())
                .map_err(|_| Error::damaged("a record has impossible keys", record.position))?;
            keys += record.keys().len() as u64;
            if keys > self.state.free_nodes {
                return Err(super::FULL);
            }
            waiting -= 1;
            self.nodes[waiting].position = record.position;
        }
        for at in waiting..self.nodes.len() {
            let position = self.nodes[at].position;
            if let Some(later) = self.nodes.get(at + 16) {
                ring.fetch(later.position);
            }
            self.track(transaction, Ok(position), ring.read(position)?.record.keys(), 0)?;
        }
        self.abort(transaction).map(drop)
    }
}
