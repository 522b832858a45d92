use proptest::prelude::*;

use super::*;

fn read(sql: &str) -> Statement {
    Statement::read(sql.as_bytes())
}

#[test]
fn values_comments_spacing_and_the_lengths_of_lists_make_no_difference() {
    let families: [&[&str]; 6] = [
        &[
            "select * from t where a = ? and b in (?)",
            "SELECT * FROM t WHERE a=$1 AND b IN ($2,$3, $4);",
            "/* a /* nested */ one */ select *\n from t -- why\n where a = -1.5e-3 and b in (-1, -2)",
            "select * from t where a = E'it\\'s' and b in ($x$ $ $y$ $x$, $$$$, 'a''b', null)",
            "select * from t where a = true and b in ($1::int, $2::int) /*route='x'*/",
        ],
        &["insert into t values (?)", "insert into t values (1, 'a'), (2, NULL), (.5, x'ff')"],
        &["select a - ? from t", "select a-1 from t", "select a - $1 from t"],
        &["select a from t where b is null"],
        &["select a from t where b is true"],
        &["select \"A \"\" b\", t1.c$2 from t1"],
    ];
    let mut ids = Vec::new();
    for family in families {
        let first = read(&family[0].replace('?', "0"));
        assert_eq!(first.text, family[0]);
        for sql in &family[1..] {
            assert_eq!(read(sql).id, first.id, "{sql}: {}", read(sql).text);
        }
        assert!(!ids.contains(&first.id), "{}", first.text);
        ids.push(first.id);
    }
    assert_eq!(read("select f(-1), a = -2, (-3, -4)").text, "select f(?), a = ?, (?)");
}

#[test]
fn long_statements_that_differ_near_their_end_are_told_apart() {
    let columns: String = (0..900).map(|n| format!("\"t\".\"column_{n}\", ")).collect();
    let [a, b] =
        ["a", "b"].map(|name| read(&format!("select {columns} x from t where {name} = 1")));
    assert_ne!(a.id, b.id);
    assert!(a.text.len() < 2100 && a.text.ends_with("where a = ?"), "{}", a.text);
    assert_eq!(a.kind, Kind::Read);
}

#[test]
fn a_statement_beyond_the_longest_is_never_taken_for_a_read() {
    let cut = read(&format!("select * from t where a = '{}'", "secret ".repeat(MAX_LENGTH)));
    assert_eq!((&*cut.text, cut.kind), ("select * from t where a = …", Kind::Write));
}

#[test]
fn each_statement_has_its_kind() {
    let exempt = "|;|-- ping|select 1|SELECT 'x' AS y;|BEGIN|commit|rollback to s|savepoint s|set a = 1\
        |discard all|create index on t (a)|vacuum|copy (select * from t) to stdout|call p()\
        |do $$ select 1 $$|explain select * from t|select * from t; commit|begin; select * from t\
        |select set_config('a', 'b', false)|select pg_advisory_unlock_all()|select * into u from t\
        |START_REPLICATION 0/0|prepare p as select * from t|fetch 10 from c|create table t ()";
    let catalog = "select * from pg_stat_activity|select version()|select pg_is_in_recovery()\
        |select 1 from x join pg_catalog.pg_class c on true|select * from information_schema.tables";
    let reads = "select * from t|(select a from t) union select 1|select f(1)|table t|select pg_sleep(1)\
        |with x as (select 1) select * from x;|select \"update\", 'delete' from t -- insert\
        |select version from t|select pg_column_size(a) from t";
    let writes = "insert into t values (1)|update t set a = 1|delete from t|execute p|select nextval('s')\
        |merge into t using u on true|with x as (delete from t returning *) select * from x\
        |select * from t for update|select * from t; select * from u";
    for (kind, all) in [
        (Kind::Exempt, exempt),
        (Kind::Catalog, catalog),
        (Kind::Read, reads),
        (Kind::Write, writes),
    ] {
        for sql in all.split('|') {
            assert_eq!(read(sql).kind, kind, "{sql}");
        }
    }
}

#[test]
fn tags_are_decoded() {
    let tags = read("select 1 /* action='a b',route='%2Fex%2cport' */").tags;
    assert_eq!(tags, [Hash::of(b"action=a b"), Hash::of(b"route=/ex,port")]);
    assert_eq!(read("select '/*route=''x''*/'").tags, []);
}

#[test]
fn where_a_string_may_end_elsewhere_the_text_stops() {
    for sql in [
        r"select 'a\' secret', 1",
        "select E'a'\n'b\\' secret'",
        "select 'O'secret secret'",
        "set application_name = secret",
        "select 1; set a to secret",
    ] {
        let text = read(sql).text;
        assert!(!text.contains("secret") && text.ends_with('…'), "{text}");
    }
    assert_eq!(read(r"select * from t where a like $1 escape '\' and b").kind, Kind::Read);
}

/// A value or a comment, with the word `secret` among whatever might end it early.
fn hiding_place() -> impl Strategy<Value = String> {
    let pieces =
        ["secret", "'", "\\", "\"", "$", "$$", "$b$", "/*", "*/", "--", "\n", " ", ";", "é"];
    let body = proptest::collection::vec(proptest::sample::select(pieces.to_vec()), 0..12);
    (body, 0..7).prop_map(|(body, form)| {
        let body = body.concat();
        match form {
            0 => format!("'{}'", body.replace('\'', "''")),
            1 => format!("E'{}'", body.replace('\\', "\\\\").replace('\'', "\\'")),
            2 => format!("'{}'", body.replace('\\', "\\\\").replace('\'', "\\'")),
            3 => format!("$a${body}$a$"),
            4 => format!("/* /* {} */ secret */", body.replace(['*', '/'], "")),
            5 => format!("--{}\n", body.replace('\n', "")),
            _ => "-7357.7357e+7357".into(),
        }
    })
}

proptest! {
    #[test]
    fn no_value_shows_wherever_the_text_is_cut(
        places in proptest::collection::vec(hiding_place(), 1..5),
    ) {
        let sql = format!("select {} from t", places.join(" || "));
        for length in 0..=sql.len() {
            let text = Statement::read(&sql.as_bytes()[..length]).text;
            prop_assert!(!text.contains("sec") && !text.contains('7'), "{sql}: {text}");
        }
    }

    #[test]
    fn any_bytes_can_be_read(bytes: Vec<u8>) {
        prop_assert!(Statement::read(&bytes).text.len() <= 3 * bytes.len() + 4);
    }
}
