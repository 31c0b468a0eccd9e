//! The files of `torch.save`: a pickle that describes the tensors, and the storages that hold their elements.

use std::collections::{BTreeMap, HashMap};
use std::io::{BufRead, BufReader, Read, Seek};
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::pickle::{Id, Object, Pickle, View, damaged};
use super::stored::Description;
use crate::data::file::{Bytes, unreadable};
use crate::error::ensure;
use crate::{Error, Result};

/// How deep dictionaries and lists may lie in each other, and how many entries they may have in all.
const DEEPEST: usize = 32;
const MOST_ENTRIES: usize = 1 << 22;
/// The most elements of a tensor that repeats those of its storage, as an expanded one does.
const MOST_REPEATED: usize = 1 << 24;

/// Where the bytes of each storage lie in the file.
type Places = HashMap<String, Range<u64>>;

pub(super) struct TorchFile {
    pub path: PathBuf,
    bytes: Bytes,
    places: Places,
    tensors: BTreeMap<String, View>,
    /// The name of each tensor in the file's order, paired with the first name under which the same tensor is stored.
    pub names: Vec<(String, String)>,
}

impl TorchFile {
    /// Whether a file that starts with these bytes is one: a ZIP archive or, before PyTorch 1.6, a pickle.
    pub fn recognizes(start: &[u8]) -> bool {
        // A safetensors file starts with the length of its header, in eight bytes of which the last four are zeros.
        matches!(start, [b'P', b'K', 3, 4, ..])
            || (matches!(start, [0x80, 2..=5, ..]) && start.get(4..8) != Some(&[0; 4]))
    }

    /// Opens the file whose contents are `bytes`. An error does not name the file.
    pub fn open(path: &Path, bytes: Bytes) -> Result<Self> {
        let (pickle, places) = bytes.read(|reader| match reader.starts_with(b"PK")? {
            true => archive(reader.buffered()),
            false => sequence(reader.buffered(), bytes.len()),
        })?;
        let (mut found, mut entries_left) = (Vec::new(), MOST_ENTRIES);
        flatten(&pickle, pickle.root, ("", 0), &mut entries_left, &mut found)?;
        ensure!(!found.is_empty(), Format, "it holds no tensor: save the model's `state_dict()`");

        let (mut tensors, mut names, mut firsts) = (BTreeMap::new(), Vec::new(), HashMap::new());
        for (name, view) in found {
            let place = places.get(&view.storage.key).filter(|place| place.end <= bytes.len());
            let fits =
                place.is_some_and(|place| span(view).is_some_and(|span| span.end as u64 <= place.end - place.start));
            ensure!(
                fits,
                Format,
                "the file is damaged, since `{name}` lies outside its storage: save or download it again"
            );
            let is_new = tensors.insert(name.clone(), view.clone()).is_none();
            ensure!(is_new, Format, "two of its tensors are named `{name}`: rename one");
            let first = firsts
                .entry((&view.storage.key, view.offset, &view.sizes, &view.strides))
                .or_insert((name.clone(), view));
            names.push((name.clone(), if first.1 == view { first.0.clone() } else { name }));
        }
        Ok(Self { path: path.to_owned(), bytes, places, tensors, names })
    }

    pub fn describe(&self, name: &str) -> Option<Description> {
        self.tensors.get(name).map(|view| Description::new(view.storage.dtype.clone(), view.sizes.clone()))
    }

    /// The bytes of a tensor that the file has, in row-major order. An error does not name the file.
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        let view = &self.tensors[name];
        let (start, span) = (self.places[&view.storage.key].start, span(view).expect("opening has checked it"));
        let stored = self.bytes.read(|reader| reader.copy(start + span.start as u64..start + span.end as u64))?;
        let (width, count) = (view.storage.width, view.sizes.iter().product::<usize>());
        let axes = || view.sizes.iter().zip(&view.strides).rev();
        let is_dense =
            axes().try_fold(1, |dense, (&size, &stride)| (size == 1 || stride == dense).then_some(dense * size));
        if count == 0 || is_dense.is_some() {
            return Ok(stored);
        }
        let offset = |index: usize| {
            axes().fold((index, 0), |(rest, sum), (size, stride)| (rest / size, sum + rest % size * stride)).1
        };
        Ok((0..count).flat_map(|index| &stored[offset(index) * width..][..width]).copied().collect())
    }
}

/// The bytes of its storage from a tensor's first element to its last. `None` if its sizes are absurd.
fn span(View { storage, offset, sizes, strides }: &View) -> Option<Range<usize>> {
    let count = sizes.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)))?;
    if sizes.contains(&0) {
        return Some(0..0);
    }
    let last = sizes
        .iter()
        .zip(strides)
        .try_fold(*offset, |last, (size, &stride)| last.checked_add((size - 1).checked_mul(stride)?))?;
    let is_sane = sizes.len() == strides.len() && count <= (last - offset).saturating_add(1).max(MOST_REPEATED);
    is_sane.then_some(offset.checked_mul(storage.width)?..last.checked_add(1)?.checked_mul(storage.width)?)
}

/// Finds the tensors in and below an object, each with the keys that lead to it, joined by dots.
fn flatten<'p>(
    pickle: &'p Pickle,
    id: Id,
    (name, depth): (&str, usize),
    entries_left: &mut usize,
    found: &mut Vec<(String, &'p View)>,
) -> Result<()> {
    let is_bounded = depth <= DEEPEST && *entries_left > 0 && name.len() <= 512 && found.len() < MOST_ENTRIES / 16;
    ensure!(
        is_bounded,
        Format,
        "its lists and dictionaries are too many, or lie too deep: save only the `state_dict()`"
    );
    *entries_left -= 1;
    let mut enter = |key: &dyn std::fmt::Display, id: Id| {
        let name = if name.is_empty() { key.to_string() } else { format!("{name}.{key}") };
        flatten(pickle, id, (&name, depth + 1), entries_left, found)
    };
    match &pickle.objects[id] {
        Object::List(items) => items.iter().enumerate().try_for_each(|(index, &item)| enter(&index, item)),
        Object::Dictionary(items) => {
            items.as_chunks().0.iter().try_for_each(|&[key, item]| match &pickle.objects[key] {
                Object::Text(key) => enter(key, item),
                Object::Integer(key) => enter(key, item),
                _ => enter(&"?", item),
            })
        }
        Object::Tensor(view) => {
            found.push((if name.is_empty() { "tensor" } else { name }.to_owned(), view));
            Ok(())
        }
        _ => Ok(()),
    }
}

/// Reads the ZIP form of the file, which has `NAME/data.pkl`, and `NAME/data/KEY` for each storage.
fn archive(file: impl Read + Seek) -> Result<(Pickle, Places)> {
    let broken = |cause: zip::result::ZipError| -> Error { damaged(&cause.to_string()) };
    let (mut archive, mut pickle, mut places) = (zip::ZipArchive::new(file).map_err(broken)?, None, Places::new());
    let is_script = archive.file_names().any(|name| name.ends_with("/constants.pkl"));
    ensure!(!is_script, Format, "it is a TorchScript program, which is never run: save the model's `state_dict()`");
    let mut end_of_last = 0;
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index).map_err(broken)?;
        let name = entry.name().split_once('/').map_or("", |(_, name)| name).to_owned();
        let (is_plain, place) = (entry.compression() == zip::CompressionMethod::Stored, entry.data_start());
        ensure!(is_plain, Format, "it is compressed, which PyTorch's files are not: unpack it, or save it again");
        if place < end_of_last {
            return Err(damaged("its parts overlap"));
        }
        end_of_last = place.saturating_add(entry.compressed_size());
        if name == "data.pkl" {
            pickle = Some(Pickle::read(&mut BufReader::new(&mut entry))?);
        } else if name == "byteorder" {
            let mut order = [0];
            let is_little = entry.read_exact(&mut order).is_ok() && order == *b"l";
            ensure!(is_little, Format, "it is from a big-endian machine: save it again on another");
        }
        places.extend(name.strip_prefix("data/").map(|key| (key.to_owned(), place..end_of_last)));
        // Reading to the end compares the checksum, which PyTorch can be told to leave at 0.
        if entry.crc32() != 0 {
            std::io::copy(&mut entry, &mut std::io::sink()).map_err(unreadable)?;
        }
    }
    Ok((pickle.ok_or_else(|| damaged("it is a ZIP archive without `data.pkl`"))?, places))
}

/// Reads the form from before PyTorch 1.6. It has three pickles about the format, one of the tensors, one with the
/// storages' keys, and then each storage after its length.
fn sequence(mut file: impl BufRead + Seek, length: u64) -> Result<(Pickle, Places)> {
    let magic = Pickle::read(&mut file)?;
    let is_torch = magic.objects.len() == 1 && file.stream_position().is_ok_and(|position| position < length);
    ensure!(is_torch, Format, "it is a pickle, but not one of PyTorch's: save the weights with `torch.save`");
    (0..2).try_for_each(|_| Pickle::read(&mut file).map(drop))?;
    let (pickle, keys) = (Pickle::read(&mut file)?, Pickle::read(&mut file)?);
    let storages =
        pickle.objects.iter().filter_map(|object| if let Object::Storage(own) = object { Some(own) } else { None });
    let storages: HashMap<_, _> = storages.map(|storage| (&*storage.key, storage)).collect();
    let (mut places, mut end) = (Places::new(), file.stream_position().map_err(unreadable)?);
    for &key in keys.list(keys.root)? {
        let storage = storages.get(keys.text(key)?).ok_or_else(|| damaged("it lists a storage that nothing has"))?;
        let start = end.saturating_add(8);
        end = start.saturating_add((storage.count as u64).saturating_mul(storage.width as u64));
        places.insert(storage.key.clone(), start..end);
    }
    ensure!(end == length, Format, "the file is damaged or truncated: it has {length} of {end} bytes");
    Ok((pickle, places))
}
