//! Grey images with a class each, held in memory.

use std::fmt;
use std::path::{Path, PathBuf};

use slotgrad_kernels::random::Stream;

use super::idx;
use crate::Result;
use crate::error::{bail, ensure};

/// Grey images of one size, with a class for each.
#[derive(Clone)]
pub struct LabelledImages {
    pixels: Vec<u8>,
    labels: Vec<u8>,
    area: usize,
}

/// Some images, ready to be fed.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ImageBatch {
    /// Image by image and row by row, from 0 for black to 1 for white.
    pub pixels: Vec<f32>,
    /// The class of each image.
    pub labels: Vec<i64>,
}

impl LabelledImages {
    /// Reads one part of a data set laid out as MNIST is: `PART-images-idx3-ubyte` and `PART-labels-idx1-ubyte` in
    /// `folder`, gzipped or not. The images must have the height and width `size`, and the labels be below `classes`.
    pub fn read_idx(folder: impl AsRef<Path>, part: &str, size: [usize; 2], classes: usize) -> Result<Self> {
        let images_path = find(folder.as_ref(), &format!("{part}-images"), "idx3-ubyte")?;
        let labels_path = find(folder.as_ref(), &format!("{part}-labels"), "idx1-ubyte")?;
        let ([count, height, width], pixels) = idx::read(&images_path, "images")?;
        let ([label_count], labels) = idx::read(&labels_path, "labels")?;
        let (images_path, labels_path) = (images_path.display(), labels_path.display());
        ensure!(
            [height, width] == size,
            Format,
            "{images_path}: its images are {height}×{width}, but must be {}×{}",
            size[0],
            size[1]
        );
        ensure!(
            count == label_count,
            Format,
            "{images_path} has {count} images, but {labels_path} has {label_count} labels: they are no pair"
        );
        if let Some(at) = labels.iter().position(|&label| usize::from(label) >= classes) {
            bail!(
                Index,
                "{labels_path}: the label {} of image {at} is out of range: there are {classes} classes, counted from 0",
                labels[at]
            );
        }
        Ok(Self { pixels, labels, area: height * width })
    }

    /// How many images there are: at least one.
    pub fn count(&self) -> usize {
        self.labels.len()
    }

    /// The images in their order, in batches of `size`, or of 1 if that is 0. The last may be short.
    pub fn batches(&self, size: usize) -> impl ExactSizeIterator<Item = ImageBatch> {
        self.in_order((0..self.count()).collect(), size)
    }

    /// [`batches`](Self::batches) in an order that `seed` and `epoch` decide.
    pub fn shuffled_batches(&self, size: usize, seed: u64, epoch: u64) -> impl ExactSizeIterator<Item = ImageBatch> {
        let stream = Stream::new(seed).named("shuffle").fork(epoch);
        let mut order = Vec::from_iter(0..self.count());
        order.sort_by_cached_key(|&image| [0, 1].map(|word| stream.bits(2 * image as u64 + word)));
        self.in_order(order, size)
    }

    fn in_order(&self, order: Vec<usize>, size: usize) -> impl ExactSizeIterator<Item = ImageBatch> {
        let size = size.clamp(1, order.len());
        (0..order.len()).step_by(size).map(move |start| {
            let chosen = &order[start..order.len().min(start + size)];
            let mut pixels = Vec::with_capacity(chosen.len() * self.area);
            for &image in chosen {
                pixels.extend(
                    self.pixels[image * self.area..][..self.area].iter().map(|&pixel| f32::from(pixel) / 255.0),
                );
            }
            ImageBatch { pixels, labels: chosen.iter().map(|&image| self.labels[image].into()).collect() }
        })
    }
}

/// Some unpackers turn the last hyphen of the name into a dot.
fn find(folder: &Path, stem: &str, kind: &str) -> Result<PathBuf> {
    let names =
        [format!("{stem}-{kind}"), format!("{stem}-{kind}.gz"), format!("{stem}.{kind}"), format!("{stem}.{kind}.gz")];
    match names.iter().map(|name| folder.join(name)).find(|path| path.is_file()) {
        Some(path) => Ok(path),
        None => bail!(
            Io,
            "{}: there is no such file, with or without `.gz`: name the folder of the IDX files",
            folder.join(&names[0]).display()
        ),
    }
}

impl fmt::Debug for LabelledImages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LabelledImages").field("count", &self.count()).finish_non_exhaustive()
    }
}
