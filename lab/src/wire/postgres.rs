//! A client's side of PostgreSQL's protocol, with sending and receiving kept apart.

use std::{
    collections::HashMap, error::Error, fmt, io, net::SocketAddr, path::PathBuf, time::Duration,
};

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use postgres_protocol::{
    IsNull,
    authentication::sasl::SCRAM_SHA_256,
    message::{
        backend::{DataRowBody, ErrorResponseBody, Message},
        frontend,
    },
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};

use super::{
    scram::{Exchange, Password},
    tcp, text,
    tls::{Stream, Tls},
};

#[derive(Clone, Debug)]
pub struct Target {
    pub address: SocketAddr,
    /// If given, this is used in place of `address`, and without TLS.
    pub unix_socket: Option<PathBuf>,
    pub user: String,
    pub database: String,
    pub password: Option<Password>,
    /// With this, a server that declines TLS is an error.
    pub tls: Option<Tls>,
}

/// What a client can send once it has logged in.
#[derive(Clone, Copy)]
pub enum Request<'a> {
    Simple(&'a str),
    /// Parse, Bind, Execute and Sync.
    Extended(&'a str),
    /// Parse and Sync.
    Prepare {
        name: &'a str,
        sql: &'a str,
    },
    /// Bind, Execute and Sync.
    Execute {
        name: &'a str,
        values: &'a [String],
    },
    CopyData(&'a str),
    CopyDone,
}

impl Request<'_> {
    pub fn encode(self) -> io::Result<BytesMut> {
        let mut out = BytesMut::new();
        match self {
            Self::Simple(sql) => frontend::query(sql, &mut out)?,
            Self::Extended(sql) => {
                frontend::parse("", sql, [], &mut out)?;
                out.extend(Self::Execute { name: "", values: &[] }.encode()?);
            }
            Self::Prepare { name, sql } => {
                frontend::parse(name, sql, [], &mut out)?;
                frontend::sync(&mut out);
            }
            Self::Execute { name, values } => {
                let as_text = |value: &String, out: &mut BytesMut| {
                    out.extend_from_slice(value.as_bytes());
                    Ok(IsNull::No)
                };
                frontend::bind("", name, [], values, as_text, [], &mut out)
                    .map_err(|_| io::Error::other("cannot encode a Bind"))?;
                frontend::execute("", 0, &mut out)?;
                frontend::sync(&mut out);
            }
            Self::CopyData(text) => frontend::CopyData::new(text.as_bytes())?.write(&mut out),
            Self::CopyDone => frontend::copy_done(&mut out),
        }
        Ok(out)
    }
}

/// An ErrorResponse. It travels inside an [`io::Error`].
#[derive(Debug, Default)]
pub struct ServerError {
    pub severity: String,
    pub code: String,
    pub message: String,
}

impl ServerError {
    pub fn inside(error: &io::Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }

    /// "Too many connections", from the gate or from the server itself, or the gate's on a standby.
    pub fn is_refusal(&self) -> bool {
        self.code == "53300" || (self.code == "57P03" && self.message.starts_with("dbweir"))
    }

    /// The statement was cancelled, or refused by the gate. The session lives on.
    pub fn is_cancel(&self) -> bool {
        self.code == "57014"
    }

    pub fn ends_session(&self) -> bool {
        self.severity != "ERROR"
    }

    fn parse(body: &ErrorResponseBody) -> io::Result<Self> {
        let mut error = Self::default();
        let mut fields = body.fields();
        while let Some(field) = fields.next()? {
            match field.type_() {
                b'S' => error.severity = text(field.value_bytes()),
                b'C' => error.code = text(field.value_bytes()),
                b'M' => error.message = text(field.value_bytes()),
                _ => {}
            }
        }
        Ok(error)
    }
}

impl fmt::Display for ServerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}: {}", self.severity, self.code, self.message)
    }
}

impl Error for ServerError {}

pub struct Connection {
    target: Target,
    stream: Box<dyn Stream>,
    /// The name of each statement that has been prepared, by its text.
    prepared: HashMap<String, String>,
    inbox: BytesMut,
    cancel_request: BytesMut,
    /// The payloads of the notifications that have come so far.
    pub notifications: Vec<String>,
}

impl Connection {
    pub async fn open(target: &Target) -> io::Result<Self> {
        let mut connection = Self {
            target: target.clone(),
            stream: dial(target).await?,
            prepared: HashMap::new(),
            inbox: BytesMut::new(),
            cancel_request: BytesMut::new(),
            notifications: Vec::new(),
        };
        let mut startup = BytesMut::new();
        let names = [("user", &*target.user), ("database", &*target.database)];
        frontend::startup_message(names, &mut startup)?;
        connection.send(&startup).await?;
        connection.authenticate(target.password.as_ref()).await?;
        connection.reply().await?;
        Ok(connection)
    }

    async fn authenticate(&mut self, password: Option<&Password>) -> io::Result<()> {
        let exchange = Exchange::new();
        loop {
            let mut out = BytesMut::new();
            match (self.message().await?, password) {
                (Message::AuthenticationOk, _) => return Ok(()),
                (Message::ErrorResponse(body), _) => {
                    return Err(io::Error::other(ServerError::parse(&body)?));
                }
                (_, None) => return Err(io::Error::other("the server wants a password")),
                (Message::AuthenticationSasl(_), _) => {
                    let greeting = exchange.greeting();
                    frontend::sasl_initial_response(SCRAM_SHA_256, greeting.as_bytes(), &mut out)?;
                }
                (Message::AuthenticationSaslContinue(challenge), Some(password)) => {
                    let answer = exchange.answer(&text(challenge.data()), password)?;
                    frontend::sasl_response(answer.as_bytes(), &mut out)?;
                }
                (Message::AuthenticationSaslFinal(_), _) => continue,
                _ => return Err(io::Error::other("only trust and SCRAM are spoken")),
            }
            self.send(&out).await?;
        }
    }

    pub async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.write_all(bytes).await?;
        self.stream.flush().await
    }

    /// Reads until it is the client's turn, and returns the rows, with `|` between columns.
    pub async fn reply(&mut self) -> io::Result<Vec<String>> {
        let mut rows = Vec::new();
        let mut failure = None;
        loop {
            match self.message().await? {
                Message::ReadyForQuery(_) | Message::CopyInResponse(_) => {
                    return failure.map_or(Ok(rows), |error| Err(io::Error::other(error)));
                }
                Message::DataRow(row) => rows.push(columns(&row)?),
                Message::CopyData(row) => rows.push(text(row.data())),
                Message::NotificationResponse(it) => self.notifications.push(it.message()?.into()),
                Message::BackendKeyData(key) => {
                    frontend::cancel_request(
                        key.process_id(),
                        key.secret_key(),
                        &mut self.cancel_request,
                    );
                }
                Message::ErrorResponse(body) => match ServerError::parse(&body)? {
                    fatal if fatal.ends_session() => return Err(io::Error::other(fatal)),
                    error => failure = Some(error),
                },
                _ => {}
            }
        }
    }

    pub async fn ask(&mut self, request: Request<'_>) -> io::Result<Vec<String>> {
        self.send(&request.encode()?).await?;
        self.reply().await
    }

    /// Prepares `sql` on its first use, as drivers do.
    pub async fn execute(&mut self, sql: &str, values: &[String]) -> io::Result<Vec<String>> {
        if !self.prepared.contains_key(sql) {
            let name = format!("s{}", self.prepared.len());
            self.ask(Request::Prepare { name: &name, sql }).await?;
            self.prepared.insert(sql.into(), name);
        }
        let name = self.prepared[sql].clone();
        self.ask(Request::Execute { name: &name, values }).await
    }

    /// Sends a CancelRequest for this connection's query, on a new connection.
    pub fn cancel(&self, tls: Option<Tls>) -> impl Future<Output = io::Result<()>> + use<> {
        let (target, request) =
            (Target { tls, ..self.target.clone() }, self.cancel_request.clone());
        async move {
            let mut stream = dial(&target).await?;
            stream.write_all(&request).await?;
            stream.flush().await?;
            match stream.read_to_end(&mut Vec::new()).await {
                // The close is the whole answer, with TLS's own goodbye or without.
                Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
                _ => Ok(()),
            }
        }
    }

    /// Says goodbye. Dropping a connection sends a bare FIN.
    pub async fn close(mut self) -> io::Result<()> {
        let mut goodbye = BytesMut::new();
        frontend::terminate(&mut goodbye);
        self.send(&goodbye).await
    }

    /// Sends a FIN, and goes on listening.
    pub async fn stop_sending(&mut self) -> io::Result<()> {
        self.stream.shutdown().await
    }

    pub fn reset(self) -> io::Result<()> {
        self.stream.socket().set_linger(Some(Duration::ZERO))
    }

    async fn message(&mut self) -> io::Result<Message> {
        loop {
            if let Some(message) = Message::parse(&mut self.inbox)? {
                return Ok(message);
            }
            self.inbox.reserve(4096);
            if self.stream.read_buf(&mut self.inbox).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }
}

async fn dial(target: &Target) -> io::Result<Box<dyn Stream>> {
    if let Some(path) = &target.unix_socket {
        return Ok(Box::new(UnixStream::connect(path).await?));
    }
    let mut socket = tcp::dial(target.address).await?;
    let Some(tls) = &target.tls else { return Ok(Box::new(socket)) };
    if !tls.is_direct() {
        let mut request = BytesMut::new();
        frontend::ssl_request(&mut request);
        socket.write_all(&request).await?;
        let answer = char::from(socket.read_u8().await?);
        if answer != 'S' {
            return Err(io::Error::other(format!("the server answered {answer} to TLS")));
        }
    }
    Ok(Box::new(tls.handshake(socket).await?))
}

fn columns(row: &DataRowBody) -> io::Result<String> {
    let values = row.ranges().map(|range| Ok(text(&row.buffer()[range.unwrap_or_default()])));
    Ok(values.collect::<Vec<_>>()?.join("|"))
}
