//! The account that the daemon logs in with, from a client's option file.

use std::{fs, path::Path};

use anyhow::{Context, Result};

/// It has no `Debug`, so that the password cannot reach a log.
pub struct Account {
    pub user: String,
    pub password: String,
}

impl Account {
    /// Without a file it is `root`, whom Debian's and Ubuntu's servers know by the socket's peer.
    pub fn read(option_file: Option<&Path>) -> Result<Self> {
        let options = option_file.map(|path| {
            fs::read_to_string(path).with_context(|| format!("{} cannot be read", path.display()))
        });
        Ok(Self::from_options(&options.transpose()?.unwrap_or_default()))
    }

    fn from_options(options: &str) -> Self {
        let mut account = Self { user: "root".into(), password: String::new() };
        let mut is_for_clients = false;
        for line in options.trim_start_matches('\u{feff}').lines().map(str::trim) {
            if line.starts_with('[') {
                is_for_clients = line.to_ascii_lowercase().starts_with("[client]");
            }
            match line.split_once('=').map(|(key, value)| (key.trim_end(), value)) {
                Some(("user", user)) if is_for_clients => account.user = unquote(user),
                Some(("password", word)) if is_for_clients => account.password = unquote(word),
                _ => {}
            }
        }
        account
    }
}

/// A value as the servers' own clients read it: without its comment, quotes and escapes.
fn unquote(value: &str) -> String {
    let mut chars = value.trim().chars().peekable();
    let quote = chars.next_if(|it| matches!(it, '"' | '\''));
    let (mut plain, mut length) = (String::new(), 0);
    while let Some(char) = chars.next().filter(|&it| it != quote.unwrap_or('#')) {
        let escaped = |next: &char| matches!(next, '\\' | '"' | '\'' | 's' | 't');
        plain.push(match (char == '\\').then(|| chars.next_if(escaped)).flatten() {
            Some('s') => ' ',
            Some('t') => '\t',
            other => other.unwrap_or(char),
        });
        if quote.is_some() || !char.is_whitespace() {
            length = plain.len();
        }
    }
    plain.truncate(length);
    plain
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_clients_group_of_an_option_file_counts() {
        for (options, user, password) in [
            ("", "root", ""),
            ("\u{feff}[Client]\r\nuser=gate\r\n", "gate", ""),
            ("[mysqld]\nuser = mysql\n[client]\npassword=a=b # why\n#user=c", "root", "a=b"),
            ("[client]\n user = 'gate'\npassword = \"a#b\"\n[mysql]\nuser=c", "gate", "a#b"),
            ("[client]\npassword = \"a\\\"b \" # the \"old\" one", "root", "a\"b "),
            ("[client]\npassword = a\\\\b\\c\\s", "root", "a\\b\\c "),
        ] {
            let account = Account::from_options(options);
            assert_eq!((&*account.user, &*account.password), (user, password));
        }
    }
}
