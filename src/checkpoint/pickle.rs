//! Python's pickles, read as data.
//!
//! A pickle is a program for a stack machine, which may name any function and call it. This machine calls nothing. It knows
//! what a few names stand for in PyTorch's files, and refuses a file with any other.

use std::collections::HashMap;
use std::io::{BufRead, Read};

use safetensors::Dtype;

use super::stored::StoredType;
use crate::data::file::unreadable;
use crate::error::{bail, ensure};
use crate::{Error, ErrorKind, Result};

/// The most instructions and objects of one pickle, and the longest text in it.
const MOST_STEPS: usize = 1 << 23;
const LONGEST: u64 = 1 << 27;

/// An object's position among those of its pickle. Objects may refer to each other in circles.
pub(super) type Id = usize;

#[derive(Clone)]
pub(super) enum Object {
    /// Anything that is no tensor and holds none, such as `None` or a float.
    Other,
    Integer(i64),
    Text(String),
    /// A list or a tuple.
    List(Vec<Id>),
    /// Keys and values in turn.
    Dictionary(Vec<Id>),
    Name(Name),
    Storage(Storage),
    Tensor(Box<View>),
}

/// What a name in a pickle stands for.
#[derive(Clone)]
pub(super) enum Name {
    Dictionary,
    Tensor,
    Parameter,
    /// A kind of storage, with the type and the bytes of its elements.
    Storage(StoredType, usize),
    /// A type of plain data, such as a NumPy number, whose value nothing here needs.
    Harmless,
}

/// A run of elements, which lies outside the pickle.
#[derive(Clone, PartialEq)]
pub(super) struct Storage {
    pub key: String,
    pub dtype: StoredType,
    pub width: usize,
    pub count: usize,
}

/// A tensor: some elements of a storage.
#[derive(Clone, PartialEq)]
pub(super) struct View {
    pub storage: Storage,
    pub offset: usize,
    pub sizes: Vec<usize>,
    pub strides: Vec<usize>,
}

#[derive(Default)]
pub(super) struct Pickle {
    pub objects: Vec<Object>,
    pub root: Id,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

pub(super) fn damaged(problem: &str) -> Error {
    Error::new(ErrorKind::Format, format!("the file is damaged ({problem}): save or download it again"))
}

fn number(reader: &mut impl Read, bytes: usize) -> Result<u64> {
    let mut word = [0; 8];
    reader.read_exact(&mut word[..bytes]).map_err(unreadable).map(|()| u64::from_le_bytes(word))
}

/// Bytes that follow their count, which has `width` bytes.
fn counted(reader: &mut impl Read, width: usize) -> Result<Vec<u8>> {
    let (count, mut bytes) = (number(reader, width)?, Vec::new());
    reader.take(count.min(LONGEST)).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes.len() as u64 == count { Ok(bytes) } else { Err(damaged("a text is cut off")) }
}

fn line(reader: &mut impl BufRead) -> Result<String> {
    let mut line = String::new();
    reader.take(256).read_line(&mut line).map_err(unreadable)?;
    Ok(line.trim_end().to_owned())
}

impl Pickle {
    /// Reads up to the end of one pickle.
    pub fn read(reader: &mut impl BufRead) -> Result<Self> {
        let mut pickle = Self::default();
        for _ in 0..MOST_STEPS {
            match number(reader, 1)? as u8 {
                b'.' => return Ok(Self { root: pickle.pop()?, ..pickle }),
                code => pickle.step(code, reader)?,
            }
        }
        bail!(Format, "it has more than {MOST_STEPS} parts, which is the limit: save only the model's `state_dict()`")
    }

    /// Carries out one instruction. The codes are those of Python's `pickletools`, for the protocols 2 to 5.
    fn step(&mut self, code: u8, reader: &mut impl BufRead) -> Result<()> {
        let text = |bytes: Vec<u8>| Object::Text(String::from_utf8_lossy(&bytes).into_owned());
        let object = match code {
            0x80 | 0x95 => return number(reader, if code == 0x80 { 1 } else { 8 }).map(drop),
            b'(' => {
                self.marks.push(self.stack.len());
                return Ok(());
            }
            b'N' | 0x88 | 0x89 | 0x8f => Object::Other,
            b'G' => number(reader, 8).map(|_| Object::Other)?,
            b'B' | b'C' => counted(reader, if code == b'B' { 4 } else { 1 }).map(|_| Object::Other)?,
            b'J' => Object::Integer((number(reader, 4)? as i32).into()),
            b'K' | b'M' => Object::Integer(number(reader, if code == b'K' { 1 } else { 2 })? as i64),
            0x8a => match counted(reader, 1)? {
                bytes if bytes.len() > 8 || bytes.last().is_some_and(|&last| last > 127) => Object::Other,
                bytes => Object::Integer(number(&mut &bytes[..], bytes.len())? as i64),
            },
            b'X' | b'T' => text(counted(reader, 4)?),
            0x8c | b'U' => text(counted(reader, 1)?),
            b'}' => Object::Dictionary(Vec::new()),
            b']' | b')' => Object::List(Vec::new()),
            b't' => Object::List(self.marked()?),
            0x85..=0x87 => Object::List(self.last(usize::from(code - 0x84))?),
            b'a' | b's' | b'e' | b'u' | 0x90 => {
                let items =
                    if matches!(code, b'a' | b's') { self.last(1 + usize::from(code == b's')) } else { self.marked() }?;
                let container = self.top()?;
                if let Object::List(all) | Object::Dictionary(all) = &mut self.objects[container] {
                    all.extend(items);
                }
                return Ok(());
            }
            b'q' | b'r' | 0x94 => {
                let key = if code == 0x94 {
                    self.memo.len() as u64
                } else {
                    number(reader, if code == b'q' { 1 } else { 4 })?
                };
                self.memo.insert(key, self.top()?);
                return Ok(());
            }
            b'h' | b'j' => {
                let key = number(reader, if code == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).ok_or_else(|| damaged("it refers to nothing"))?);
                return Ok(());
            }
            b'c' => Object::Name(Name::of(&line(reader)?, &line(reader)?)?),
            0x93 => {
                let parts = self.last(2)?;
                Object::Name(Name::of(self.text(parts[0])?, self.text(parts[1])?)?)
            }
            b'R' | 0x81 => self.last(2).and_then(|parts| self.rebuilt(parts[0], parts[1]))?,
            // An object's further attributes, such as the versions of a `state_dict`'s layers.
            b'b' => return self.pop().map(drop),
            b'Q' => self.pop().and_then(|id| self.storage(id))?,
            _ => bail!(
                Format,
                "its pickle has the instruction {code:#04x}, which PyTorch's weights do not: save it with `torch.save`"
            ),
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Ok(())
    }

    fn top(&self) -> Result<Id> {
        self.stack.last().copied().ok_or_else(|| damaged("a part is missing"))
    }

    fn pop(&mut self) -> Result<Id> {
        self.last(1).map(|last| last[0])
    }

    fn last(&mut self, count: usize) -> Result<Vec<Id>> {
        let first = self.stack.len().checked_sub(count).ok_or_else(|| damaged("a part is missing"))?;
        Ok(self.stack.split_off(first))
    }

    fn marked(&mut self) -> Result<Vec<Id>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.last(count.ok_or_else(|| damaged("a list has no start"))?)
    }

    /// A text that is short enough to be a name.
    pub fn text(&self, id: Id) -> Result<&str> {
        match &self.objects[id] {
            Object::Text(text) if text.len() <= 256 => Ok(text),
            _ => Err(damaged("a name is none")),
        }
    }

    pub fn list(&self, id: Id) -> Result<&[Id]> {
        if let Object::List(items) = &self.objects[id] { Ok(items) } else { Err(damaged("a list is none")) }
    }

    fn size(&self, id: Id) -> Result<usize> {
        let size = if let Object::Integer(size) = self.objects[id] { usize::try_from(size).ok() } else { None };
        size.ok_or_else(|| damaged("a size is none"))
    }

    fn sizes(&self, id: Id) -> Result<Vec<usize>> {
        let sizes = Some(self.list(id)?)
            .filter(|sizes| sizes.len() <= 16)
            .ok_or_else(|| damaged("a tensor has over 16 axes"))?;
        sizes.iter().map(|&size| self.size(size)).collect()
    }

    /// The storage that a persistent id refers to. The id is a tuple `("storage", type, key, device, count)`.
    fn storage(&self, id: Id) -> Result<Object> {
        let &[_, kind, key, _, count, ref views @ ..] = self.list(id)? else {
            return Err(damaged("a storage is none"));
        };
        let Object::Name(Name::Storage(dtype, width)) = self.objects[kind].clone() else {
            return Err(damaged("a storage has no type"));
        };
        let is_whole = views.first().is_none_or(|&view| matches!(self.objects[view], Object::Other));
        ensure!(is_whole, Format, "it is from a PyTorch before 0.4: load it and save it again with a newer one");
        Ok(Object::Storage(Storage { key: self.text(key)?.to_owned(), dtype, width, count: self.size(count)? }))
    }

    /// What PyTorch would get by calling `name` with these `arguments`.
    fn rebuilt(&self, name: Id, arguments: Id) -> Result<Object> {
        let Object::Name(name) = &self.objects[name] else { return Err(damaged("it calls what is no function")) };
        Ok(match (name, self.list(arguments)?) {
            (Name::Dictionary, arguments) => {
                // Python 2 gave an ordered dictionary its items as a list of pairs. A module has a few hundred at most.
                let pairs = arguments.first().and_then(|&pairs| self.list(pairs).ok()).unwrap_or_default();
                let has_room = pairs.len() <= 1 << 12 && self.objects.len().saturating_mul(pairs.len()) <= 1 << 28;
                ensure!(has_room, Format, "it has a very long list of pairs: save it again with Python 3");
                let pairs = pairs.iter().filter_map(|&pair| self.list(pair).ok()?.first_chunk::<2>());
                Object::Dictionary(pairs.flatten().copied().collect())
            }
            (Name::Parameter, &[tensor, ..]) if matches!(self.objects[tensor], Object::Tensor(_)) => {
                self.objects[tensor].clone()
            }
            (Name::Tensor, &[storage, offset, sizes, strides, ref rest @ ..]) => {
                let Object::Storage(storage) = self.objects[storage].clone() else {
                    return Err(damaged("a tensor has no storage"));
                };
                let is_flagged = |&id: &Id| matches!(&self.objects[id], Object::Dictionary(flags) if !flags.is_empty());
                ensure!(
                    !rest.get(2).is_some_and(is_flagged),
                    Format,
                    "a tensor in it is negated lazily: `clone` it before saving"
                );
                let (offset, sizes, strides) = (self.size(offset)?, self.sizes(sizes)?, self.sizes(strides)?);
                Object::Tensor(Box::new(View { storage, offset, sizes, strides }))
            }
            (Name::Harmless, _) => Object::Other,
            _ => return Err(damaged("a tensor lacks its sizes")),
        })
    }
}

impl Name {
    fn of(module: &str, name: &str) -> Result<Self> {
        let storage = |dtype: Dtype| Self::Storage(StoredType::Known(dtype), dtype.bitsize() / 8);
        let is_type = ["float", "bfloat", "int", "uint", "bool", "complex"].iter().any(|start| {
            name.strip_prefix(start)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with(|first: char| first.is_ascii_digit()))
        });
        Ok(match (module, name) {
            ("collections", "OrderedDict" | "defaultdict" | "Counter") => Self::Dictionary,
            ("torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3") => Self::Tensor,
            ("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state") => Self::Parameter,
            ("torch" | "torch.cuda", "DoubleStorage") => storage(Dtype::F64),
            ("torch" | "torch.cuda", "FloatStorage") => storage(Dtype::F32),
            ("torch" | "torch.cuda", "HalfStorage") => storage(Dtype::F16),
            ("torch" | "torch.cuda", "BFloat16Storage") => storage(Dtype::BF16),
            ("torch" | "torch.cuda", "LongStorage") => storage(Dtype::I64),
            ("torch" | "torch.cuda", "IntStorage") => storage(Dtype::I32),
            ("torch" | "torch.cuda", "ShortStorage") => storage(Dtype::I16),
            ("torch" | "torch.cuda", "CharStorage") => storage(Dtype::I8),
            ("torch" | "torch.cuda", "ByteStorage") => storage(Dtype::U8),
            ("torch" | "torch.cuda", "BoolStorage") => storage(Dtype::BOOL),
            // PyTorch keeps its newer types, such as floats of 8 bits, as bytes.
            ("torch.storage", "UntypedStorage") => Self::Storage(StoredType::Newer("a newer type".into()), 1),
            ("torch", _) if is_type => Self::Harmless,
            ("torch", "Size" | "device")
            | ("argparse", "Namespace")
            | ("_codecs", "encode")
            | ("builtins" | "__builtin__", "set" | "dict" | "list" | "int" | "float")
            | ("numpy", "dtype" | "ndarray")
            | ("numpy.core.multiarray" | "numpy._core.multiarray", "scalar" | "_reconstruct") => Self::Harmless,
            _ => bail!(
                Format,
                "it names the function or class `{}.{}`, and nothing in a file is ever run: if you trust the file, load it in \
                 Python and save only the model's `state_dict()`",
                module.escape_debug(),
                name.escape_debug()
            ),
        })
    }
}
