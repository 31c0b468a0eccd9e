//! Checkpoints whose tensors are spread over ranks. Each rank writes its own pieces to a file of its own. The first
//! rank then writes the main file, which lists those files. Until the main file exists, the others belong to no
//! checkpoint.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;

use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use super::container::{Container, Outgoing, Sealed};
use super::stored::{Description, Stored, StoredType};
use crate::data::file::{Bytes, about};
use crate::error::{bail, ensure};
use crate::ranks::{Block, Ranks, Tag};
use crate::task::TensorType;
use crate::{Error, ErrorKind, Result};

/// The key of the main file's note, which holds a [`Listing`].
pub(super) const PIECES: &str = "slotgrad.pieces";
/// The key of the note in a rank's file that says, for each tensor, where its piece starts along each axis.
const STARTS: &str = "slotgrad.starts";
/// Stands between the name of the main file and the rest of the name of a rank's.
const MARK: &str = ".rank-";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Listing {
    pub files: Vec<String>,
    /// The type and the whole sizes of each tensor that is spread over those files.
    tensors: BTreeMap<String, (Dtype, Vec<usize>)>,
}

/// A tensor that is spread over ranks, with the piece that this rank is to write, if any.
pub(super) struct ShardedTensor<'a> {
    pub name: String,
    pub whole: &'a TensorType,
    pub own: Option<(Block, &'a [u8])>,
}

/// The name of a rank's file. It includes the checksum, so a checkpoint that replaces another never overwrites that
/// one's pieces.
fn file_name(main: &str, rank: usize, checksum: u32) -> String {
    format!("{main}{MARK}{rank}-{checksum:08x}")
}

/// The name of the main file that a rank's file of this name belongs to.
pub(super) fn main_file(name: &str) -> Option<&str> {
    Some(name.rsplit_once(MARK)?.0).filter(|main| main.ends_with(".safetensors"))
}

/// Has each rank write its pieces of `tensors` beside the main file at `path`. Gives what that file is to list.
pub(super) fn write(path: &Path, tensors: &[ShardedTensor<'_>], world: &Ranks) -> Result<Listing> {
    let main = path.file_name().unwrap_or_default().to_string_lossy();
    let (mut pieces, mut starts) = (Vec::new(), BTreeMap::new());
    for (ShardedTensor { name, whole, .. }, (block, bytes)) in
        tensors.iter().filter_map(|own| Some((own, own.own.as_ref()?)))
    {
        let description = Description::new(whole.element().into(), block.sizes());
        pieces.push(Outgoing::as_it_is(name.clone(), Stored { description, bytes }));
        starts.insert(name, Vec::from_iter(block.0.iter().map(|range| range.start)));
    }
    let save = |pieces| {
        let file = Sealed::new(pieces, &BTreeMap::from([(STARTS, Cow::Owned(serde_json::json!(starts).to_string()))]))?;
        file.save(&path.with_file_name(file_name(&main, world.rank(), file.checksum))).map(|()| file.checksum)
    };
    let checksum = world.agree(Tag::Checkpoint, (!pieces.is_empty()).then(|| save(pieces)).transpose())?;
    let (own, mut all) = (checksum.map_or(-1, i64::from), vec![0i64; world.count()]);
    world.gather(Tag::Checkpoint, 0, bytemuck::bytes_of(&own), bytemuck::cast_slice_mut(&mut all), world.count())?;
    let files = (0..).zip(all).filter_map(|(rank, own)| Some(file_name(&main, rank, own.try_into().ok()?)));
    let describe = |own: &ShardedTensor<'_>| match own.whole.element().into() {
        StoredType::Known(dtype) => (own.name.clone(), (dtype, own.whole.sizes())),
        _ => unreachable!("ranks hold no weight in blocks"),
    };
    Ok(Listing { files: files.collect(), tensors: tensors.iter().map(describe).collect() })
}

/// The open files of the ranks. Their values stay on disk, so that a rank reads only one tensor at a time.
#[derive(Default)]
pub(super) struct Pieces {
    files: Vec<Container>,
    tensors: BTreeMap<String, ShardedEntry>,
}

/// A tensor of a checkpoint that lies in pieces in several files.
struct ShardedEntry {
    dtype: Dtype,
    sizes: Vec<usize>,
    /// Each piece, and the position of its file.
    pieces: Vec<(Block, usize)>,
}

impl Pieces {
    /// Opens and checks the files that the main file at `path` lists in its `note`.
    pub fn open(path: &Path, note: &str) -> Result<Self> {
        let damaged = |cause| Error::new(ErrorKind::Format, format!("the list of its pieces is damaged: {cause}"));
        let listing: Listing = serde_json::from_str(note).map_err(damaged)?;
        let empty = |(name, (dtype, sizes))| (name, ShardedEntry { dtype, sizes, pieces: Vec::new() });
        let mut all = Self { files: Vec::new(), tensors: listing.tensors.into_iter().map(empty).collect() };
        for name in &listing.files {
            let is_plain = Path::new(name).file_name().is_some_and(|own| own == name.as_str());
            ensure!(is_plain, Format, "it lists a piece in `{name}`, which is no file of its own folder");
            let path = path.with_file_name(name);
            ensure!(path.exists(), Io, "a part of it is in `{name}`, which is missing: keep that file beside it");
            let file = Container::alone(&path, about(&path, || Bytes::open_from(&path, 0))?)?;
            about(&path, || all.add(file, name))?;
        }
        for (name, ShardedEntry { sizes, pieces, .. }) in &all.tensors {
            let count = |sizes: &[usize]| sizes.iter().try_fold(1, |count: usize, &size| count.checked_mul(size));
            let found = pieces.iter().map(|(block, _)| count(&block.sizes())).sum::<Option<usize>>();
            ensure!(
                found.is_some() && found == count(sizes),
                Format,
                "the pieces of `{name}` do not make up all of it"
            );
        }
        Ok(all)
    }

    fn add(&mut self, file: Container, file_name: &str) -> Result<()> {
        let is_listed = file.checksum.is_some_and(|own| file_name.ends_with(&format!("-{own:08x}")));
        let starts = file.note(STARTS).and_then(|note| serde_json::from_str(note).ok()).filter(|_| is_listed);
        let Some(starts): Option<BTreeMap<String, Vec<usize>>> = starts else {
            bail!(Format, "it is not the file that was saved under this name")
        };
        for (name, starts) in starts {
            let fitting = self.tensors.get_mut(&name).zip(file.describe(&name)).and_then(|(whole, own)| {
                let ranges = starts.iter().zip(&own.sizes).zip(&whole.sizes);
                let ranges = ranges
                    .map(|((&start, &size), &end)| Some(start..start.checked_add(size).filter(|&own| own <= end)?));
                let is_like = own.has(whole.dtype) && [starts.len(), own.sizes.len()] == [whole.sizes.len(); 2];
                Some((Block(ranges.collect::<Option<_>>().filter(|_| is_like)?), whole))
            });
            let Some((block, whole)) = fitting else { bail!(Format, "its piece of `{name}` does not fit that tensor") };
            whole.pieces.push((block, self.files.len()));
        }
        self.files.push(file);
        Ok(())
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.tensors.keys()
    }

    pub fn describe(&self, name: &str) -> Option<Description> {
        self.tensors.get(name).map(|own| Description::new(StoredType::Known(own.dtype), own.sizes.clone()))
    }

    /// The bytes of a whole tensor.
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        let Some(ShardedEntry { dtype, sizes, pieces }) = self.tensors.get(name) else {
            bail!(Name, "there is no tensor `{name}`")
        };
        let element_bytes = dtype.bitsize() / 8;
        let mut whole = vec![0; sizes.iter().product::<usize>() * element_bytes];
        for (block, file) in pieces {
            let file = &self.files[*file];
            block.paste(&about(&file.path, || file.read(name))?, sizes, element_bytes, &mut whole);
        }
        Ok(whole)
    }
}
