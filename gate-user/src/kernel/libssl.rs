//! Chooses the instruction of `SSL_write` to probe.
//!
//! The kernel emulates a probed branch, but must single-step most other instructions, which in a
//! virtual machine costs as much as a sixth of a point select.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use iced_x86::{Decoder, DecoderOptions, FlowControl, InstructionInfoFactory, OpAccess, Register};
use object::{Architecture, Object, ObjectSection, ObjectSymbol};

pub const FUNCTION: &str = "SSL_write";

/// The offset within the function.
pub fn probe_point(library: &Path) -> Result<u64> {
    let bytes = fs::read(library)?;
    let elf = object::File::parse(&*bytes)?;
    let symbol = elf
        .dynamic_symbols()
        .find(|symbol| symbol.name() == Ok(FUNCTION))
        .context("it has no SSL_write")?;
    let section =
        elf.section_by_index(symbol.section_index().context("it does not define SSL_write")?)?;
    let code = section
        .data_range(symbol.address(), symbol.size())?
        .filter(|_| elf.architecture() == Architecture::X86_64);
    Ok(code.and_then(first_branch).unwrap_or(0))
}

/// The first branch, if every call gets there with its buffer and length still in their registers.
fn first_branch(code: &[u8]) -> Option<u64> {
    let mut factory = InstructionInfoFactory::new();
    for instruction in Decoder::new(64, code, DecoderOptions::NONE) {
        match instruction.flow_control() {
            FlowControl::ConditionalBranch => return Some(instruction.ip()),
            FlowControl::Next => {}
            _ => return None,
        }
        let changes_arguments = factory.info(&instruction).used_registers().iter().any(|used| {
            matches!(used.register().full_register(), Register::RSI | Register::RDX)
                && used.access() != OpAccess::Read
        });
        if changes_arguments {
            return None;
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    const SUB_RSP: &[u8] = &[0x48, 0x83, 0xec, 0x18];
    const TEST_EDX: &[u8] = &[0x85, 0xd2];
    const JS: &[u8] = &[0x78, 0x2f];

    #[test]
    fn a_branch_is_chosen_only_while_the_arguments_are_intact() {
        assert_eq!(first_branch(&[SUB_RSP, TEST_EDX, JS].concat()), Some(6));
        for spoiler in [&[0x31, 0xf6][..], &[0xb2, 0x01], &[0xe8, 0, 0, 0, 0], &[0xc3]] {
            assert_eq!(
                first_branch(&[SUB_RSP, spoiler, TEST_EDX, JS].concat()),
                None,
                "{spoiler:x?}"
            );
        }
        assert_eq!(first_branch(&[SUB_RSP, &[0x0f]].concat()), None);
    }
}
