//! The title of one of PostgreSQL's processes, as `ps` shows it.

use std::net::IpAddr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Title<'t> {
    Own,
    Worker { leader: u32 },
    Backend(Session<'t>),
}

/// A user's name with a space in it is cut there, and the rest is taken for the database's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Session<'t> {
    pub user: &'t str,
    pub database: &'t str,
    /// None on a Unix socket, and where the server shows host names.
    pub address: Option<IpAddr>,
    /// A command's tag, `idle` or the like, and `waiting` while it waits for a lock.
    pub activity: &'t str,
}

impl<'t> Title<'t> {
    /// None for a process that has not set its title yet, and still has the postmaster's.
    pub fn parse(title: &'t str) -> Option<Self> {
        let rest = title.strip_prefix("postgres: ")?.trim_end();
        // From the end, since a user or a database may be named like a host.
        let host = rest.split(' ').rfind(|word| is_host(word));
        let (who, activity) = host.and_then(|host| rest.rsplit_once(host)).unwrap_or((rest, ""));
        // The cluster's name comes first, if it has one. Two more words follow it in a client's title.
        let who = who.trim_end();
        let unnamed = who.split_once(": ").map(|(_, who)| who);
        let who = unnamed.filter(|it| host.is_none() || it.contains(' ')).unwrap_or(who);
        if let Some(leader) = who.strip_prefix("parallel worker for PID ") {
            return Some(Self::Worker { leader: leader.parse().ok()? });
        }
        Some(match (host, who.split_once(' ')) {
            (Some(host), Some((user, database))) if user != "walsender" => {
                let address = host.split(['(', '%']).next().and_then(|ip| ip.parse().ok());
                Self::Backend(Session { user, database, address, activity: activity.trim_start() })
            }
            _ => Self::Own,
        })
    }

    /// Of the server's own processes, only a WAL sender has.
    pub fn has_client(title: &str) -> bool {
        title.split(' ').any(is_host)
    }
}

fn is_host(word: &str) -> bool {
    let port = word.strip_suffix(')').and_then(|word| word.rsplit_once('('));
    word == "[local]" || port.is_some_and(|(_, port)| port.parse::<u16>().is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backend_is_read_with_or_without_a_clusters_name() {
        for (title, address, activity) in [
            (
                "postgres: app shop 10.0.0.2(4711) SELECT waiting   ",
                Some("10.0.0.2"),
                "SELECT waiting",
            ),
            ("postgres: 15/main: app shop fe80::1%eth0(1) idle", Some("fe80::1"), "idle"),
            ("postgres: my db: app shop [local] ", None, ""),
            (
                "postgres: app shop web-1.example(80) idle in transaction",
                None,
                "idle in transaction",
            ),
        ] {
            let address = address.map(|ip| ip.parse().unwrap());
            let session = Session { user: "app", database: "shop", address, activity };
            assert_eq!(Title::parse(title), Some(Title::Backend(session)), "{title}");
        }
    }

    #[test]
    fn a_database_may_be_named_like_a_host_or_a_cluster() {
        for database in ["shop(2)", "shop: old"] {
            let session = Session { user: "app", database, address: None, activity: "idle" };
            let title = format!("postgres: app {database} [local] idle");
            assert_eq!(Title::parse(&title), Some(Title::Backend(session)));
        }
    }

    #[test]
    fn the_servers_own_processes_are_told_from_workers_and_from_the_unborn() {
        for own in [
            "checkpointer ",
            "15/main: walwriter",
            "autovacuum worker shop",
            "walsender replicator 10.0.0.3(5) streaming 0/3000148",
            "startup recovering 000000010000000000000003",
        ] {
            assert_eq!(Title::parse(&format!("postgres: {own}")), Some(Title::Own), "{own}");
        }
        let worker = Title::parse("postgres: 15/main: parallel worker for PID 42 ");
        assert_eq!(worker, Some(Title::Worker { leader: 42 }));
        assert_eq!(Title::parse("/usr/lib/postgresql/15/bin/postgres"), None);
    }
}
