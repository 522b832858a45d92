//! Fits each function's zeroing of its stack, from `gate-ebpf`'s `stack::zero`, to its frame.

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};

type Instruction = [u8; 8];

const FRAME_POINTER: u8 = 10;
const SLOTS: usize = 64;
/// `goto +0`, which the kernel removes.
const NO_OP: Instruction = [0x05, 0, 0, 0, 0, 0, 0, 0];

pub fn trim(object: &mut [u8]) -> Result<()> {
    let elf = object::File::parse(&*object)?;
    let mut functions = Vec::new();
    for symbol in elf.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text) {
        let section = elf.section_by_index(symbol.section_index().context("no section")?)?;
        let start = (section.file_range().context("no code")?.0 + symbol.address()) as usize;
        functions.push((symbol.name()?.to_owned(), start..start + symbol.size() as usize));
    }
    functions.into_iter().try_for_each(|(name, range)| {
        trim_function(object[range].as_chunks_mut().0).with_context(|| format!("in {name}"))
    })
}

fn trim_function(code: &mut [Instruction]) -> Result<()> {
    let zeroing = Vec::from_iter((1..=SLOTS as i16).map(|slot| {
        let [low, high] = (-8 * slot).to_le_bytes();
        [0x7a, FRAME_POINTER, low, high, 0, 0, 0, 0]
    }));
    let Some(start) = code.windows(SLOTS).position(|window| window == zeroing) else {
        ensure!(slots(code).next().is_none(), "a function with a frame must call `stack::zero`");
        return Ok(());
    };
    let (before, rest) = code.split_at_mut(start);
    let (zeroing, body) = rest.split_at_mut(SLOTS);
    let is_jump = |[code, ..]: &Instruction| matches!(code & 7, 5 | 6);
    ensure!(!before.iter().any(is_jump), "`stack::zero` must come first");
    let (deepest, spilled) = (slots(body).max().unwrap_or(0), Vec::from_iter(slots(before)));
    for (store, slot) in zeroing.iter_mut().zip(1..) {
        if slot > deepest || spilled.contains(&slot) {
            *store = NO_OP;
        }
    }
    Ok(())
}

/// The slots, counted from 1, that the code loads, stores or takes the address of.
fn slots(code: &[Instruction]) -> impl Iterator<Item = i32> {
    let offsets = code.iter().enumerate().filter_map(|(at, &[op, registers, low, high, ..])| {
        let (to, from) = (registers & 0xf, registers >> 4);
        let offset = i32::from(i16::from_le_bytes([low, high]));
        match op & 7 {
            1 if from == FRAME_POINTER => Some(offset),
            2 | 3 if to == FRAME_POINTER => Some(offset),
            // An address is a copy of the frame pointer, and the next constant added to that.
            7 if op == 0xbf && from == FRAME_POINTER => {
                let [.., a, b, c, d] = *code[at..].iter().find(|next| next[..2] == [0x07, to])?;
                Some(i32::from_le_bytes([a, b, c, d]))
            }
            _ => None,
        }
    });
    offsets.map(|offset| (7 - offset) / 8)
}
