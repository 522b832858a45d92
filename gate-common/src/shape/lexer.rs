//! Splits PostgreSQL's SQL into tokens, a byte at a time and with no buffer.

use super::Hash;

/// What the lexer is in the middle of. These are integers because a map holds them.
mod within {
    pub const NOTHING: u32 = 0;
    pub const WORD: u32 = 1;
    /// One sign, which the next byte may turn into the start of a comment or a number.
    pub const SIGN: u32 = 2;
    pub const NUMBER: u32 = 3;
    pub const STRING: u32 = 4;
    pub const STRING_ESCAPE: u32 = 5;
    /// A quote that ends the string, unless another follows.
    pub const STRING_END: u32 = 6;
    pub const NAME: u32 = 7;
    pub const NAME_END: u32 = 8;
    pub const DOLLAR_TAG: u32 = 9;
    pub const DOLLAR_BODY: u32 = 10;
    pub const DOLLAR_END: u32 = 11;
    pub const LINE_COMMENT: u32 = 12;
    pub const COMMENT: u32 = 13;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Category {
    /// Nothing has ended.
    None,
    /// A keyword or a name, quoted or not.
    Word,
    /// A literal or a parameter.
    Value,
    Sign,
    /// A comment's `key='value'`, hashed as `key=value`.
    Tag,
}

#[derive(Clone, Copy, Debug)]
pub struct Token {
    pub category: Category,
    /// Of a word, in lower case. A sign's is its byte.
    pub hash: Hash,
}

impl Token {
    const NONE: Self = Self { category: Category::None, hash: Hash(0) };
    const VALUE: Self = Self { category: Category::Value, hash: Hash(0) };
}

/// All zeroes is the start of a text.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Lexer {
    hash: Hash,
    dollar_tag: Hash,
    within: u32,
    /// The byte before, or zero if it was the second of a pair.
    last: u32,
    /// Of nested comments.
    depth: u32,
    /// In a string: it began with `E'`. In a comment: this is a tag's value.
    escapes: u32,
    /// The digits of a tag's `%2F` so far, behind a leading 1.
    percent: u32,
    /// The server may see the ends of strings elsewhere, so what follows could be a value.
    in_doubt: u32,
}

impl Lexer {
    #[cfg(not(target_arch = "bpf"))]
    pub fn is_in_doubt(&self) -> bool {
        self.in_doubt != 0
    }

    /// Whether the word so far is this one.
    pub fn word_begins(&self, prefix: Hash) -> bool {
        self.within == within::WORD && self.hash == prefix
    }

    /// Whether the last byte was a space or in a comment.
    #[cfg(not(target_arch = "bpf"))]
    pub fn is_between_tokens(&self) -> bool {
        matches!(self.within, within::NOTHING | within::LINE_COMMENT | within::COMMENT)
    }

    /// Gives the token that ended before this byte. A zero ends the text.
    pub fn feed(&mut self, byte: u8) -> Token {
        let last = core::mem::replace(&mut self.last, byte.into()) as u8;
        let word = Token { category: Category::Word, hash: self.hash };
        let ended = match self.within {
            within::WORD if byte == b'\'' && is_string_prefix(self.hash) => {
                self.escapes = (self.hash == const { Hash::of(b"e") }).into();
                return self.enter(within::STRING);
            }
            within::WORD if is_letter(byte) || byte.is_ascii_digit() || byte == b'$' => {
                self.hash = self.hash.byte(byte.to_ascii_lowercase());
                return Token::NONE;
            }
            within::WORD => word,
            within::SIGN => match (last, byte) {
                (b'-', b'-') => return self.enter(within::LINE_COMMENT),
                (b'/', b'*') => {
                    (self.depth, self.last, self.escapes, self.percent) = (1, 0, 0, 0);
                    self.hash = Hash::EMPTY;
                    return self.enter(within::COMMENT);
                }
                (b'.', b'0'..=b'9') => return self.enter(within::NUMBER),
                _ => Token { category: Category::Sign, hash: Hash(last.into()) },
            },
            within::NUMBER => match (last, byte) {
                (b'e' | b'E', b'+' | b'-') | (_, b'0'..=b'9' | b'.') => return Token::NONE,
                _ if is_letter(byte) => return Token::NONE,
                _ => Token::VALUE,
            },
            within::STRING => match byte {
                b'\\' => return self.enter(within::STRING_ESCAPE),
                b'\'' => return self.enter(within::STRING_END),
                _ => return Token::NONE,
            },
            // Whether this escapes a quote depends on `standard_conforming_strings`.
            within::STRING_ESCAPE if byte == b'\'' && self.escapes == 0 => {
                self.in_doubt = 1;
                return self.enter(within::STRING_END);
            }
            within::STRING_ESCAPE => return self.enter(within::STRING),
            within::STRING_END if byte == b'\'' => return self.enter(within::STRING),
            within::STRING_END => {
                // As in 'O'Brien', from an application that does not escape its values.
                self.in_doubt |= u32::from(is_letter(byte));
                Token::VALUE
            }
            within::NAME if byte == b'"' => return self.enter(within::NAME_END),
            within::NAME => {
                self.hash = self.hash.byte(byte);
                return Token::NONE;
            }
            within::NAME_END if byte == b'"' => return self.enter(within::NAME),
            // Quoted, it is no keyword.
            within::NAME_END => Token { hash: self.hash.byte(b'"'), ..word },
            within::DOLLAR_TAG | within::DOLLAR_BODY => return self.dollar_quote(last, byte),
            within::DOLLAR_END => Token::VALUE,
            within::LINE_COMMENT if !matches!(byte, b'\n' | b'\r') => return Token::NONE,
            within::COMMENT => return self.comment(last, byte),
            _ => Token::NONE,
        };
        self.begin(byte);
        ended
    }

    fn enter(&mut self, within: u32) -> Token {
        self.within = within;
        Token::NONE
    }

    fn begin(&mut self, byte: u8) {
        (self.hash, self.escapes) = (Hash::EMPTY, 0);
        self.within = match byte {
            0..=b' ' => within::NOTHING,
            b'0'..=b'9' => within::NUMBER,
            b'\'' => within::STRING,
            b'"' => within::NAME,
            b'$' => within::DOLLAR_TAG,
            _ if is_letter(byte) => {
                self.hash = Hash::EMPTY.byte(byte.to_ascii_lowercase());
                within::WORD
            }
            _ => within::SIGN,
        };
    }

    /// In the body, `hash` covers what has come since a `$`, and is zero before the first.
    fn dollar_quote(&mut self, last: u8, byte: u8) -> Token {
        let opening = self.within == within::DOLLAR_TAG;
        if opening && last == b'$' && byte.is_ascii_digit() {
            self.within = within::NUMBER;
        } else if byte != b'$' {
            self.hash = self.hash.byte(byte);
        } else if opening {
            (self.dollar_tag, self.hash, self.within) = (self.hash, Hash(0), within::DOLLAR_BODY);
        } else if self.hash == self.dollar_tag {
            self.within = within::DOLLAR_END;
        } else {
            self.hash = Hash::EMPTY;
        }
        Token::NONE
    }

    fn comment(&mut self, last: u8, byte: u8) -> Token {
        match (last, byte) {
            (b'/', b'*') => (self.depth, self.last) = (self.depth.wrapping_add(1), 0),
            (b'*', b'/') if self.depth == 1 => self.within = within::NOTHING,
            (b'*', b'/') => (self.depth, self.last) = (self.depth.wrapping_sub(1), 0),
            (_, b'\'') => {
                self.escapes ^= 1;
                if self.escapes == 0 {
                    let hash = core::mem::replace(&mut self.hash, Hash::EMPTY);
                    return Token { category: Category::Tag, hash };
                }
            }
            (_, b',' | 0..=b' ') if self.escapes == 0 => self.hash = Hash::EMPTY,
            (_, b'%') => self.percent = 1,
            _ if self.percent == 0 => self.hash = self.hash.byte(byte),
            _ => {
                // The low four bits of `a` and `A` are 1, and only letters have bit 6.
                self.percent = self.percent << 4 | u32::from(((byte & 15) + (byte >> 6) * 9) & 15);
                if self.percent >= 1 << 8 {
                    (self.hash, self.percent) = (self.hash.byte(self.percent as u8), 0);
                }
            }
        }
        Token::NONE
    }
}

fn is_letter(byte: u8) -> bool {
    byte.is_ascii_alphabetic() || byte == b'_' || !byte.is_ascii()
}

fn is_string_prefix(word: Hash) -> bool {
    super::one_of!(word, b"e", b"b", b"x", b"n")
}
