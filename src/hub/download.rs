//! A model's files, in the cache that Python's libraries share.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::checkpoint::shards::Index;
use crate::checkpoint::{COMPANIONS, WEIGHT_FILES};
use crate::error::{bail, ensure, listed};
use crate::{Error, ErrorKind, Result};

/// Whether this is `model`, `owner/model`, `owner/model/file.gguf`, or one of those with `@revision`.
pub(crate) fn is_name(text: &str) -> bool {
    let is_word = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|each| each.is_ascii_alphanumeric() || "-_.".contains(each))
    };
    let (name, revision) = text.split_once('@').unwrap_or((text, "main"));
    name.split('/').count() <= 2 + usize::from(name.ends_with(".gguf"))
        && name.split('/').chain(revision.split('/')).all(is_word)
}

/// The GGUF file `name`, or the folder with the files of that model. `check` sees it when only `config.json` is sure to be there.
pub(crate) fn download(name: &str, check: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let fetch = || {
        let (path, revision) = name.split_once('@').unwrap_or((name, "main"));
        if let Some((model, file)) = path.rsplit_once('/').filter(|(_, file)| file.ends_with(".gguf")) {
            let repository = Repository::new(model, revision)?;
            return repository.file(file)?.ok_or_else(|| repository.lacks(&format!("`{file}`")));
        }
        let repository = Repository::new(path, revision)?;
        let Some(config) = repository.file("config.json")? else { return Err(repository.lacks("`config.json`")) };
        let folder = config.parent().expect("a file has a folder").to_owned();
        check(&folder)?;
        let weights = WEIGHT_FILES.into_iter().find_map(|file| repository.file(file).transpose());
        let weights = weights.unwrap_or_else(|| Err(repository.lacks(&format!("any of {}", listed(WEIGHT_FILES)))))?;
        if weights.extension().is_some_and(|extension| extension == "json") {
            for shard in BTreeSet::from_iter(Index::read(&weights)?.weight_map.into_values()) {
                repository.file(&shard)?.ok_or_else(|| repository.lacks(&format!("`{shard}`")))?;
            }
        }
        let others = COMPANIONS.into_iter().filter_map(|file| repository.file(file).transpose());
        let files = others.chain([Ok(weights)]).collect::<Result<Vec<_>>>()?;
        let is_one_commit = repository.is_offline || files.iter().all(|file| file.starts_with(&folder));
        ensure!(is_one_commit, Io, "it was changed while it was being downloaded: try again");
        Ok(folder)
    };
    fetch().map_err(|error| error.within(name))
}

struct Repository {
    client: HFRepositorySync<RepoTypeModel>,
    revision: String,
    is_offline: bool,
}

fn is_set(variable: &str) -> bool {
    std::env::var(variable).is_ok_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

impl Repository {
    fn new(name: &str, revision: &str) -> Result<Self> {
        let (owner, name) = hf_hub::split_id(name);
        let client = HFClientSync::new()
            .map_err(|cause| failure("the hub's client cannot be started", &cause))?
            .model(owner, name);
        Ok(Self {
            client,
            revision: revision.to_owned(),
            is_offline: is_set("HF_HUB_OFFLINE") || is_set("TRANSFORMERS_OFFLINE"),
        })
    }

    fn lacks(&self, what: &str) -> Error {
        let message = match self.is_offline {
            true => format!("the cache lacks {what} of it, and `HF_HUB_OFFLINE` is set: open it once without that"),
            false => format!("this is no folder, and the hub lacks {what} for it: check the name and the revision"),
        };
        Error::new(ErrorKind::Io, message)
    }

    /// `None` if the model has no such file.
    fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        let progress = Arc::new(Progress::new(name));
        let request =
            self.client.download_file().filename(name).revision(&self.revision).local_files_only(self.is_offline);
        let path = match request.progress(progress.clone()).send() {
            Ok(path) => path,
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => return Ok(None),
            // Without a network, the client takes what the cache has. That a model lacks a file may not be noted there.
            Err(HFError::Request { .. })
                if COMPANIONS.contains(&name) && progress.total.load(Ordering::Relaxed) == 0 =>
            {
                return Ok(None);
            }
            Err(cause) => {
                self.remove_abandoned();
                return Err(failure(&format!("`{name}` cannot be downloaded"), &cause));
            }
        };
        // The client keeps whatever a server has answered, even a page about an error.
        let (wanted, found) = (progress.total.load(Ordering::Relaxed), fs::metadata(&path).map_or(0, |own| own.len()));
        if wanted != 0 && found != wanted {
            fs::canonicalize(&path).into_iter().chain([path]).for_each(|file| _ = fs::remove_file(file));
            bail!(Io, "`{name}` cannot be downloaded, since {found} of its {wanted} bytes came: try again");
        }
        Ok(Some(path))
    }

    /// Removes the parts of downloads that no program is working on. The client would not go on from them.
    fn remove_abandoned(&self) {
        let (cache, folder) =
            (hf_hub::resolve_cache_dir(), format!("models--{}", self.client.repo_path().replace('/', "--")));
        for path in
            fs::read_dir(cache.join(&folder).join("blobs")).into_iter().flatten().flatten().map(|entry| entry.path())
        {
            let Some(blob) = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".incomplete")) else {
                continue;
            };
            let lock = File::open(cache.join(".locks").join(&folder).join(format!("{blob}.lock")));
            if lock.as_ref().is_ok_and(|lock| lock.try_lock().is_ok()) {
                _ = fs::remove_file(&path);
            }
        }
    }
}

fn failure(what: &str, cause: &HFError) -> Error {
    let fix = match cause {
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } | HFError::RepoNotFound { .. } => {
            "check the name and, for a private or gated model, set `HF_TOKEN`"
        }
        _ => "check the network, or download the model and give its folder",
    };
    Error::new(ErrorKind::Io, format!("{what} ({cause}): {fix}"))
}

/// Shows the download of a large file on standard error: as a bar on a terminal, and else as one line.
struct Progress {
    bar: ProgressBar,
    /// The file's size, once the hub has said that it differs from the cache's.
    total: AtomicU64,
}

impl Progress {
    const LEAST_SHOWN: u64 = 1 << 22;

    fn new(name: &str) -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")
            .expect("the template is valid");
        Self { bar: ProgressBar::hidden().with_style(style).with_message(name.to_owned()), total: AtomicU64::new(0) }
    }
}

impl ProgressHandler for Progress {
    fn on_progress(&self, event: &ProgressEvent) {
        let done = match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => {
                return self.total.store(*total_bytes, Ordering::Relaxed);
            }
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().map(|file| file.bytes_completed).sum()
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, .. }) => *bytes_completed,
            _ => return self.bar.finish_and_clear(),
        };
        let total = self.total.load(Ordering::Relaxed);
        if self.bar.length().is_none()
            && total >= Self::LEAST_SHOWN
            && done < total
            && !is_set("HF_HUB_DISABLE_PROGRESS_BARS")
        {
            self.bar.set_length(total);
            match std::io::stderr().is_terminal() {
                true => self.bar.set_draw_target(ProgressDrawTarget::stderr()),
                false => eprintln!("downloading {} ({} MB)", self.bar.message(), total / 1_000_000),
            }
        }
        self.bar.set_position(done);
    }
}
