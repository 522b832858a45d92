//! Writes a shape for people to read. Only the daemon does this.

extern crate alloc;

use alloc::{string::String, vec::Vec};

use super::{Hash, Kind, MAX_LENGTH, Scanner, ShapeId, scanner::Edit};

/// A longer text keeps its start and its end, where an ORM's statements differ.
const MAX_TEXT: usize = 2048;
const GAP: &str = " … ";

pub struct Statement {
    pub id: ShapeId,
    pub kind: Kind,
    /// It has no values and no comments.
    pub text: String,
    pub tags: Vec<Hash>,
}

impl Statement {
    /// `sql` has no closing zero. Just as the kernel side does, this reads [`MAX_LENGTH`] bytes.
    pub fn read(sql: &[u8]) -> Self {
        let (mut scanner, mut writer, mut tags) =
            (Scanner::default(), Writer::default(), Vec::new());
        let mut start = 0;
        for (at, &byte) in sql.iter().chain(&[0]).take(MAX_LENGTH).enumerate() {
            let (in_doubt, after_space) = (scanner.is_in_doubt(), scanner.is_between_tokens());
            let step = scanner.feed(byte);
            if step.tag != Hash(0) {
                tags.push(step.tag);
            }
            if step.edit != Edit::None && in_doubt {
                writer.is_cut = true;
            } else {
                writer.apply(step.edit, &sql[start..at]);
            }
            writer.needs_space |= after_space;
            if after_space || step.edit != Edit::None {
                start = at;
            }
        }
        if sql.len() >= MAX_LENGTH {
            scanner.cut();
            writer.is_cut = true;
        }
        Self { id: scanner.id(), kind: scanner.kind(), text: writer.finish(), tags }
    }
}

#[derive(Default)]
struct Writer {
    text: Vec<u8>,
    /// The length after the last value.
    at_value: usize,
    needs_space: bool,
    is_cut: bool,
}

impl Writer {
    fn apply(&mut self, edit: Edit, token: &[u8]) {
        match edit {
            Edit::None => return,
            Edit::Rewind => self.text.truncate(self.at_value),
            Edit::Keep => self.push(token),
            Edit::Value | Edit::NegativeValue => {
                if edit == Edit::NegativeValue {
                    self.text.pop();
                    self.needs_space = false;
                }
                self.push(b"?");
                self.at_value = self.text.len();
            }
        }
        self.needs_space = false;
    }

    fn push(&mut self, token: &[u8]) {
        if self.needs_space && !self.text.is_empty() {
            self.text.push(b' ');
        }
        self.text.extend_from_slice(token);
    }

    fn finish(self) -> String {
        let mut text =
            String::from(String::from_utf8_lossy(&self.text).trim_end_matches([';', ' ']));
        if text.len() > MAX_TEXT {
            let ends =
                [MAX_TEXT / 2, text.len() - MAX_TEXT / 2].map(|at| text.floor_char_boundary(at));
            text.replace_range(ends[0]..ends[1], GAP);
        }
        if self.is_cut {
            text.push_str(GAP.trim_end());
        }
        text
    }
}
