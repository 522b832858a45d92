//! Shapes: PostgreSQL's statements without their values, comments, spacing or lengths of lists.

use core::{fmt, str::FromStr};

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
