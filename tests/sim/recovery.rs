//! The judge: recovers a crashed machine, and compares all that it holds with the model.

use std::sync::Arc;

use fastrand::Rng;
use rescind::ErrorKind;
use rescind::store::disk::{Disk, Open, Reach};
use rescind::store::{Access, Durability, Geometry, Options, Scope, Store};

use crate::disk::{Crash, Sim};
use crate::host::{Host, PAGES};
use crate::model::{Model, Root};

/// Starts the GID of a transaction that declares one and is never prepared. A crash may yet leave it so.
pub const DECLARED: &[u8] = b"declared ";

/// What the store did wrong.
pub type Objection = Box<dyn std::error::Error>;

#[derive(Clone, Copy, Debug)]
pub struct Setting {
    pub durability: Durability,
    pub geometry: Geometry,
}

impl Setting {
    pub const fn small(durability: Durability) -> Self {
        let geometry = Geometry {
            segment_bytes: 4096,
            checkpoint_bytes: 2048,
            transactions: 8,
            first_buckets: 2,
        };
        Self { durability, geometry }
    }

    pub fn is_power(&self) -> bool {
        self.durability == Durability::Power
    }

    /// The crashes that this durability promises to survive.
    pub fn crashes(&self) -> &'static [Crash] {
        if self.is_power() {
            &[Crash::Kill, Crash::Remount, Crash::PowerCut]
        } else {
            &[Crash::Kill]
        }
    }

    pub fn options(&self, sim: &Sim) -> Options {
        Options::default()
            .durability(self.durability)
            .geometry(self.geometry)
            .worker(false)
            .disk(Arc::new(sim.clone()))
    }

    pub fn open(&self, sim: &Sim) -> rescind::store::Result<Store> {
        let store = rescind::open("/root", self.options(sim))?;
        for gid in store.prepared()?.iter().filter(|gid| gid.starts_with(DECLARED)) {
            store.rollback_prepared(gid, false)?;
        }
        Ok(store)
    }
}

/// Makes the next recovery build the key index again from the log.
pub fn spoil_index(sim: &Sim) {
    let disk = sim.reliable();
    let home = disk.open(disk.open_root(b"").unwrap().0, b".rescind", Open::Lookup);
    if let Ok(index) = home.and_then(|home| disk.open(home, b"index", Open::Write)) {
        disk.write(index, 0, &[0; 16]).and_then(|()| disk.sync(index, Reach::Data)).unwrap();
    }
}

pub struct Judge {
    pub setting: Setting,
    pub rng: Rng,
    pub crashes: u64,
    pub copies: u64,
    /// The copies that were refused, since they show too little of an unfinished exchange.
    pub ambiguous_copies: u64,
}

impl Judge {
    /// Once in so many times, gives a copy of the crashed machine's root.
    pub fn now_and_then_copy(&mut self, sim: Sim, times: u8) -> Sim {
        if self.rng.u8(..times) != 0 {
            return sim;
        }
        let drained = self.setting.open(&sim.copied()).and_then(|store| store.drain());
        if drained.is_err_and(|error| error.to_string().contains("cannot be told apart")) {
            self.ambiguous_copies += 1;
            return sim;
        }
        self.copies += 1;
        sim.copied()
    }

    /// Judges the crashes that `sim` has taken. Each must come out as one of the `allowed` models.
    pub fn judge_crashes(
        &mut self,
        sim: &Sim,
        allowed: &[Model],
        depth: u32,
    ) -> Result<(), Objection> {
        let images = std::mem::take(&mut sim.state().images);
        for image in images {
            self.crashes += 1;
            let sim = self.now_and_then_copy(image.sim, 8);
            let verdict = self.judge(&sim, allowed, depth);
            verdict.map_err(|objection| {
                format!("{:?} before {:?}: {objection}", image.crash, image.before)
            })?;
        }
        Ok(())
    }

    /// Says which model the machine matches. Now and then its recovery is crashed too.
    pub fn judge(&mut self, sim: &Sim, allowed: &[Model], depth: u32) -> Result<usize, Objection> {
        let crashes_again = depth < 3 && self.rng.u32(..600 << depth.min(3)) == 0;
        sim.state().is_tracking = crashes_again;
        if self.rng.u8(..40) == 0 {
            spoil_index(sim);
        }
        let inspected = self.inspect(sim)?;
        sim.state().plan.crashes = if crashes_again { self.setting.crashes() } else { &[] };
        let (host, store) = (Host::open(sim, self.setting.is_power()), self.setting.open(sim)?);
        let mut gids = store.prepared()?;
        if inspected.is_some_and(|inspected| inspected != gids) {
            return Err("inspection and recovery disagree".into());
        }
        gids.sort();
        let mut candidates: Vec<_> = allowed
            .iter()
            .cloned()
            .enumerate()
            .filter(|(_, model)| model.prepared.keys().eq(&gids))
            .collect();
        if candidates.is_empty() {
            return Err(format!("the wrong transactions are prepared: {gids:?}").into());
        }
        self.judge_crashes(sim, allowed, depth + 1)?;
        for gid in gids {
            let (commit, mut during) = (self.rng.bool(), Vec::new());
            if commit {
                store.commit_prepared(&gid)?
            } else {
                store.rollback_prepared(&gid, false)?
            }
            for (_, model) in &mut candidates {
                during.extend(crashes_again.then(|| model.clone()));
                let changes = model.prepared.remove(&gid).unwrap();
                model.committed.apply(if commit { &changes } else { &[] });
                during.extend(crashes_again.then(|| model.clone()));
            }
            self.judge_crashes(sim, &during, depth + 1)?;
        }
        let (numbers, models): (Vec<usize>, Vec<Model>) = candidates.into_iter().unzip();
        let matched = self.compare(sim, &host, &store, &models)?;
        store.verify()?;
        store.close()?;
        self.judge_crashes(sim, &models[matched..=matched], depth + 1)?;
        Ok(numbers[matched])
    }

    /// Now and then, the prepared transactions as an open that changes nothing sees them.
    fn inspect(&mut self, sim: &Sim) -> Result<Option<Vec<Vec<u8>>>, Objection> {
        if self.rng.u8(..40) != 0 {
            return Ok(None);
        }
        match rescind::open("/root", self.setting.options(sim).access(Access::Inspect)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            store => {
                let gids = store?.prepared()?.into_iter();
                Ok(Some(gids.filter(|gid| !gid.starts_with(DECLARED)).collect()))
            }
        }
    }

    /// Reads a few keys as soon as they are settled, and then everything after a drain.
    fn compare(
        &mut self,
        sim: &Sim,
        host: &Host,
        store: &Store,
        models: &[Model],
    ) -> Result<usize, Objection> {
        let (mut pages, mut files) = (Vec::new(), Vec::new());
        for _ in 0..if self.rng.u8(..4) == 0 { PAGES } else { 0 } {
            let key = self.rng.u64(..PAGES as u64);
            host.settle(store, Scope::Key(key), &mut self.rng)?;
            pages.push((key as usize, host.read(key)));
        }
        if self.rng.u8(..4) == 0 {
            let mut paths: Vec<String> = models[0]
                .committed
                .paths
                .keys()
                .cloned()
                .chain(Root::read(sim).paths.into_keys())
                .collect();
            self.rng.shuffle(&mut paths);
            for path in paths.into_iter().take(4) {
                store.settle(&path)?;
                files.push((path, Root::read(sim)));
            }
        }
        host.settle(store, Scope::Any, &mut self.rng)?;
        store.drain()?;
        let found = Root::read(sim);
        let Some(matched) =
            models.iter().position(|model| model.committed.differs(&found).is_none())
        else {
            let differences: Vec<_> =
                models.iter().filter_map(|model| model.committed.differs(&found)).collect();
            return Err(differences.join("; or ").into());
        };
        if let Some((key, _)) = pages.iter().find(|(key, page)| found.pages[*key] != *page) {
            return Err(format!(
                "page {key} was wrong when it was settled, after {:?}",
                store.recovery()
            )
            .into());
        }
        if let Some(difference) = files.iter().find_map(|(path, then)| found.differs_at(then, path))
        {
            return Err(format!("when it was settled, {difference}").into());
        }
        let (unfinished, holds) = (store.unfinished()?, sim.state().holds());
        if !unfinished.is_empty() || !holds.is_empty() {
            return Err(format!("a drain left {unfinished:?} and the holds of {holds:?}").into());
        }
        // No other program is at work, so nothing may be taken for one's.
        let kept = store.kept()?;
        if kept.iter().any(|kept| kept.path.is_some()) && sim.state().machine.copies == 0 {
            return Err(format!("a drain kept {kept:?}").into());
        }
        Ok(matched)
    }
}
