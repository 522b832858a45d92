//! The refuser's side of a TLS session.

use std::{
    cell::{Cell, RefCell},
    future::poll_fn,
    io,
    net::IpAddr,
    pin::pin,
    sync::Arc,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use rustls::{
    ServerConfig, SignatureScheme,
    crypto::ring::kx_group,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{Acceptor, NoServerSessionStorage},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::sleep,
};
use tokio_rustls::{LazyConfigAcceptor, server::TlsStream};

use super::{
    budget::{Account, Answer, Budget, Reception},
    handle::Common,
};
use crate::{config::GateConfig, kernel::clock::thread_cpu_time};

/// What the refuser presents.
#[derive(Clone)]
pub struct Certificate {
    config: Arc<ServerConfig>,
    is_throw_away: bool,
}

impl Certificate {
    pub fn load(gate: &GateConfig) -> Result<Self> {
        let (chain, key) = match gate.certificate() {
            Some((cert, key)) => {
                let chain = CertificateDer::pem_file_iter(cert)
                    .and_then(Iterator::collect::<Result<Vec<_>, _>>);
                let chain = chain
                    .with_context(|| format!("cannot read the tls_cert {}", cert.display()))?;
                ensure!(
                    !chain.is_empty(),
                    "the tls_cert {} holds no certificate in PEM form",
                    cert.display()
                );
                let context = || {
                    format!("cannot read an unencrypted PEM key from the tls_key {}", key.display())
                };
                (chain, PrivateKeyDer::from_pem_file(key).with_context(context)?)
            }
            None => throw_away()?,
        };
        #[allow(
            deprecated,
            reason = "it lacks post-quantum key exchange, which would cost CPU to protect a refusal"
        )]
        let mut provider = rustls::crypto::ring::default_provider();
        // P-384 takes ten times as long, and every client has one of these.
        provider.kx_groups = vec![kx_group::X25519, kx_group::SECP256R1];
        // Most CPUs have instructions for SHA-256, but not for SHA-384.
        provider.cipher_suites.sort_by_key(|suite| {
            !suite.suite().as_str().is_some_and(|name| name.ends_with("SHA256"))
        });
        let config = ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key);
        let mut config = config.with_context(|| {
            format!("the tls_cert and tls_key of gate \"{}\" do not work together", gate.name())
        })?;
        config.ignore_client_order = true;
        // Direct TLS requires it.
        config.alpn_protocols = vec![b"postgresql".into()];
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Self { config: config.into(), is_throw_away: gate.certificate().is_none() })
    }
}

pub struct Tls {
    budget: RefCell<Budget>,
    has_warned: Cell<bool>,
}

impl Tls {
    pub fn new(cpus: f64) -> Self {
        Self { budget: Budget::new(cpus, Instant::now()).into(), has_warned: false.into() }
    }

    /// None if the client must do without a handshake.
    pub async fn wait_for_turn(&self, client: IpAddr, common: &Common) -> Option<Turn<'_>> {
        if !common.certificate.lock().unwrap().is_throw_away {
            self.budget.borrow_mut().forgive();
        }
        let since = Instant::now();
        loop {
            let answer = self.budget.borrow_mut().ask(client, since, Instant::now());
            match answer {
                Answer::Now(account) => return Some(Turn { tls: self, client, account }),
                Answer::After(pause) => sleep(pause).await,
                Answer::Never => return None,
            }
        }
    }
}

/// What a client's TLS comes from, going by its hello.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Library {
    OpenSslOrJava,
    Other,
}

/// Leave for one handshake.
pub struct Turn<'t> {
    tls: &'t Tls,
    client: IpAddr,
    account: Account,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.tls.budget.borrow_mut().end(self.account);
    }
}

impl Turn<'_> {
    /// Holds a dialogue inside TLS. None if the client leaves.
    pub async fn talk<S: AsyncRead + AsyncWrite + Unpin, T>(
        self,
        stream: S,
        common: &Common,
        dialogue: impl AsyncFnOnce(&mut TlsStream<S>, Library) -> io::Result<T>,
    ) -> Option<T> {
        let hello = LazyConfigAcceptor::new(Acceptor::default(), stream).await.ok()?;
        let offers_ed448 =
            hello.client_hello().signature_schemes().contains(&SignatureScheme::ED448);
        let library = if offers_ed448 { Library::OpenSslOrJava } else { Library::Other };
        let Certificate { config, is_throw_away } = common.certificate.lock().unwrap().clone();
        let result = self
            .charged(async { dialogue(&mut hello.into_stream(config).await?, library).await })
            .await;
        if is_throw_away {
            self.note(reception(&result), common);
        }
        result.ok()
    }

    async fn charged<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        poll_fn(|context| {
            let before = thread_cpu_time();
            let poll = work.as_mut().poll(context);
            self.tls.budget.borrow_mut().spend(self.account, thread_cpu_time() - before);
            poll
        })
        .await
    }

    /// A reset alarms a client less than a certificate that it cannot trust.
    fn note(&self, reception: Reception, common: &Common) {
        let (mut budget, client, now) = (self.tls.budget.borrow_mut(), self.client, Instant::now());
        budget.received(client, reception, now);
        if budget.shuns(client, now) && !self.tls.has_warned.replace(true) {
            tracing::warn!(
                gate = *common.gate_name.lock().unwrap(),
                "{client} rejected the throw-away certificate, so its refusals are now resets; \
                 set tls_cert and tls_key to the database's own to let it see the overload message"
            );
        }
    }
}

fn reception<T>(result: &io::Result<T>) -> Reception {
    let Err(error) = result else { return Reception::Accepted };
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        // OpenSSL may send its alert before it has switched keys.
        Some(rustls::Error::AlertReceived(_) | rustls::Error::DecryptError) => Reception::Rejected,
        _ => Reception::Left,
    }
}

/// P-256 signs some twenty times faster than RSA or P-384.
fn throw_away() -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let mut parameters = rcgen::CertificateParams::default();
    parameters
        .distinguished_name
        .push(rcgen::DnType::CommonName, "dbweir: the server is overloaded");
    Ok((
        vec![parameters.self_signed(&key)?.into()],
        PrivateKeyDer::Pkcs8(key.serialize_der().into()),
    ))
}
