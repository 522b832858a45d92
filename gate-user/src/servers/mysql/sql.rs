//! MySQL's SQL. Its values and quotes are rewritten as PostgreSQL has them, so that one scanner
//! finds the shapes of both.

use gate_common::shape::{Kind, MAX_LENGTH, Statement};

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

/// Nothing is ever done to these statements, so all are [`Kind::Exempt`].
pub fn read(sql: &[u8]) -> Statement {
    let tokens = tokens(sql);
    let mut statement = Statement::read(&rewrite(&tokens));
    statement.text = statement.text.replace('"', "`");
    let is_cut = sql.len() >= MAX_LENGTH;
    if is_cut && !statement.text.ends_with('…') {
        statement.text.push_str(" …");
    }
    Statement { kind: Kind::Exempt, ..statement }
}

fn tokens(mut sql: &[u8]) -> Vec<Token<'_>> {
    Vec::from_iter(std::iter::from_fn(|| {
        let (token, length) = next_token(sql)?;
        sql = &sql[length.min(sql.len())..];
        Some(token)
    }))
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

/// The server runs what is in such a comment.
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

#[cfg(test)]
mod tests {
    use gate_common::shape::Hash;
    use proptest::prelude::*;

    use super::*;

    fn parse(sql: &str) -> Statement {
        read(sql.as_bytes())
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
    fn a_statement_that_was_cut_short_says_so() {
        let long = parse(&format!("select * from t where a = '{}", "x".repeat(MAX_LENGTH)));
        assert_eq!(long.text, "select * from t where a = ? …");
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
                let text = read(&sql.as_bytes()[..length]).text;
                prop_assert!(!text.contains("sec") && !text.contains('7'), "{sql}: {text}");
            }
        }

        #[test]
        fn any_bytes_can_be_read(bytes: Vec<u8>) {
            prop_assert!(read(&bytes).text.len() <= 3 * bytes.len() + 4);
        }
    }
}
