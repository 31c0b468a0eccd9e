//! The history of a run, in a file beside its checkpoints. Each save only adds to it, so checkpoints do not grow.

use std::fs::{self, OpenOptions};
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{History, Point};
use crate::checkpoint::atomic::{self, unwritable};
use crate::data::file::{about, unreadable};
use crate::error::ensure;
use crate::{Graph, Result};

/// The journal's file, which has a line of JSON for each point of the history.
const NAME: &str = "history.jsonl";

/// How much of the journal, from its start, belongs to a checkpoint. The rest was written for a later checkpoint, or by
/// a run that was killed.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Mark {
    points: usize,
    bytes: usize,
    checksum: u32,
}

impl Mark {
    /// The history up to this mark. It is `None` if there is no file, as when only a checkpoint was copied.
    pub fn read(self, folder: &Path) -> Result<Option<History>> {
        let path = path(folder);
        if self.bytes == 0 || !path.exists() {
            return Ok((self.bytes == 0).then(History::default));
        }
        about(&path, || {
            let all = fs::read(&path).map_err(unreadable)?;
            let own = all.get(..self.bytes).filter(|own| crc32fast::hash(own) == self.checksum);
            ensure!(
                own.is_some(),
                Format,
                "it is not the history of the latest checkpoint: remove it to resume without"
            );
            let text = String::from_utf8_lossy(own.unwrap_or_default());
            Ok(Some(History(text.lines().map(Graph::decode_value::<Point>).collect::<Result<_>>()?)))
        })
    }

    /// Writes the points of `history` that follow this mark, and gives the mark after them.
    pub fn extend(self, folder: &Path, history: &History) -> Result<Self> {
        let lines = history.points()[self.points..].iter().map(|point| Ok(Graph::encode_value(point)? + "\n"));
        let (text, path) = (lines.collect::<Result<String>>()?, path(folder));
        let written = OpenOptions::new().create(true).write(true).truncate(false).open(&path).and_then(|mut file| {
            file.set_len(self.bytes as u64)?;
            file.seek(SeekFrom::End(0))?;
            file.write_all(text.as_bytes())?;
            atomic::sync(&file)
        });
        about(&path, || written.map_err(unwritable))?;
        let mut hasher = crc32fast::Hasher::new_with_initial(self.checksum);
        hasher.update(text.as_bytes());
        Ok(Self { points: history.points().len(), bytes: self.bytes + text.len(), checksum: hasher.finalize() })
    }
}

fn path(folder: &Path) -> PathBuf {
    folder.join(NAME)
}
