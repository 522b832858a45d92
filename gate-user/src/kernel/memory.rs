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
