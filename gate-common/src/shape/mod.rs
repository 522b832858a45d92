//! Shapes: PostgreSQL's statements without their values, comments, spacing or lengths of lists.
//!
//! The kernel side and the daemon run the same scanner, so they always agree on a shape.

mod hash;
mod kind;
mod lexer;
mod scanner;
#[cfg(test)]
mod tests;
#[cfg(not(target_arch = "bpf"))]
mod text;

use core::{fmt, str::FromStr};

#[cfg(not(target_arch = "bpf"))]
pub use self::text::Statement;
pub use self::{hash::Hash, kind::Kind, scanner::Scanner};

/// How many bytes of a statement are read. An ORM's longest have about a third of this.
pub const MAX_LENGTH: usize = 32 << 10;

/// Whether a hash is that of one of these words.
macro_rules! one_of {
    ($hash:expr, $($word:literal),+) => {
        ($($hash == const { $crate::shape::Hash::of($word) })||+)
    };
}
use one_of;

/// Names a shape, in eight hexadecimal digits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ShapeId(pub u32);

impl fmt::Display for ShapeId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:08x}", self.0)
    }
}

impl FromStr for ShapeId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        u32::from_str_radix(text, 16)
            .ok()
            .filter(|_| text.len() == 8 && !text.starts_with('+'))
            .map(Self)
            .ok_or("a shape is eight hexadecimal digits, as `dbweir top` and `dbweir why` print it")
    }
}
