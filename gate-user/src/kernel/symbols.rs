//! Finds functions and variables in a running program, from the symbols that its file exports.

use std::{collections::HashMap, fs, path::PathBuf};

use anyhow::{Context, Result};
use iced_x86::{Decoder, DecoderOptions, Mnemonic};
use nix::libc::AT_ENTRY;
use object::{Architecture, Object, ObjectSection, ObjectSymbol};
use procfs::process::Process;

/// A function that only returns a variable is no longer than this, in bytes.
const MAX_GETTER: u64 = 32;

/// The very file that a process runs, even if an upgrade has since replaced it.
pub fn executable(pid: u32) -> PathBuf {
    format!("/proc/{pid}/exe").into()
}

pub struct Symbols(HashMap<&'static str, Symbol>);

#[derive(Clone, Copy)]
pub struct Symbol {
    /// In the process.
    pub address: u64,
    pub file_offset: Option<u64>,
    /// The address of the variable that this function does nothing but return.
    pub returns: Option<u64>,
}

impl Symbols {
    pub fn read(pid: u32, names: &[&'static str]) -> Result<Self> {
        let bytes = fs::read(executable(pid)).context("the server's program cannot be read")?;
        let elf = object::File::parse(&*bytes)?;
        let auxiliary = Process::new(pid as i32)?.auxv()?;
        let entry = auxiliary.get(&AT_ENTRY).context("the server has no entry point")?;
        let shift = entry.wrapping_sub(elf.entry());
        let found = elf.dynamic_symbols().filter_map(|symbol| {
            let name = names.iter().find(|&&name| symbol.name_bytes() == Ok(name.as_bytes()))?;
            let section = elf.section_by_index(symbol.section_index()?).ok()?;
            let (at, size) = (symbol.address(), symbol.size());
            let address = at.wrapping_add(shift);
            let file_offset = section.file_range().map(|(start, _)| start + at - section.address());
            let is_legible = elf.architecture() == Architecture::X86_64 && size <= MAX_GETTER;
            let code = section.data_range(at, size).ok().flatten().filter(|_| is_legible);
            let returns = code.and_then(|code| only_variable(code, address));
            Some((*name, Symbol { address, file_offset, returns }))
        });
        Ok(Self(found.collect()))
    }

    pub fn get(&self, name: &str) -> Result<Symbol> {
        self.0.get(name).copied().with_context(|| format!("the server does not export {name}"))
    }
}

/// The one variable that code at this address touches, if it does nothing but move values.
fn only_variable(code: &[u8], address: u64) -> Option<u64> {
    use Mnemonic::{Endbr64, Lea, Mov, Pop, Push, Ret};
    let code = Vec::from_iter(Decoder::with_ip(64, code, address, DecoderOptions::NONE));
    let mut variables = code.iter().filter(|it| it.is_ip_rel_memory_operand());
    let is_plain =
        code.iter().all(|it| matches!(it.mnemonic(), Endbr64 | Lea | Mov | Pop | Push | Ret));
    let first = variables.next()?.ip_rel_memory_address();
    (is_plain && variables.next().is_none()).then_some(first)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variable_is_found_only_in_a_plain_getter() {
        const LOAD: &[u8] = &[0x8b, 0x05, 0x10, 0, 0, 0];
        const RET: &[u8] = &[0xc3];
        const CALL: &[u8] = &[0xe8, 0, 0, 0, 0];
        assert_eq!(only_variable(&[LOAD, RET].concat(), 0x1000), Some(0x1016));
        for code in [&[LOAD, LOAD, RET][..], &[CALL, LOAD, RET], &[RET]] {
            assert_eq!(only_variable(&code.concat(), 0x1000), None);
        }
    }
}
