//! Finds functions and variables in a running program, from the symbols that its file exports.

use std::{collections::HashMap, fs::File, num::NonZeroUsize, path::PathBuf, ptr::NonNull};

use anyhow::{Context, Result};
use iced_x86::{Decoder, DecoderOptions, Mnemonic};
use nix::{
    libc::{AT_ENTRY, c_void},
    sys::mman::{MapFlags, ProtFlags, mmap, munmap},
};
use object::{
    Architecture, Object, ObjectSection, ObjectSymbol, SymbolKind, elf::PT_TLS,
    read::elf::ProgramHeader,
};
use procfs::process::Process;

/// A function that only returns a variable is no longer than this, in bytes.
const MAX_GETTER: u64 = 32;
/// So many bytes of a function's code are kept.
const MAX_CODE: u64 = 128;

/// The very file that a process runs, even if an upgrade has since replaced it.
pub fn executable(pid: u32) -> PathBuf {
    format!("/proc/{pid}/exe").into()
}

/// A program's file, of which only the pages that are looked at are read. MySQL's is very large.
struct Mapped(NonNull<c_void>, usize);

impl Mapped {
    fn executable(pid: u32) -> Result<Self> {
        let file = File::open(executable(pid))?;
        let size = NonZeroUsize::new(file.metadata()?.len() as usize).context("it is empty")?;
        // SAFETY: the kernel picks the address, so no memory in use is affected.
        let start =
            unsafe { mmap(None, size, ProtFlags::PROT_READ, MapFlags::MAP_PRIVATE, file, 0) };
        Ok(Self(start?, size.get()))
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: this is the range that was mapped, and a file that is being run cannot be written.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.1) }
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and nothing borrows from it any more.
        let _ = unsafe { munmap(self.0, self.1) };
    }
}

/// Each with the start of its code.
pub struct Symbols(HashMap<&'static str, (Symbol, Vec<u8>)>);

#[derive(Clone, Copy)]
pub struct Symbol {
    /// In the process.
    pub address: u64,
    pub file_offset: Option<u64>,
    /// The address of the variable that this function does nothing but return.
    pub returns: Option<u64>,
    /// Where a thread-local variable lies, from its thread's control block on x86-64.
    pub thread_offset: Option<i64>,
}

impl Symbols {
    pub fn read(pid: u32, names: &[&'static str]) -> Result<Self> {
        let file = Mapped::executable(pid).context("the server's program cannot be read")?;
        let elf = object::File::parse(file.bytes())?;
        let auxiliary = Process::new(pid as i32)?.auxv()?;
        let entry = auxiliary.get(&AT_ENTRY).context("the server has no entry point")?;
        let shift = entry.wrapping_sub(elf.entry());
        let found = elf.dynamic_symbols().filter_map(|symbol| {
            let name = symbol.name_bytes().ok()?;
            let name = names.iter().find(|wanted| wanted.as_bytes() == name)?;
            let section = elf.section_by_index(symbol.section_index()?).ok()?;
            let (at, size) = (symbol.address(), symbol.size());
            let address = at.wrapping_add(shift);
            let file_offset = section
                .file_range()
                .and_then(|(start, _)| (start + at).checked_sub(section.address()));
            let is_legible = elf.architecture() == Architecture::X86_64 && size <= MAX_GETTER;
            let code = section.data_range(at, size).ok().flatten().filter(|_| is_legible);
            let returns = code.and_then(|code| only_variable(code, address));
            let locals = thread_locals_size(&elf).filter(|_| symbol.kind() == SymbolKind::Tls);
            let thread_offset = locals.map(|size| at as i64 - size as i64);
            let start = section.data_range(at, size.min(MAX_CODE)).ok().flatten();
            let symbol = Symbol { address, file_offset, returns, thread_offset };
            Some((*name, (symbol, start.unwrap_or_default().into())))
        });
        Ok(Self(found.collect()))
    }

    pub fn get(&self, name: &str) -> Result<Symbol> {
        Ok(self.entry(name)?.0)
    }

    pub fn code(&self, name: &str) -> Result<&[u8]> {
        Ok(&self.entry(name)?.1)
    }

    fn entry(&self, name: &str) -> Result<&(Symbol, Vec<u8>)> {
        self.0.get(name).with_context(|| format!("the server does not export {name}"))
    }
}

/// The room that the program's own thread-local variables take.
fn thread_locals_size(elf: &object::File) -> Option<u64> {
    let object::File::Elf64(elf) = elf else { return None };
    let endian = elf.endian();
    let segment = elf.elf_program_headers().iter().find(|it| it.p_type(endian) == PT_TLS)?;
    segment.p_memsz(endian).checked_next_multiple_of(segment.p_align(endian))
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
