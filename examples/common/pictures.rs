//! A folder of pictures, divided for training and validation.

use std::path::Path;

use slotgrad::data::{Dataset, Framing, ImageFolder, Subset};
use slotgrad::{Error, ErrorKind, Result};

/// The pictures for training, and those for validation.
pub fn parts(folder: &Path, framing: Framing, seed: u64) -> Result<(Subset<ImageFolder>, Subset<ImageFolder>)> {
    let held_out =
        ["val", "valid", "validation", "test"].map(|name| folder.join(name)).into_iter().find(|part| part.is_dir());
    let held_out = held_out.filter(|_| folder.join("train").is_dir());
    let train = ImageFolder::open(if held_out.is_some() { folder.join("train") } else { folder.into() }, framing)?;
    if train.classes().len() < 2 {
        return Err(Error::new(
            ErrorKind::Size,
            format!("{}: it has one class, but at least two are needed", folder.display()),
        ));
    }
    let Some(path) = held_out else { return train.hold_out(0.2, seed) };
    let held_out = ImageFolder::open_with_classes(&path, framing, train.classes())?;
    let counts = (train.count(), held_out.count());
    Ok((train.subset(0..counts.0)?, held_out.subset(0..counts.1)?))
}
