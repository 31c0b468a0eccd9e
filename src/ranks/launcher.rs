//! What the environment says about the launcher that started this process.

use crate::Result;
use crate::error::{bail, ensure};

/// The variables that hold the number of ranks, each with its launcher. Slurm's is last, since an `mpirun` inside a
/// Slurm job starts its daemons with `srun`, and the ranks inherit their variables.
const COUNTS: [(&str, &str); 4] = [
    ("OMPI_COMM_WORLD_SIZE", "Open MPI's launcher"),
    ("MV2_COMM_WORLD_SIZE", "MVAPICH's launcher"),
    ("PMI_SIZE", "a launcher with MPICH's interface"),
    ("SLURM_STEP_NUM_TASKS", "Slurm"),
];

/// The variables that hold a process's own rank. Some launchers set only one of these, and leave it to MPI to learn the
/// number of ranks.
const RANKS: [&str; 7] =
    ["PMIX_RANK", "PMI_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK"];

/// Whether a launcher says that this process has this `number` among the ranks on its machine.
#[cfg(feature = "cuda")]
pub(crate) fn is_local_rank(number: usize) -> bool {
    let names = [
        "SLURM_LOCALID",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "MV2_COMM_WORLD_LOCAL_RANK",
        "MPI_LOCALRANKID",
        "PALS_LOCAL_RANKID",
    ];
    names.iter().any(|name| std::env::var(name).is_ok_and(|text| text.trim().parse() == Ok(number)))
}

/// What a launcher says about the job.
pub(super) enum Launcher {
    /// Its name, and the number of ranks that it has started.
    Counting(&'static str, usize),
    /// The variable that holds this process's rank, and that rank.
    Ranking(&'static str, usize),
}

impl Launcher {
    /// `None` for a process that was started by itself, or as the only rank.
    pub fn find(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let rank = RANKS.into_iter().find_map(|name| Some((name, variable(name)?.trim().parse().unwrap_or(0))));
        let ranking = rank.map(|(name, rank)| Self::Ranking(name, rank));
        let Some((name, launcher, text)) =
            COUNTS.into_iter().find_map(|(name, launcher)| Some((name, launcher, variable(name)?)))
        else {
            return Ok(ranking);
        };
        match text.trim().parse() {
            // A count of 1 beside a rank above 0 comes from an outer launcher, which has started the real one.
            Ok(1) => Ok(ranking.filter(|_| rank.is_some_and(|(_, rank)| rank > 0))),
            Ok(count @ 2..) => Ok(Some(Self::Counting(launcher, count))),
            _ => bail!(Ranks, "{name} is `{text}`, but must be the number of ranks: unset it, or use a launcher"),
        }
    }

    /// Fails unless the number of ranks that the program has `seen` fits what the launcher has started. `library` is
    /// the name of the program's MPI, if it has one.
    pub fn check(&self, seen: usize, library: Option<&str>) -> Result<()> {
        let (started, is_seen, if_alone) = match *self {
            Self::Counting(launcher, count) => {
                (format!("{launcher} started {count} ranks"), seen == count, String::new())
            }
            Self::Ranking(name, rank) => (
                format!("a launcher started this as rank {rank}"),
                seen > rank,
                format!(", or unset {name} to train alone"),
            ),
        };
        let Some(library) = library else {
            bail!(
                Ranks,
                "{started}, but this program has no MPI, so each would train alone: build it \
                 with slotgrad's feature `mpi`{if_alone}"
            )
        };
        ensure!(
            is_seen,
            Ranks,
            "{started}, but this program's MPI ({library}) sees {seen}, so they are not of the \
             same MPI: start it with that MPI's own `mpirun`, or give `srun` the matching `--mpi`"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(variables: &[(&str, &str)]) -> Result<Option<Launcher>> {
        Launcher::find(|name| variables.iter().find(|(own, _)| *own == name).map(|(_, value)| value.to_string()))
    }

    #[test]
    fn ranks_that_cannot_see_each_other_are_refused() -> Result<()> {
        assert!(find(&[])?.is_none() && find(&[("SLURM_STEP_NUM_TASKS", "1")])?.is_none());
        assert!(find(&[("PMI_SIZE", "many")]).is_err());
        let launcher = find(&[("SLURM_STEP_NUM_TASKS", "2"), ("OMPI_COMM_WORLD_SIZE", "8")])?.unwrap();
        launcher.check(8, Some("Open MPI"))?;
        assert!(launcher.check(1, Some("MPICH")).unwrap_err().to_string().contains("started 8 ranks"));
        assert!(launcher.check(1, None).unwrap_err().to_string().contains("feature `mpi`"));
        Ok(())
    }

    #[test]
    fn a_launcher_that_sets_only_a_rank_needs_an_mpi_that_sees_it() -> Result<()> {
        for rank in ["0", "3"] {
            let refusal = find(&[("PMIX_RANK", rank)])?.unwrap().check(1, None).unwrap_err().to_string();
            assert!(refusal.contains("feature `mpi`") && refusal.contains("unset PMIX_RANK"), "{refusal}");
        }
        let launcher = find(&[("PALS_RANKID", "3"), ("SLURM_STEP_NUM_TASKS", "1")])?.unwrap();
        launcher.check(5, Some("Open MPI"))?;
        assert!(launcher.check(1, Some("MPICH")).unwrap_err().to_string().contains("as rank 3"));
        assert!(find(&[("PMIX_RANK", "0"), ("OMPI_COMM_WORLD_SIZE", "1")])?.is_none());
        Ok(())
    }
}
