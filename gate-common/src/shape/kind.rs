//! Tells from a statement's words what the gate may do to it.

use super::{
    Hash,
    lexer::{Category, Token},
    one_of,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Never touched: transaction control, session set-up, DDL, maintenance, COPY, and pings,
    /// whose failure makes a pool drop its connection.
    Exempt,
    /// A read of the system's catalogs, as monitoring does.
    Catalog,
    /// One statement with no sign of a write. It may be cancelled, too.
    Read,
    /// It may be refused before it starts, and never after.
    Write,
}

const EXEMPT: u32 = 1;
const WRITES: u32 = 1 << 1;
const CATALOG: u32 = 1 << 2;
const HAS_FROM: u32 = 1 << 3;
const HAS_CALL: u32 = 1 << 4;
const ASKS_SYSTEM: u32 = 1 << 5;
const HAS_WORD: u32 = 1 << 6;
const IN_STATEMENT: u32 = 1 << 7;
const AFTER_FROM: u32 = 1 << 8;
const AFTER_INSERT: u32 = 1 << 9;
const IS_SET: u32 = 1 << 10;

/// What has been seen so far. Zero is nothing.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct Clues(u32);

impl Clues {
    fn has(self, clue: u32) -> bool {
        self.0 & clue != 0
    }

    /// A setting's value need not be quoted.
    #[cfg(not(target_arch = "bpf"))]
    pub fn may_have_bare_values(self) -> bool {
        self.has(IS_SET)
    }

    /// A word that begins with `pg_` is being read.
    pub fn note_system_name(&mut self) {
        if self.has(AFTER_FROM) {
            self.0 |= CATALOG;
        }
    }

    /// The rest of the text is unknown.
    pub fn note_cut(&mut self) {
        self.0 |= WRITES;
    }

    pub fn note(&mut self, token: Token) {
        let before = *self;
        self.0 &= !(AFTER_FROM | AFTER_INSERT);
        if token.category == Category::Word {
            self.0 |= before.of_word(token.hash);
        } else if token.hash == Hash(b';'.into()) {
            self.0 &= !IN_STATEMENT;
        } else if token.hash == Hash(b'('.into()) {
            self.0 |= HAS_CALL;
        }
    }

    fn of_word(self, word: Hash) -> u32 {
        let clues = if one_of!(word, b"insert", b"merge") {
            WRITES | AFTER_INSERT
        } else if one_of!(word, b"update", b"delete", b"execute") {
            WRITES
        } else if one_of!(word, b"table") {
            HAS_FROM | AFTER_FROM
        } else if one_of!(word, b"select", b"with", b"values") {
            0
        } else if one_of!(word, b"set") && !self.has(IN_STATEMENT) {
            EXEMPT | IS_SET
        } else if !self.has(IN_STATEMENT) {
            EXEMPT
        } else {
            self.of_inner_word(word)
        };
        let is_another_statement = self.has(HAS_WORD) && !self.has(IN_STATEMENT);
        clues | HAS_WORD | IN_STATEMENT | if is_another_statement { WRITES } else { 0 }
    }

    fn of_inner_word(self, word: Hash) -> u32 {
        if one_of!(word, b"from", b"join") {
            HAS_FROM | AFTER_FROM
        } else if one_of!(word, b"nextval", b"setval", b"pg_notify") {
            WRITES
        } else if one_of!(word, b"information_schema") {
            CATALOG
        } else if one_of!(word, b"into") && !self.has(AFTER_INSERT)
            || one_of!(word, b"set_config", b"pg_advisory_unlock")
            || one_of!(word, b"pg_advisory_unlock_all", b"pg_advisory_unlock_shared")
        {
            EXEMPT
        } else if one_of!(word, b"version", b"current_setting", b"current_schema")
            || one_of!(word, b"current_database", b"pg_is_in_recovery", b"pg_backend_pid")
            || one_of!(word, b"pg_cancel_backend", b"pg_terminate_backend")
        {
            ASKS_SYSTEM
        } else {
            0
        }
    }

    pub fn kind(self) -> Kind {
        if self.has(EXEMPT) || !self.has(WRITES | HAS_FROM | HAS_CALL) {
            Kind::Exempt
        } else if self.has(WRITES) {
            Kind::Write
        } else if self.has(CATALOG) || self.has(ASKS_SYSTEM) && !self.has(HAS_FROM) {
            Kind::Catalog
        } else {
            Kind::Read
        }
    }
}
