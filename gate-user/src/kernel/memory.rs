//! Reads another process's memory, without stopping it.

use nix::libc::{self, iovec};

/// No page is smaller, so a read that stays within one of these succeeds or fails whole.
const PAGE: usize = 4096;

/// Fills `buffer` from these addresses and lengths, in one system call.
fn read<const N: usize>(pid: u32, from: [(u64, usize); N], buffer: &mut [u8]) -> Option<()> {
    let remote = from.map(|(address, iov_len)| iovec { iov_base: address as _, iov_len });
    let local = iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    // SAFETY: the kernel writes only within `buffer`, and checks the other process's addresses.
    let read = unsafe { libc::process_vm_readv(pid as i32, &local, 1, remote.as_ptr(), N as _, 0) };
    (read == buffer.len() as isize).then_some(())
}

/// The eight bytes at each address.
pub fn words<const N: usize>(pid: u32, addresses: [u64; N]) -> Option<[u64; N]> {
    let mut words = [[0; 8]; N];
    read(pid, addresses.map(|address| (address, 8)), words.as_flattened_mut())?;
    Some(words.map(u64::from_ne_bytes))
}

pub fn bytes(pid: u32, address: u64, length: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; length];
    read(pid, [(address, length)], &mut bytes).map(|()| bytes)
}

/// The bytes before the next zero, and at most `max` of them.
pub fn string(pid: u32, address: u64, max: usize) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    while bytes.len() < max {
        let (start, next) = (bytes.len(), address.checked_add(bytes.len() as u64)?);
        let length = (PAGE - next as usize % PAGE).min(max - start);
        bytes.resize(start + length, 0);
        read(pid, [(next, length)], &mut bytes[start..])?;
        if let Some(end) = bytes[start..].iter().position(|&byte| byte == 0) {
            bytes.truncate(start + end);
            break;
        }
    }
    Some(bytes)
}

/// Finds the thread-local variables of a process, on x86-64.
///
/// They lie before a thread's control block, whose first word is its own address. glibc tells the
/// kernel of a list within that block, and the kernel tells anybody who may read the process.
#[derive(Clone, Copy)]
pub struct Threads {
    process: u32,
    /// From the block to the list.
    distance: u64,
}

impl Threads {
    pub fn of(process: u32) -> Option<Self> {
        let list = robust_list(process)?;
        let is_block = |block| words(process, [block]) == Some([block]);
        let mut distances = (8..PAGE as u64).step_by(8);
        Some(Self { process, distance: distances.find(|&it| is_block(list.wrapping_sub(it)))? })
    }

    /// The word at this offset from a thread's block. None for a thread of another process.
    pub fn variable(&self, thread: u32, offset: i64) -> Option<u64> {
        let block = robust_list(thread)?.wrapping_sub(self.distance);
        let [own, value] = words(self.process, [block, block.wrapping_add_signed(offset)])?;
        (own == block).then_some(value)
    }
}

fn robust_list(thread: u32) -> Option<u64> {
    let (mut list, mut size) = (0u64, 0usize);
    // SAFETY: both pointers are valid for writes during the call.
    let status =
        unsafe { libc::syscall(libc::SYS_get_robust_list, thread, &raw mut list, &raw mut size) };
    (status == 0 && thread != 0).then_some(list)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_string_is_read_across_pages_and_a_bad_address_is_none() {
        let (pid, text) = (std::process::id(), [&[b'a'; 3 * PAGE][..], b"\0b"].concat());
        assert_eq!(string(pid, text.as_ptr() as u64, usize::MAX).unwrap(), text[..3 * PAGE]);
        assert_eq!(string(pid, text.as_ptr() as u64, 2).unwrap(), b"aa");
        assert_eq!(words(pid, [text.as_ptr() as u64]), Some([u64::from_ne_bytes([b'a'; 8])]));
        assert_eq!((string(pid, 8, 9), words(pid, [text.as_ptr() as u64, 8])), (None, None));
    }
}
