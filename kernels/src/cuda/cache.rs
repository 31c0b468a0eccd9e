//! Compiled kernels on disk. A file that cannot be read, written or trusted only costs a compilation.
//!
//! A file has three parts, each after its length: what was compiled and how, the PTX, and the machine code. A hash of
//! all that ends it.

use std::hash::{DefaultHasher, Hasher};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, process};

use super::Result;
use super::compile::{self, Compiled};

const FORMAT: u32 = 1;

pub(super) fn compiled(name: &str, source: &str, architecture: u32) -> Result<Compiled> {
    let key = format!("format {FORMAT}, NVRTC {:?}, sm_{architecture}\n{source}", compile::version()?);
    let file = crate::cache_folder().map(|folder| folder.join(format!("{:016x}.kernels", hash(key.as_bytes()))));
    if let Some(known) = file.as_ref().and_then(|file| read(file, &key)) {
        return Ok(known);
    }
    let compiled = compile::compile(name, source, architecture)?;
    file.and_then(|file| write(&file, [key.as_bytes(), compiled.ptx.as_bytes(), &compiled.cubin]));
    Ok(compiled)
}

fn hash(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish()
}

fn read(file: &Path, key: &str) -> Option<Compiled> {
    let bytes = fs::read(file).ok()?;
    let (mut rest, _) = bytes.split_last_chunk().filter(|(rest, sum)| hash(rest) == u64::from_le_bytes(**sum))?;
    let mut next = || {
        let (len, after) = rest.split_first_chunk()?;
        let part;
        (part, rest) = after.split_at_checked(usize::try_from(u64::from_le_bytes(*len)).ok()?)?;
        Some(part)
    };
    let (own, ptx, cubin) = (next()?, String::from_utf8(next()?.to_vec()).ok()?, next()?.to_vec());
    (own == key.as_bytes()).then_some(Compiled { cubin, ptx, log: String::new() })
}

fn write(file: &Path, parts: [&[u8]; 3]) -> Option<()> {
    static WRITES: AtomicUsize = AtomicUsize::new(0);
    let mut bytes = parts.map(|part| [&(part.len() as u64).to_le_bytes(), part].concat()).concat();
    bytes.extend(hash(&bytes).to_le_bytes());
    let partial = file.with_extension(format!("{}-{}", process::id(), WRITES.fetch_add(1, Ordering::Relaxed)));
    let written = fs::create_dir_all(file.parent()?).and_then(|()| fs::write(&partial, bytes));
    written.and_then(|()| fs::rename(&partial, file)).or_else(|_| fs::remove_file(&partial)).ok()
}
