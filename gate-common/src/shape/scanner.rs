//! Makes a shape of tokens: values become `?`, and a list of values becomes its first.

use super::{
    Hash, Kind, ShapeId,
    kind::Clues,
    lexer::{Category, Lexer, Token},
    one_of,
};

/// The last tokens since a value, a byte each behind this. Zero is too many, or no value yet.
const VALUE: u32 = 1;
const WORD: u8 = b'w';
const LIST: u32 = u32::from_be_bytes([0, 0, VALUE as u8, b',']);
const CAST: u32 = u32::from_be_bytes([0, VALUE as u8, b':', b':']);
const ROWS: u32 = u32::from_be_bytes([VALUE as u8, b')', b',', b'(']);

/// What a byte did to the shape, for whoever writes its text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edit {
    None,
    /// The token that ended is part of it.
    Keep,
    /// The token that ended stands as `?`.
    Value,
    /// The same, and the minus sign before it goes.
    NegativeValue,
    /// The token goes, and so does all since the last value.
    Rewind,
}

#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub edit: Edit,
    /// The hash of a tag that ended, or zero.
    pub tag: Hash,
}

/// All zeroes is the start of a text.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Scanner {
    lexer: Lexer,
    hash: Hash,
    /// `hash` as it was after the last value, and before the last token.
    at_value: Hash,
    before_last: Hash,
    /// The last two tokens' hashes.
    last: Hash,
    second_last: Hash,
    tail: u32,
    tail_before_last: u32,
    clues: Clues,
    _padding: u32,
}

impl Scanner {
    /// A zero ends the text.
    pub fn feed(&mut self, byte: u8) -> Step {
        let token = self.lexer.feed(byte);
        let step = match token.category {
            Category::None => Step { edit: Edit::None, tag: Hash(0) },
            Category::Tag => Step { edit: Edit::None, tag: token.hash },
            _ => Step { edit: self.add(token), tag: Hash(0) },
        };
        if self.lexer.word_begins(const { Hash::of(b"pg_") }) {
            self.clues.note_system_name();
        }
        step
    }

    /// The text goes on, but no more of it is fed.
    pub fn cut(&mut self) {
        self.clues.note_cut();
    }

    pub fn id(&self) -> ShapeId {
        let ends_in_semicolon = self.last == Hash(b';'.into());
        ShapeId(if ends_in_semicolon { self.before_last } else { self.hash }.0 as u32)
    }

    pub fn kind(&self) -> Kind {
        self.clues.kind()
    }

    /// Whether what looks like a word from here on may be a value.
    #[cfg(not(target_arch = "bpf"))]
    pub(super) fn is_in_doubt(&self) -> bool {
        self.lexer.is_in_doubt() || self.clues.may_have_bare_values()
    }

    #[cfg(not(target_arch = "bpf"))]
    pub(super) fn is_between_tokens(&self) -> bool {
        self.lexer.is_between_tokens()
    }

    fn add(&mut self, token: Token) -> Edit {
        self.clues.note(token);
        let is_value = token.category == Category::Value
            || one_of!(token.hash, b"true", b"false", b"null")
                && !one_of!(self.last, b"is", b"not");
        let is_negative = is_value && self.last == Hash(b'-'.into()) && self.expected_a_value();
        (self.second_last, self.last) = (self.last, token.hash);
        if is_negative {
            (self.hash, self.tail) = (self.before_last, self.tail_before_last);
        }
        let is_word = token.category == Category::Word;
        if is_value && matches!(self.tail, LIST | ROWS) || is_word && self.tail == CAST {
            (self.hash, self.tail) = (self.at_value, VALUE);
            return Edit::Rewind;
        }
        (self.before_last, self.tail_before_last) = (self.hash, self.tail);
        if is_value {
            self.hash = self.hash.word(b'?'.into()).word(0);
            (self.at_value, self.tail) = (self.hash, VALUE);
            return if is_negative { Edit::NegativeValue } else { Edit::Value };
        }
        self.hash = self.hash.word(token.hash.0);
        let symbol = if is_word { WORD } else { token.hash.0 as u8 };
        self.tail = if self.tail == 0 || self.tail >> 24 != 0 {
            0
        } else {
            self.tail << 8 | u32::from(symbol)
        };
        Edit::Keep
    }

    /// Whether the minus sign that came last belongs to a number, and is no subtraction.
    fn expected_a_value(&self) -> bool {
        match self.second_last.0 {
            0 | 0x29 | 0x5d => false, // a value, `)` and `]`
            1..0x80 => true,
            _ => one_of!(self.second_last, b"select", b"between", b"and", b"then", b"else"),
        }
    }
}
