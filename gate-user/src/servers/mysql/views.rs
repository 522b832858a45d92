//! Tells MariaDB's views from its tables, by their files. A view can hide a subquery or a stored
//! function, and a read with either must not be killed.

use std::{
    collections::HashMap,
    fs::File,
    io::{ErrorKind, Read},
    path::PathBuf,
    time::{Duration, Instant},
};

/// A table may be replaced by a view, so nothing is remembered for longer.
const MEMORY: Duration = Duration::from_secs(1);
const VIEW: &[u8; 9] = b"TYPE=VIEW";

pub struct Views {
    /// The server's data directory.
    data: PathBuf,
    known: HashMap<PathBuf, bool>,
    since: Instant,
}

impl Views {
    pub fn new(data: PathBuf) -> Self {
        Self { data, known: HashMap::new(), since: Instant::now() }
    }

    /// True also if that cannot be told.
    pub fn may_have(&mut self, schema: &[u8], name: &[u8]) -> bool {
        if schema.is_empty() {
            return false;
        }
        if self.since.elapsed() > MEMORY {
            (self.known, self.since) = (HashMap::new(), Instant::now());
        }
        let Some((schema, name)) = file_name(schema).zip(file_name(name)) else { return true };
        let file = format!("{schema}/{name}.frm");
        // The server may keep all names in lower case.
        [file.to_lowercase(), file].into_iter().any(|file| {
            *self.known.entry(self.data.join(file)).or_insert_with_key(|path| {
                let mut start = [0; VIEW.len()];
                match File::open(path).and_then(|mut file| file.read_exact(&mut start)) {
                    Ok(()) => start == *VIEW,
                    Err(error) => {
                        error.kind() != ErrorKind::NotFound || !self.data.join("mysql").is_dir()
                    }
                }
            })
        })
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
        let may_have =
            |name: &str| Views::new(data.path().into()).may_have(b"my-app", name.as_bytes());
        assert!(may_have("column"), "this is no data directory");
        fs::create_dir(data.path().join("mysql"))?;
        fs::create_dir(data.path().join("my@002dapp"))?;
        fs::write(data.path().join("my@002dapp/totals.frm"), "TYPE=VIEW\nquery=")?;
        fs::write(data.path().join("my@002dapp/orders.frm"), [0xfe; 64])?;
        let names = ["totals", "Totals", "größe", "orders", "column", "../totals"];
        assert_eq!(names.map(may_have), [true, true, true, false, false, false]);
        Ok(())
    }
}
