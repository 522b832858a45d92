//! CPU quotas on elastic classes' cgroups, and the journal that undoes them after a crash.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::cpu_controller::CpuController;
use crate::state_file::StateFile;

/// Each quota that the daemon writes ends in these microseconds. So it knows, even after a crash,
/// when the operator has set another.
const SIGNATURE: u64 = 7;

/// A cgroup's directory in the tree that has the cpu controller.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Knob {
    V1(PathBuf),
    V2(PathBuf),
}

/// Microseconds of CPU time in each period. None is no limit.
type Quota = Option<u64>;

impl Knob {
    pub fn dir(&self) -> &Path {
        let (Self::V1(dir) | Self::V2(dir)) = self;
        dir
    }

    /// The quota in CPUs, if there is one.
    pub fn cpus(&self) -> Option<f64> {
        let (quota, period) = self.read().ok()?;
        Some(quota? as f64 / period as f64)
    }

    fn file(&self) -> PathBuf {
        self.dir().join(if matches!(self, Self::V1(_)) { "cpu.cfs_quota_us" } else { "cpu.max" })
    }

    /// The quota and the period.
    fn read(&self) -> Result<(Quota, u64)> {
        let read = |file: PathBuf| {
            fs::read_to_string(&file).with_context(|| format!("cannot read {}", file.display()))
        };
        let mut text = read(self.file())?;
        if let Self::V1(dir) = self {
            text = format!("{text} {}", read(dir.join("cpu.cfs_period_us"))?);
        }
        let mut numbers = text.split_whitespace().map(|word| word.parse().ok());
        Ok((numbers.next().flatten(), numbers.next().flatten().context("a quota has no period")?))
    }

    fn write(&self, quota: Quota) -> Result<()> {
        let unlimited = if matches!(self, Self::V1(_)) { "-1" } else { "max" };
        let (file, text) = (self.file(), quota.map_or(unlimited.into(), |quota| quota.to_string()));
        fs::write(&file, text).with_context(|| format!("cannot write {}", file.display()))
    }

    /// Puts the operator's quota back, unless they have set another since, or the cgroup is gone.
    fn restore(&self, original: Quota) -> Result<()> {
        if self.read().is_ok_and(|(quota, _)| is_signed(quota)) {
            self.write(original)
        } else {
            Ok(())
        }
    }
}

fn is_signed(quota: Quota) -> bool {
    quota.is_some_and(|quota| quota % 1000 == SIGNATURE)
}

/// The quotas of all gates. Dropping it restores them.
pub struct Quotas {
    journal: StateFile<Vec<(Knob, Quota)>>,
    controller: CpuController,
    originals: BTreeMap<Knob, Quota>,
    /// By port. A cgroup that is elastic in two gates gets the lesser.
    wishes: BTreeMap<(Knob, u16), f64>,
}

impl Quotas {
    /// Restores what a crashed daemon with this control socket has left.
    pub fn recover(control_socket: &Path) -> Result<Self> {
        let journal = StateFile::<Vec<(Knob, Quota)>>::beside(control_socket, "quotas");
        for (knob, original) in journal.read()?.unwrap_or_default() {
            knob.restore(original).context("cannot restore a quota")?;
        }
        let controller = CpuController::recover(control_socket)?;
        let mut quotas =
            Self { journal, controller, originals: BTreeMap::new(), wishes: BTreeMap::new() };
        quotas.save()?;
        Ok(quotas)
    }

    /// Limits a cgroup to so many CPUs, or to the operator's quota if that is tighter.
    pub fn limit(&mut self, knob: &Knob, port: u16, cpus: f64) -> Result<()> {
        if let Knob::V2(dir) = knob {
            self.controller.enable_for(dir)?;
        }
        let (current, period) = knob.read()?;
        self.wishes.insert((knob.clone(), port), cpus);
        let known = self.originals.get(knob).copied();
        // A signed quota with no record is a leftover whose journal was lost, not the operator's.
        let original = if is_signed(current) { known.flatten() } else { current };
        if known != Some(original) {
            self.originals.insert(knob.clone(), original);
            self.save().inspect_err(|_| _ = self.originals.remove(knob))?;
        }
        let least = self.wishes_for(knob).fold(cpus, f64::min);
        // The kernel takes no less than a millisecond.
        let ours = ((least * period as f64 / 1000.0) as u64).max(1) * 1000 + SIGNATURE;
        let wanted = Some(original.map_or(ours, |original| original.min(ours)));
        if wanted == current { Ok(()) } else { knob.write(wanted) }
    }

    pub fn release(&mut self, knob: &Knob, port: u16) -> Result<()> {
        self.wishes.remove(&(knob.clone(), port));
        if let Some(&original) =
            self.originals.get(knob).filter(|_| self.wishes_for(knob).next().is_none())
        {
            knob.restore(original)?;
            self.originals.remove(knob);
            self.save()?;
        }
        Ok(())
    }

    fn wishes_for(&self, knob: &Knob) -> impl Iterator<Item = f64> {
        self.wishes.range((knob.clone(), 0)..=(knob.clone(), u16::MAX)).map(|(_, &cpus)| cpus)
    }

    /// Brings the journal up to date, and gives up the controller where no quota needs it.
    fn save(&mut self) -> Result<()> {
        let originals = Vec::from_iter(self.originals.clone());
        self.journal.write(Some(&originals).filter(|originals| !originals.is_empty()))?;
        self.controller.keep_for(&Vec::from_iter(self.originals.keys().map(Knob::dir)))
    }
}

impl Drop for Quotas {
    fn drop(&mut self) {
        self.originals.retain(|knob, original| knob.restore(*original).is_err());
        let _ = self.save();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Fixture {
        dir: tempfile::TempDir,
        knob: Knob,
    }

    impl Fixture {
        fn new() -> Self {
            let dir = tempfile::tempdir().unwrap();
            fs::write(dir.path().join("cpu.cfs_period_us"), "100000\n").unwrap();
            let fixture = Self { knob: Knob::V1(dir.path().into()), dir };
            fixture.set("-1");
            fixture
        }

        fn quotas(&self) -> Quotas {
            Quotas::recover(&self.dir.path().join("control.sock")).unwrap()
        }

        fn set(&self, quota: &str) {
            fs::write(self.knob.file(), quota).unwrap();
        }

        fn get(&self) -> String {
            fs::read_to_string(self.knob.file()).unwrap()
        }
    }

    #[test]
    fn reads_version_2() {
        let dir = tempfile::tempdir().unwrap();
        for (text, cpus) in [("max 100000\n", None), ("150000 100000\n", Some(1.5))] {
            fs::write(dir.path().join("cpu.max"), text).unwrap();
            assert_eq!(Knob::V2(dir.path().into()).cpus(), cpus);
        }
    }

    #[test]
    fn the_operators_quota_is_never_loosened_even_if_set_meanwhile() {
        let fixture = Fixture::new();
        let mut quotas = fixture.quotas();
        quotas.limit(&fixture.knob, 1, 0.5).unwrap();
        assert_eq!(fixture.get(), "50007");
        fixture.set("20000");
        for (cpus, expected) in [(0.5, "20000"), (0.1, "10007"), (0.75, "20000"), (0.1, "10007")] {
            quotas.limit(&fixture.knob, 1, cpus).unwrap();
            assert_eq!(fixture.get(), expected);
        }
        drop(quotas);
        assert_eq!(fixture.get(), "20000");
    }

    #[test]
    fn two_gates_give_the_lesser_until_both_let_go() {
        let fixture = Fixture::new();
        let mut quotas = fixture.quotas();
        quotas.limit(&fixture.knob, 1, 0.25).unwrap();
        quotas.limit(&fixture.knob, 2, 0.5).unwrap();
        quotas.release(&fixture.knob, 2).unwrap();
        assert_eq!(fixture.get(), "25007");
        quotas.release(&fixture.knob, 1).unwrap();
        assert_eq!(fixture.get(), "-1");
    }

    #[test]
    fn a_journal_of_the_first_format_is_read() {
        let fixture = Fixture::new();
        fixture.set("50007");
        let journal = format!("[[{{\"V1\":{:?}}},20000]]", fixture.dir.path());
        fs::write(fixture.dir.path().join("control.sock.quotas"), journal).unwrap();
        fixture.quotas();
        assert_eq!(fixture.get(), "20000");
    }

    #[test]
    fn a_crash_is_undone_unless_the_operator_has_acted_since() {
        for (after_crash, expected) in [("50007", "-1"), ("30000", "30000")] {
            let fixture = Fixture::new();
            let mut crashed = std::mem::ManuallyDrop::new(fixture.quotas());
            crashed.limit(&fixture.knob, 1, 0.5).unwrap();
            fixture.set(after_crash);
            fixture.quotas();
            assert_eq!(fixture.get(), expected);
        }
    }
}
