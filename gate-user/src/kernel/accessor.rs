//! Learns where a field lies in a structure, from the x86-64 code of a function that uses it.
//!
//! A C++ server's layouts differ with each release and each build, and its packages carry no
//! description of them.

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, InstructionInfoFactory, Mnemonic, OpAccess, OpKind,
    Register,
};

/// Where a function finds its structure.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Base {
    FirstArgument,
    SecondArgument,
    /// The thread's own variables.
    Thread,
}

/// The one field that the code uses, up to its first call or return.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    pub offset: i64,
    /// Where it looks in turn, in what that field points to.
    pub inner: Option<i64>,
}

/// A pointer and a length that follows it count as one field.
const MAX_SPREAD: i64 = 8;

/// None unless the code leaves no doubt.
pub fn field(code: &[u8], base: Base) -> Option<Field> {
    let (uses, inner) = uses(code, base);
    let offsets = || uses.iter().map(|&(offset, _)| offset);
    let (offset, last) = (offsets().min()?, offsets().max()?);
    (last - offset <= MAX_SPREAD).then_some(Field { offset, inner })
}

/// Where the first pointer lies that the code takes from its first argument.
pub fn first_pointer(code: &[u8]) -> Option<i64> {
    let (uses, _) = uses(code, Base::FirstArgument);
    uses.into_iter().find(|&(_, size)| size == size_of::<u64>()).map(|(offset, _)| offset)
}

/// The offset and size of each use of the structure, and the first offset within any of its fields.
fn uses(code: &[u8], base: Base) -> (Vec<(i64, usize)>, Option<i64>) {
    // Each register that holds the structure's address, or with true, the field's value.
    let mut known = match base {
        Base::FirstArgument => vec![(Register::RDI, false)],
        Base::SecondArgument => vec![(Register::RSI, false)],
        Base::Thread => Vec::new(),
    };
    let (mut offsets, mut inner, mut factory) = (Vec::new(), None, InstructionInfoFactory::new());
    for instruction in Decoder::new(64, code, DecoderOptions::NONE) {
        if !matches!(instruction.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch)
        {
            break;
        }
        let held_by = |register| known.iter().find(|it| it.0 == register).map(|it| it.1);
        let offset = instruction.memory_displacement64() as i64;
        let uses_memory = instruction.op_kinds().any(|kind| kind == OpKind::Memory)
            && instruction.mnemonic() != Mnemonic::Nop;
        let is_threads = base == Base::Thread && instruction.segment_prefix() == Register::FS;
        let result = match held_by(instruction.memory_base()) {
            _ if !uses_memory => held_by(instruction.op1_register()),
            // The first of a thread's words is its own address.
            _ if is_threads && offset == 0 => Some(false),
            Some(true) => {
                inner.get_or_insert(offset);
                None
            }
            held => (is_threads || held.is_some()).then(|| {
                offsets.push((offset, instruction.memory_size().size()));
                true
            }),
        };
        let used = factory.info(&instruction).used_registers().iter();
        for written in used.filter(|it| it.access() != OpAccess::Read) {
            known.retain(|it| it.0 != written.register().full_register());
        }
        if instruction.mnemonic() == Mnemonic::Mov && instruction.op0_register().is_gpr64() {
            known.extend(result.map(|is_value| (instruction.op0_register(), is_value)));
        }
    }
    (offsets, inner)
}

#[cfg(test)]
mod tests {
    use super::{Base::*, *};

    const RET: &[u8] = &[0xc3];
    const CALL: &[u8] = &[0xe8, 0, 0, 0, 0];
    const RAX_FROM_RDI_16: &[u8] = &[0x48, 0x8b, 0x47, 16];
    const RDX_FROM_RDI_24: &[u8] = &[0x48, 0x8b, 0x57, 24];
    const RDX_FROM_RDI_64: &[u8] = &[0x48, 0x8b, 0x57, 64];
    const RAX_FROM_RAX_8: &[u8] = &[0x48, 0x8b, 0x40, 8];
    const RAX_FROM_RAX_MINUS_8: &[u8] = &[0x48, 0x8b, 0x40, 0xf8];
    const RAX_IS_RSI: &[u8] = &[0x48, 0x89, 0xf0];
    const RAX_IS_THREAD: &[u8] = &[0x64, 0x48, 0x8b, 0x04, 0x25, 0, 0, 0, 0];
    const RAX_FROM_THREAD_MINUS_8: &[u8] = &[0x64, 0x48, 0x8b, 0x04, 0x25, 0xf8, 0xff, 0xff, 0xff];
    const CLEAR_EDI: &[u8] = &[0x31, 0xff];

    #[test]
    fn a_field_is_followed_through_registers() {
        for (code, base, offset, inner) in [
            (&[RAX_FROM_RDI_16, RET, RDX_FROM_RDI_64][..], FirstArgument, 16, None),
            (&[RDX_FROM_RDI_24, RAX_FROM_RDI_16], FirstArgument, 16, None),
            (&[RAX_FROM_RDI_16, RAX_FROM_RAX_8], FirstArgument, 16, Some(8)),
            (&[RAX_IS_RSI, RDX_FROM_RDI_64, RAX_FROM_RAX_8, CALL], SecondArgument, 8, None),
            (&[RAX_IS_THREAD, RAX_FROM_RAX_MINUS_8], Thread, -8, None),
            (&[RAX_FROM_THREAD_MINUS_8], Thread, -8, None),
        ] {
            assert_eq!(field(&code.concat(), base), Some(Field { offset, inner }), "{code:x?}");
        }
    }

    #[test]
    fn code_that_leaves_a_doubt_gives_nothing() {
        for code in [
            &[RAX_FROM_RDI_16, RDX_FROM_RDI_64][..],
            &[CLEAR_EDI, RAX_FROM_RDI_16],
            &[CALL, RAX_FROM_RDI_16],
            &[&RAX_FROM_RDI_16[..3]],
        ] {
            assert_eq!(field(&code.concat(), FirstArgument), None, "{code:x?}");
        }
    }
}
