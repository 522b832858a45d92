//! Tells a server's views from its tables, by their files. A view can hide a subquery or a stored
//! function, and a read with either must not be killed.

use std::{
    collections::HashMap,
    fs::File,
    io::{ErrorKind, Read},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

/// A table may be replaced by a view, so nothing is remembered for longer.
const MEMORY: Duration = Duration::from_secs(1);
const VIEW: &[u8; 9] = b"TYPE=VIEW";

/// The file that tells what a name is.
#[derive(Clone, Copy)]
pub enum Files {
    /// MariaDB has one for each view, and for each table but those of its sequence engine.
    Frm,
    /// MySQL has none for a view, and one for each table that has a tablespace of its own.
    Ibd,
}

pub struct Views {
    /// The server's data directory.
    data: PathBuf,
    files: Files,
    known: HashMap<String, bool>,
    since: Instant,
}

impl Views {
    pub fn new(data: PathBuf, files: Files) -> Self {
        Self { data, files, known: HashMap::new(), since: Instant::now() }
    }

    /// False also if that cannot be told.
    pub fn is_table(&mut self, schema: &[u8], name: &[u8]) -> bool {
        if self.since.elapsed() > MEMORY {
            (self.known, self.since) = (HashMap::new(), Instant::now());
        }
        let Some((schema, name)) = file_name(schema).zip(file_name(name)) else { return false };
        let data = &self.data;
        *self.known.entry(format!("{schema}/{name}")).or_insert_with_key(|file| match self.files {
            _ if schema.is_empty() => false,
            Files::Ibd => data.join(format!("{file}.ibd")).exists(),
            // The server may keep all names in lower case.
            Files::Frm => [file, &file.to_lowercase()].iter().all(|file| is_no_view(data, file)),
        })
    }
}

fn is_no_view(data: &Path, file: &str) -> bool {
    let mut start = [0; VIEW.len()];
    match File::open(data.join(format!("{file}.frm"))).and_then(|mut it| it.read_exact(&mut start))
    {
        Ok(()) => start != *VIEW,
        Err(error) => error.kind() == ErrorKind::NotFound && data.join("mysql").is_dir(),
    }
}

/// As the server spells it on disk. Letters beyond ASCII take a table that only the server has.
fn file_name(name: &[u8]) -> Option<String> {
    let spell = |&byte: &u8| match byte {
        b'_' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => Some(char::from(byte).to_string()),
        _ => byte.is_ascii().then(|| format!("@{byte:04x}")),
    };
    name.iter().map(spell).collect()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_a_table_or_a_name_without_a_file_is_surely_no_view() -> anyhow::Result<()> {
        let data = tempfile::tempdir()?;
        let is_table = |files, name: &str| {
            Views::new(data.path().into(), files).is_table(b"my-app", name.as_bytes())
        };
        assert!(!is_table(Files::Frm, "seq_1_to_9"), "this is no data directory");
        fs::create_dir(data.path().join("mysql"))?;
        fs::create_dir(data.path().join("my@002dapp"))?;
        fs::write(data.path().join("my@002dapp/totals.frm"), "TYPE=VIEW\nquery=")?;
        fs::write(data.path().join("my@002dapp/orders.frm"), [0xfe; 64])?;
        fs::write(data.path().join("my@002dapp/orders.ibd"), "")?;
        let names = ["totals", "Totals", "größe", "orders", "seq_1_to_9"];
        assert_eq!(names.map(|it| is_table(Files::Frm, it)), [false, false, false, true, true]);
        assert_eq!(names.map(|it| is_table(Files::Ibd, it)), [false, false, false, true, false]);
        Ok(())
    }
}
