//! MySQL's SQL. Its values and quotes are rewritten as PostgreSQL has them, so that one scanner
//! finds the shapes of both.
//!
//! The tokens must be the server's own, or a value would show or a dump be killed. `sqlparser`'s
//! are not: it takes `0b101` and some comments for names, and drops the marks of `/*! … */`.

use gate_common::shape::{Kind, MAX_LENGTH, Statement};

/// What may stand before a `(` in a read: keywords, types and built-in functions with no effects.
/// Any other name may be a stored function, which may write. `BENCHMARK` and `SLEEP` are left out
/// because they may answer a kill with a result, and no error.
const HARMLESS: &str = include_str!("harmless.txt");
/// MariaDB makes a subquery of a list that is this long.
const MAX_VALUES: usize = 1000;
/// Words by which a read has effects, or takes locks in order to write.
const EFFECTS: &str = "into update delete insert replace nextval procedure";
const CATALOGS: &str = "information_schema performance_schema mysql sys";

const VALUE: &[u8] = b"''";
/// A value after which the scanner shows no more text. Where a string with a backslash before a
/// quote ends depends on the session's `sql_mode` and character set.
const DOUBTFUL_VALUE: &[u8] = br"'\'";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Token<'s> {
    Space,
    /// Without its ends.
    Comment(&'s [u8]),
    Value {
        is_doubtful: bool,
    },
    Word(&'s [u8]),
    /// Without its backticks.
    Name(&'s [u8]),
    Sign(u8),
}

/// Only a read can be stopped without harm once it has begun. Such a one comes with its tables and
/// views, if they can be told.
pub fn read(sql: &[u8]) -> (Statement, Option<Vec<Table<'_>>>) {
    let tokens = tokens(sql);
    let mut statement = Statement::read(&rewrite(&tokens));
    statement.text = statement.text.replace('"', "`");
    let is_cut = sql.len() >= MAX_LENGTH;
    if is_cut && !statement.text.ends_with('…') {
        statement.text.push_str(" …");
    }
    let is_read = matches!(statement.kind, Kind::Read | Kind::Catalog)
        && !is_cut
        && only_reads(&tokens)
        && is_one_block(&tokens)
        && !reads_catalog(&tokens);
    (statement, is_read.then(|| tables(&tokens)).flatten())
}

/// A table's schema, if the statement names one, and its name.
pub type Table<'s> = (Option<&'s [u8]>, &'s [u8]);

/// Of a read that has one `SELECT`.
fn tables<'s>(tokens: &[Token<'s>]) -> Option<Vec<Table<'s>>> {
    use Token::{Name, Sign, Value, Word};
    let is = |token, words| matches!(token, Word(word) if is_among(word, words));
    let code = code(tokens);
    let (mut depth, mut is_in_from, mut tables) = (0, false, Vec::new());
    for at in code.iter().position(|&token| is(token, "select"))?..code.len() {
        let (before, token) = (code[at - 1], code[at]);
        depth += i32::from(token == Sign(b'(')) - i32::from(token == Sign(b')'));
        // After a dot a keyword is a name, and after FOR it is part of a hint.
        if depth != 0 || token != Sign(b',') && (before == Sign(b'.') || is(before, "for")) {
            continue;
        }
        is_in_from =
            is(token, "from") || is_in_from && !is(token, "where group having order limit");
        if is_in_from && (token == Sign(b',') || is(token, "from join straight_join")) {
            tables.push(match code[at + 1..] {
                [Word(schema) | Name(schema), Sign(b'.'), Word(name) | Name(name), ..] => {
                    (Some(schema), name)
                }
                // Under ANSI_QUOTES a string may be a name, and so may what begins with a digit.
                [_, Sign(b'.') | Value { .. }, ..] => return None,
                [Word(name) | Name(name), ..] => (None, name),
                _ => return None,
            });
        }
    }
    Some(tables)
}

fn tokens(mut sql: &[u8]) -> Vec<Token<'_>> {
    Vec::from_iter(std::iter::from_fn(|| {
        let (token, length) = next_token(sql)?;
        sql = &sql[length.min(sql.len())..];
        Some(token)
    }))
}

/// Without spaces and comments, but for two spaces at the start, so that each token ends a window of three.
fn code<'s>(tokens: &[Token<'s>]) -> Vec<Token<'s>> {
    let code = tokens.iter().filter(|token| !matches!(token, Token::Space | Token::Comment(_)));
    [Token::Space; 2].iter().chain(code).copied().collect()
}

/// With its length.
fn next_token(sql: &[u8]) -> Option<(Token<'_>, usize)> {
    let run = |goes_on: fn(u8) -> bool| sql.iter().take_while(|&&byte| goes_on(byte)).count();
    Some(match *sql {
        [] => return None,
        [0..=b' ', ..] => (Token::Space, 1),
        [b'#', ..] | [b'-', b'-'] | [b'-', b'-', 0..=b' ' | 0x7f, ..] => {
            (Token::Space, run(|byte| byte != b'\n'))
        }
        [b'/', b'*', ref rest @ ..] => {
            let length = rest.windows(2).position(|it| it == b"*/").unwrap_or(rest.len());
            (Token::Comment(&rest[..length]), length + 4)
        }
        [quote @ (b'\'' | b'"'), ..] => {
            let length = quoted_length(sql, true);
            let is_doubtful = sql[..length].windows(2).any(|it| it == [b'\\', quote])
                // As in 'O'Brien', from an application that does not escape its values.
                || sql.get(length).is_some_and(|&byte| is_in_word(byte));
            (Token::Value { is_doubtful }, length)
        }
        [b'`', ..] => {
            let length = quoted_length(sql, false);
            (Token::Name(sql[1..length].strip_suffix(b"`").unwrap_or_default()), length)
        }
        [b'?', ..] => (Token::Value { is_doubtful: false }, 1),
        [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => {
            let goes_on = |pair: &&[u8]| {
                is_in_word(pair[1]) || matches!(pair, [_, b'.'] | [b'e' | b'E', b'+' | b'-'])
            };
            (Token::Value { is_doubtful: false }, 1 + sql.windows(2).take_while(goes_on).count())
        }
        [byte, ..] if is_in_word(byte) => (Token::Word(&sql[..run(is_in_word)]), run(is_in_word)),
        [byte, ..] => (Token::Sign(byte), 1),
    })
}

fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | 0x80..)
}

/// Of what begins with a quote, up to the one that closes it or the end of the text.
fn quoted_length(sql: &[u8], has_escapes: bool) -> usize {
    let mut at = 1;
    while let Some(&byte) = sql.get(at) {
        let is_quote = byte == sql[0];
        if is_quote && sql.get(at + 1) != Some(&byte) {
            return at + 1;
        }
        at += if is_quote || has_escapes && byte == b'\\' { 2 } else { 1 };
    }
    sql.len()
}

/// The server runs what is in such a comment. A backup marks its reads with one.
fn is_executable(comment: &[u8]) -> bool {
    comment.starts_with(b"!") || comment.starts_with(b"M!")
}

fn rewrite(tokens: &[Token]) -> Vec<u8> {
    let mut sql = Vec::new();
    let without = |bytes: &[u8], banned: &[u8]| {
        Vec::from_iter(bytes.iter().map(|byte| if banned.contains(byte) { b' ' } else { *byte }))
    };
    for token in tokens {
        // Two tokens must not join into one that only PostgreSQL has.
        if matches!(
            (sql.last(), token),
            (Some(b'-'), Token::Sign(b'-'))
                | (Some(b'/'), Token::Sign(b'*'))
                | (Some(b'e' | b'E'), Token::Value { .. })
                | (Some(b'\''), Token::Value { .. } | Token::Word(_))
        ) {
            sql.push(b' ');
        }
        match *token {
            Token::Space => sql.push(b' '),
            // A string in it may hold what looks like its end.
            Token::Comment(text) if is_executable(text) && without(text, b"'\"") != text => {
                sql.extend([b" ", DOUBTFUL_VALUE].concat());
            }
            Token::Comment(text) => {
                sql.extend([b"/* ", &*without(text, b"*\0"), b" */"].concat());
            }
            Token::Value { is_doubtful } => {
                sql.extend(if is_doubtful { DOUBTFUL_VALUE } else { VALUE });
            }
            Token::Word(word) => sql.extend(word),
            Token::Name(name) => sql.extend([b"\"", &*without(name, b"\"\0"), b"\""].concat()),
            Token::Sign(byte) => sql.push(byte),
        }
    }
    sql
}

fn is_among(word: &[u8], list: &str) -> bool {
    list.split_ascii_whitespace().any(|it| it.as_bytes().eq_ignore_ascii_case(word))
}

fn only_reads(tokens: &[Token]) -> bool {
    use Token::{Comment, Name, Sign, Space, Word};
    let code = code(tokens);
    let first = code.iter().find(|token| !matches!(token, Space | Sign(b'(')));
    let has_effect = |last: &[Token]| match *last {
        [.., Sign(b';')] | [.., Sign(b':'), Sign(b'=')] => true,
        [Sign(b'.'), Word(_), Sign(b'(')] | [_, Name(_), Sign(b'(')] => true,
        [_, Word(name), Sign(b'(')] => !is_among(name, HARMLESS),
        [_, Word(next), Word(value)] if is_among(next, "next") && is_among(value, "value") => true,
        [.., Word(word)] => is_among(word, EFFECTS),
        _ => false,
    };
    matches!(first, Some(Word(word)) if is_among(word, "select"))
        && !code.windows(3).any(has_effect)
        && !tokens.iter().any(|token| matches!(token, Comment(text) if is_executable(text)))
}

/// An inner query may run while the outer one is planned, and a kill must not come then.
fn is_one_block(tokens: &[Token]) -> bool {
    let selects = tokens
        .iter()
        .filter(|it| matches!(it, Token::Word(word) if is_among(word, "select values table")));
    let values = tokens.iter().filter(|it| matches!(it, Token::Value { .. }));
    selects.count() == 1 && values.count() < MAX_VALUES
}

fn reads_catalog(tokens: &[Token]) -> bool {
    tokens.windows(2).any(|pair| match *pair {
        [Token::Word(schema) | Token::Name(schema), Token::Sign(b'.')] => {
            is_among(schema, CATALOGS)
        }
        _ => false,
    })
}

#[cfg(test)]
mod tests {
    use gate_common::shape::Hash;
    use proptest::prelude::*;

    use super::*;

    fn parse(sql: &str) -> Statement {
        read(sql.as_bytes()).0
    }

    #[test]
    fn text_and_prepared_forms_have_one_shape() {
        let prepared = parse("select `a b` from t1 where a = ? and b in (?)");
        assert_eq!(prepared.text, "select `a b` from t1 where a = ? and b in (?)");
        for sql in [
            "SELECT `a b` FROM t1 WHERE a=-1.5e-3 AND b IN (?,?, ?)",
            "select `a b` from t1 # why\n where a = \"x\" and b in ('a''b', x'ff', 0x1F) -- end",
            "/* a /* b */ select `a b` from t1 where a = 'it\\'s' and b in (.5, NULL)",
        ] {
            assert_eq!(parse(sql).id, prepared.id, "{sql}: {}", parse(sql).text);
        }
        assert_eq!(parse("select a--b, c//**/*d").text, "select a- -b, c/ *d");
        assert_eq!(parse("select 1 /*route='%2Fa'*/").tags, [Hash::of(b"route=/a")]);
    }

    #[test]
    fn only_what_surely_writes_nothing_is_a_read() {
        let reads = "select * from t|(select a from t)\
            |select count(*) from t join u using (a) where a in (1) -- update, select\
            |select `update`, 'into', next, cast(a as decimal(3, 1)) from t use index (i)";
        let risky = "select * from information_schema.processlist|select sleep(1)\
            |select * from `performance_schema`.threads|select (select a from t)\
            |select * from t where not exists (select 1)|select a from t union select 1\
            |select * from t join (select a from u group by a) d using (a)\
            |select * from t join (u, v) using (a)\
            |select * from (values (1)) d|with x as (select 1) select * from x";
        let others = "|select 1|select @@version|begin|show status|call p()|kill query id 1|do f()\
            |insert into t select * from u|update t set a = 1|replace t select * from u\
            |select f(a) from t|select d.count (a) from t|select `count`(a) from t\
            |select get_lock('a', 1)|select benchmark(9, 1)|select last_insert_id(a) from t\
            |select next value for s from t|select s.nextval from t|select @a := a from t\
            |select * from t for update|select a into @a from t|select * from t into outfile 'f'\
            |select * from t; select 1|select /*!40001 SQL_NO_CACHE */ * from t\
            |with x as (select 1) delete from t|analyze select * from t|set @a = (select a from t)";
        for (is_read, all) in [(true, reads), (false, risky), (false, others)] {
            for sql in all.split('|') {
                assert_eq!(read(sql.as_bytes()).1.is_some(), is_read, "{sql}");
            }
        }
        let long = format!("select * from t where a = '{}", "x".repeat(MAX_LENGTH));
        let (long, tables) = read(long.as_bytes());
        assert_eq!((&*long.text, tables), ("select * from t where a = ? …", None));
    }

    #[test]
    fn every_table_is_listed_or_none_is() {
        let show = |(schema, name): Table| {
            format!("{}/{}", schema.unwrap_or_default().escape_ascii(), name.escape_ascii())
        };
        for (sql, expected) in [
            ("select a, extract(day from b) from `s`.t, u group by a, b", Some("s/t /u")),
            ("select * from t join u on (t.a = u.a) and t.order, v where a", Some("/t /u /v")),
            ("(select * from t use index for order by (i, j) straight_join u)", Some("/t /u")),
            ("select * from t join \"v\"", None),
            ("select * from t join (u, v)", None),
            ("select * from s.1st", None),
        ] {
            let listed =
                tables(&tokens(sql.as_bytes())).map(|it| Vec::from_iter(it.into_iter().map(show)));
            assert_eq!(listed.map(|it| it.join(" ")).as_deref(), expected, "{sql}");
        }
    }

    /// A value or a comment, with the word `secret` among whatever might end it early.
    fn hiding_place() -> impl Strategy<Value = String> {
        let pieces =
            ["secret", "'", "\\", "\"", "`", "$$", "/*", "*/", "-- ", "#", "\n", "\0", "é"];
        let body = proptest::collection::vec(proptest::sample::select(pieces.to_vec()), 0..12);
        (body, 0..8).prop_map(|(body, form)| {
            let body = body.concat();
            let escaped = body.replace('\\', "\\\\").replace('\'', "\\'").replace('"', "\\\"");
            match form {
                0 => format!("'{escaped}'"),
                1 => format!("\"{escaped}\""),
                // Under NO_BACKSLASH_ESCAPES.
                2 => format!("'{}'", body.replace('\'', "''")),
                3 => format!("/* {} */", body.replace('/', "")),
                4 => format!("/*!50000 '{escaped}' */"),
                5 => format!("#{}\n", body.replace('\n', "")),
                6 => format!("-- {}\n", body.replace('\n', "")),
                _ => "-7357.7357e+7357".into(),
            }
        })
    }

    proptest! {
        #[test]
        fn no_value_shows_wherever_the_text_is_cut(
            places in proptest::collection::vec(hiding_place(), 1..5),
        ) {
            let sql = format!("select {} from t", places.join(" like "));
            for length in 0..=sql.len() {
                let text = read(&sql.as_bytes()[..length]).0.text;
                prop_assert!(!text.contains("sec") && !text.contains('7'), "{sql}: {text}");
            }
        }

        #[test]
        fn any_bytes_can_be_read(bytes: Vec<u8>) {
            prop_assert!(read(&bytes).0.text.len() <= 3 * bytes.len() + 4);
        }
    }
}
