//! What all protocols have in common: connect, ask and leave.

use std::{io, net::SocketAddr};

use tokio::{io::BufReader, net::TcpStream};

use super::{
    Refusal, http, mysql,
    postgres::{self, Request, ServerError},
    redis, tcp,
};

#[derive(Clone, Debug)]
pub enum Destination {
    Postgres(postgres::Target),
    Mysql(mysql::Target),
    Redis(SocketAddr),
    Http(SocketAddr),
    Tcp(SocketAddr),
}

impl From<postgres::Target> for Destination {
    fn from(target: postgres::Target) -> Self {
        Self::Postgres(target)
    }
}

pub enum Link {
    Postgres(postgres::Connection),
    Mysql(mysql::Connection),
    Redis(BufReader<TcpStream>),
    Http(TcpStream),
    Tcp(TcpStream),
}

impl Link {
    /// In a protocol with no login, a [`Refusal`] may come only with the first question.
    pub async fn open(destination: &Destination) -> io::Result<Self> {
        Ok(match destination {
            Destination::Postgres(target) => {
                let login = postgres::Connection::open(target).await;
                Self::Postgres(login.map_err(|error| match ServerError::inside(&error) {
                    Some(said) if said.is_refusal() => Refusal::error(said.to_string()),
                    // A gate with no CPU time for a handshake can only refuse by a reset.
                    None if target.tls.is_some() => Refusal::if_reset(error),
                    _ => error,
                })?)
            }
            Destination::Mysql(target) => Self::Mysql(mysql::Connection::open(target).await?),
            Destination::Redis(server) => Self::Redis(BufReader::new(tcp::dial(*server).await?)),
            Destination::Http(server) => Self::Http(tcp::dial(*server).await?),
            Destination::Tcp(server) => {
                Self::Tcp(tcp::dial(*server).await.map_err(Refusal::if_reset)?)
            }
        })
    }

    /// Sends SQL, a Redis command, a GET for a path, or a line. Returns the rows of the answer.
    pub async fn ask(&mut self, query: &str) -> io::Result<Vec<String>> {
        match self {
            Self::Postgres(connection) => connection.ask(Request::Simple(query)).await,
            Self::Mysql(connection) => connection.ask(query).await,
            Self::Redis(stream) => redis::ask(stream, query).await,
            Self::Http(stream) => Ok(vec![http::get(stream, query).await?]),
            Self::Tcp(stream) => Ok(vec![tcp::ask(stream, query).await?]),
        }
    }

    pub async fn close(self) -> io::Result<()> {
        match self {
            Self::Postgres(connection) => connection.close().await,
            Self::Mysql(connection) => connection.close().await,
            Self::Redis(_) | Self::Http(_) | Self::Tcp(_) => Ok(()),
        }
    }

    /// A whole connection for one query.
    pub async fn visit(destination: &Destination, query: &str) -> io::Result<Vec<String>> {
        let mut link = Self::open(destination).await?;
        let rows = link.ask(query).await?;
        link.close().await?;
        Ok(rows)
    }
}
