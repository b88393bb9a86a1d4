//! The symbols that a loaded library does not export, from the table in its file.

use std::fs;

use super::file_at;
use crate::{Doing, Result};

const SYMBOL_TABLE: usize = 2;
const SECTION_SIZE: usize = 64;
const SYMBOL_SIZE: usize = 24;

/// A little-endian field of a 64-bit ELF file.
fn field(bytes: &[u8], at: usize, size: usize) -> Option<usize> {
    Some(bytes.get(at..)?.get(..size)?.iter().rfold(0, |sum, &byte| sum << 8 | usize::from(byte)))
}

pub struct Symbols(Vec<u8>);

impl Symbols {
    /// Of the library that holds an address.
    pub fn of(address: usize) -> Result<Self> {
        let read = |file| {
            fs::read(&file).or_else(|cause| match cause.kind() {
                std::io::ErrorKind::NotFound => Ok(Vec::new()),
                _ => Err(cause).doing(format_args!("read {file:?}")),
            })
        };
        file_at(address).map_or(Ok(Vec::new()), read).map(Self)
    }

    /// Its offset in the library, and its size. A stripped library has none.
    pub fn find(&self, name: &str) -> Option<(usize, usize)> {
        let file = &self.0[..];
        let sections = || Some(file.get(field(file, 0x28, 8)?..)?.chunks_exact(SECTION_SIZE));
        let content = |section| file.get(field(section, 24, 8)?..)?.get(..field(section, 32, 8)?);
        let table = sections()?.find(|section| field(section, 4, 4) == Some(SYMBOL_TABLE))?;
        let names = content(sections()?.nth(field(table, 40, 4)?)?)?;
        content(table)?.chunks_exact(SYMBOL_SIZE).find_map(|symbol| {
            let rest = names.get(field(symbol, 0, 4)?..)?.strip_prefix(name.as_bytes())?;
            field(symbol, 8, 8).zip(field(symbol, 16, 8)).filter(|_| rest.first() == Some(&0))
        })
    }
}
