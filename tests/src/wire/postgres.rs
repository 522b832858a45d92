//! A client's side of PostgreSQL's protocol, with sending and receiving kept apart.

use std::{error::Error, fmt, io, net::SocketAddr, time::Duration};

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use postgres_protocol::{
    authentication::sasl::SCRAM_SHA_256,
    message::{
        backend::{DataRowBody, ErrorResponseBody, Message},
        frontend,
    },
};
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    scram::{Exchange, Password},
    tcp, text,
    tls::{Stream, Tls},
};

#[derive(Clone, Debug)]
pub struct Target {
    pub address: SocketAddr,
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
                frontend::bind("", "", [], [], |(), _| unreachable!(), [], &mut out)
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

    /// "Too many connections", from the gate or from the server itself.
    pub fn is_refusal(&self) -> bool {
        self.code == "53300"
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
    stream: Box<dyn Stream>,
    inbox: BytesMut,
    cancel_request: BytesMut,
    /// The payloads of the notifications that have come so far.
    pub notifications: Vec<String>,
}

impl Connection {
    pub async fn open(target: &Target) -> io::Result<Self> {
        let mut connection = Self {
            stream: dial(target.address, target.tls.as_ref()).await?,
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
                    error if error.severity == "ERROR" => failure = Some(error),
                    fatal => return Err(io::Error::other(fatal)),
                },
                _ => {}
            }
        }
    }

    pub async fn ask(&mut self, request: Request<'_>) -> io::Result<Vec<String>> {
        self.send(&request.encode()?).await?;
        self.reply().await
    }

    /// Sends a CancelRequest for this connection's query, on a new connection.
    pub fn cancel(&self, tls: Option<Tls>) -> impl Future<Output = io::Result<()>> + use<> {
        let (server, request) = (self.stream.socket().peer_addr(), self.cancel_request.clone());
        async move {
            let mut stream = dial(server?, tls.as_ref()).await?;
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
        SockRef::from(self.stream.socket()).set_linger(Some(Duration::ZERO))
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

async fn dial(server: SocketAddr, tls: Option<&Tls>) -> io::Result<Box<dyn Stream>> {
    let mut socket = tcp::dial(server).await?;
    let Some(tls) = tls else { return Ok(Box::new(socket)) };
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
