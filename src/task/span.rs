//! Borrowed bytes, in the host's memory or in an accelerator's.

use std::ops::Range;

/// Bytes that may be read for `'a`.
#[derive(Clone, Copy, Debug)]
pub enum Span<'a> {
    /// In the host's memory.
    Host(&'a [u8]),
    /// In the host's memory, and the same for as long as the plan that reads them lives.
    Constant(&'a [u8]),
    /// In an accelerator's memory.
    Remote(Remote),
}

/// Bytes that nothing else touches for `'a`.
#[derive(Debug)]
pub enum SpanMut<'a> {
    /// In the host's memory.
    Host(&'a mut [u8]),
    /// In an accelerator's memory.
    Remote(Remote),
}

/// A range of an accelerator's addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Remote {
    pub(crate) address: u64,
    pub(crate) len: usize,
}

impl Remote {
    pub(crate) fn part(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len, "a region lies outside its space");
        Self { address: self.address + range.start as u64, len: range.len() }
    }
}

impl<'a> Span<'a> {
    pub(crate) fn len(self) -> usize {
        match self {
            Self::Host(bytes) | Self::Constant(bytes) => bytes.len(),
            Self::Remote(remote) => remote.len,
        }
    }

    pub(crate) fn host(self) -> Option<&'a [u8]> {
        match self {
            Self::Host(bytes) | Self::Constant(bytes) => Some(bytes),
            Self::Remote(_) => None,
        }
    }
}

impl<'a> SpanMut<'a> {
    pub(crate) fn host(self) -> Option<&'a mut [u8]> {
        match self {
            Self::Host(bytes) => Some(bytes),
            Self::Remote(_) => None,
        }
    }

    pub(crate) fn reborrow(&mut self) -> SpanMut<'_> {
        match self {
            Self::Host(bytes) => SpanMut::Host(bytes),
            Self::Remote(remote) => SpanMut::Remote(*remote),
        }
    }
}

impl<'a> From<&'a [u8]> for Span<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self::Host(bytes)
    }
}

impl<'a> From<&'a mut [u8]> for SpanMut<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        Self::Host(bytes)
    }
}
