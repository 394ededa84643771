//! A run: random work by several handles, with each step's crashes judged as soon as it ends.

use std::collections::BTreeMap;

use fastrand::Rng;
use rescind::ErrorKind;
use rescind::store::{Durability, Geometry, Savepoint, Store, Transaction};

use crate::bystander::Bystander;
use crate::disk::{Crash, Kernel, Plan, Sim, Synced};
use crate::host::Host;
use crate::model::{Change, Model, Root};
use crate::recovery::{Judge, Objection, Setting, spoil_index};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    Pages,
    Files,
    Both,
}

/// All that decides a run.
#[derive(Clone, Debug)]
pub struct Script {
    pub seed: u64,
    pub work: Work,
    pub durability: Durability,
    pub steps: u32,
    /// Whether to crash at every call, or only at the run's own restarts.
    pub crashes_everywhere: bool,
    /// The calls to fail, counted afresh from each restart.
    pub failing: Vec<u64>,
    pub ignored: Option<Synced>,
    pub kernel: Kernel,
}

pub struct Open {
    pub transaction: Transaction,
    /// Which of the handles began it.
    pub handle: usize,
    pub has_declared: bool,
    pub changes: Vec<Change>,
    pub savepoints: Vec<(Savepoint, usize)>,
}

pub struct World {
    pub bystander: Option<Bystander>,
    pub script: Script,
    pub rng: Rng,
    pub sim: Sim,
    pub host: Host,
    pub open: Vec<Open>,
    pub stores: Vec<Store>,
    pub model: Model,
    /// The model if the decision in progress takes effect.
    pub deciding: Option<Model>,
    pub judge: Judge,
    pub is_tracing: bool,
    /// The calls made on the run's first machine.
    pub first_calls: Option<u64>,
    /// The machine as it was after some of the steps.
    pub past: Vec<Sim>,
}

impl Script {
    pub fn new(seed: u64, work: Work, durability: Durability) -> Self {
        Self {
            seed,
            work,
            durability,
            steps: 80,
            crashes_everywhere: true,
            failing: Vec::new(),
            ignored: None,
            kernel: Kernel::default(),
        }
    }

    /// Draws everything from the seed, failures included.
    pub fn random(seed: u64) -> Self {
        let mut rng = Rng::with_seed(!seed);
        let work = rng.choice([Work::Pages, Work::Files, Work::Files, Work::Both]).unwrap();
        let durability = if rng.u8(..4) == 0 { Durability::Process } else { Durability::Power };
        let failing = (0..rng.choice([0, 0, 3, 30]).unwrap()).map(|_| rng.u64(..2000)).collect();
        // A run that crashes only at its restarts gets much further in the same time.
        let (crashes_everywhere, steps) = if rng.u8(..8) == 0 { (true, 80) } else { (false, 600) };
        let kernel = Kernel { reuses_mount_ids: rng.u8(..4) == 0, hides_boot_id: rng.u8(..4) == 0 };
        Self { failing, crashes_everywhere, steps, kernel, ..Self::new(seed, work, durability) }
    }

    pub fn try_run(&self) -> Result<World, Objection> {
        let mut world = World::new(self.clone());
        world.run().map(|()| world)
    }

    pub fn run(&self) -> World {
        struct Replay<'a>(&'a Script);
        impl Drop for Replay<'_> {
            fn drop(&mut self) {
                if std::thread::panicking() {
                    eprintln!("in {:?}; RESCIND_TRACE=1 prints the steps", self.0);
                }
            }
        }
        let _on_panic = Replay(self);
        self.try_run().unwrap_or_else(|objection| panic!("{objection}"))
    }
}

impl World {
    fn new(script: Script) -> Self {
        let (mut rng, sim) = (Rng::with_seed(script.seed), Sim::new(script.seed));
        sim.state().machine.kernel = script.kernel;
        let geometry = Geometry {
            segment_bytes: 1024 << rng.u8(u8::from(script.work != Work::Pages)..3),
            checkpoint_bytes: 256 << rng.u8(..6),
            transactions: rng.u32(3..9),
            first_buckets: rng.u32(1..3),
        };
        let setting = Setting { durability: script.durability, geometry };
        Self {
            host: Host::open(&sim, setting.is_power()),
            model: Model { committed: Root::read(&sim), prepared: BTreeMap::new() },
            judge: Judge { setting, rng: rng.fork(), crashes: 0, copies: 0, ambiguous_copies: 0 },
            is_tracing: crate::is_tracing(),
            open: Vec::new(),
            stores: Vec::new(),
            deciding: None,
            bystander: None,
            first_calls: None,
            past: Vec::new(),
            script,
            rng,
            sim,
        }
    }

    pub fn trace(&self, what: std::fmt::Arguments<'_>) {
        if self.is_tracing {
            println!("[{}] {:.300}", self.sim.digest(), what.to_string());
        }
    }

    fn run(&mut self) -> Result<(), Objection> {
        self.trace(format_args!("{:?}", self.judge.setting));
        self.plan();
        self.reopen()?;
        for step in 1..=self.script.steps {
            self.sim.state().machine.now = step.into();
            self.advance().map_err(|objection| format!("step {step}: {objection}"))?;
            if step.is_power_of_two() || (self.script.steps - step).is_power_of_two() {
                self.past.push(self.sim.after(Crash::Kill));
            }
        }
        let (crash, allowed) = (*self.judge.setting.crashes().last().unwrap(), self.allowed());
        self.first_calls.get_or_insert(self.sim.state().calls);
        self.sim.state().plan = Plan::default();
        self.bystander = None;
        self.judge.judge(&self.sim.after(crash), &allowed, 0).map(drop)
    }

    fn plan(&self) {
        let Script { crashes_everywhere, ref failing, ignored, .. } = self.script;
        let crashes = if crashes_everywhere { self.judge.setting.crashes() } else { &[] };
        self.sim.state().plan =
            Plan { crashes, failing: failing.clone(), ignored, ..Plan::default() };
    }

    fn allowed(&self) -> Vec<Model> {
        [&self.model].into_iter().chain(&self.deciding).cloned().collect()
    }

    fn judge_crashes(&mut self) -> Result<(), Objection> {
        let allowed = self.allowed();
        self.judge.judge_crashes(&self.sim, &allowed, 0)
    }

    fn advance(&mut self) -> Result<(), Objection> {
        let failures = self.sim.state().failures;
        let outcome = self.step();
        let has_failed = self.sim.state().failures != failures;
        let kind = outcome
            .as_ref()
            .err()
            .and_then(|error| error.downcast_ref())
            .map(rescind::store::Error::kind);
        self.trace(format_args!("  {:?}", outcome.as_ref().map_err(ToString::to_string)));
        let was_unusable = kind == Some(ErrorKind::ReopenNeeded) && failures != 0;
        if outcome.is_err() && !(kind.is_some() && has_failed || was_unusable) {
            return outcome;
        }
        if self.rng.u8(..40) == 0 && self.deciding.is_some() {
            return self.crash();
        }
        self.judge_crashes()?;
        if let Some(ErrorKind::OutcomeUnknown | ErrorKind::ReopenNeeded) = kind {
            return self.reopen();
        }
        // A decision that failed in any other way was not made.
        self.model =
            self.deciding.take().filter(|_| outcome.is_ok()).unwrap_or_else(|| self.model.clone());
        self.sim.state().crash_point("the next step");
        match self.rng.u8(..60) {
            0 | 1 => self.crash(),
            2 => self.reopen(),
            _ => self.judge_crashes(),
        }
    }

    /// Goes on from a crash: the last that was taken, or one now.
    fn crash(&mut self) -> Result<(), Objection> {
        let crash = *self.rng.choice(self.judge.setting.crashes()).unwrap();
        let images = self.sim.state().images.len();
        let taken =
            (images != 0).then(|| self.sim.state().images.swap_remove(self.rng.usize(..images)));
        self.trace(format_args!(
            "crash: {:?}",
            taken.as_ref().map_or((crash, ("", 0)), |image| (image.crash, image.before))
        ));
        self.judge_crashes()?;
        let next = taken.map_or_else(|| self.sim.after(crash), |image| image.sim);
        let next = self.judge.now_and_then_copy(next, 4);
        self.first_calls.get_or_insert(self.sim.state().calls);
        self.sim.state().plan = Plan::default();
        self.bystander = None;
        self.open.clear();
        self.stores.clear();
        if self.rng.u8(..8) == 0 {
            spoil_index(&next);
        }
        next.state().failures = self.sim.state().failures;
        (self.host, self.sim) = (Host::open(&next, self.judge.setting.is_power()), next);
        self.plan();
        self.reopen()
    }

    /// Opens every handle again, and learns how any decision in doubt came out.
    fn reopen(&mut self) -> Result<(), Objection> {
        self.bystander = None;
        self.open.clear();
        // An old handle that lingers makes the new ones join, and not recover.
        self.stores.truncate((self.rng.u8(..4) == 0).into());
        let lingering = std::mem::take(&mut self.stores);
        let handles = self.rng.usize(1..3);
        self.trace(format_args!("open {handles} beside {}", lingering.len()));
        while self.stores.len() < handles {
            let failures = self.sim.state().failures;
            match self.judge.setting.open(&self.sim) {
                Ok(store) => self.stores.push(store),
                Err(_) if self.sim.state().failures != failures => self.stores.clear(),
                Err(error) => return Err(format!("open: {error}").into()),
            }
        }
        drop(lingering);
        self.judge_crashes()?;
        if self.deciding.is_some() {
            let mut allowed = self.allowed();
            self.model =
                allowed.swap_remove(self.judge.judge(&self.sim.after(Crash::Kill), &allowed, 0)?);
            self.deciding = None;
        }
        Ok(())
    }
}

/// A run that has ended with work of every phase unfinished.
pub fn unfinished_run(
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
