//! A client's side of TLS, as with `sslmode=require`: it encrypts, and trusts any certificate.

use std::{io, str::FromStr, sync::Arc};

use rustls::{
    ClientConfig, DigitallySignedStruct, Error, SignatureScheme,
    client::{
        Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{WebPkiSupportedAlgorithms, ring, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, UnixTime},
    version::{TLS12, TLS13},
};
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, UnixStream},
};
use tokio_rustls::{TlsConnector, client::TlsStream};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    Tls12,
    Tls13,
}

impl Version {
    /// As OpenSSL and PostgreSQL spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tls12 => "TLSv1.2",
            Self::Tls13 => "TLSv1.3",
        }
    }
}

impl FromStr for Version {
    type Err = &'static str;

    fn from_str(number: &str) -> Result<Self, Self::Err> {
        match number {
            "1.2" => Ok(Self::Tls12),
            "1.3" => Ok(Self::Tls13),
            _ => Err("the versions of TLS are 1.2 and 1.3"),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Tls {
    config: Arc<ClientConfig>,
}

impl Tls {
    /// For a client that first asks, in its own protocol, whether it may encrypt.
    pub fn negotiated(version: Version) -> Self {
        Self { config: config(version).into() }
    }

    /// For a client that begins with the handshake, and names its protocol in it.
    pub fn direct(version: Version, protocol: &str) -> Self {
        let mut config = config(version);
        config.alpn_protocols = vec![protocol.into()];
        Self { config: config.into() }
    }

    pub(super) fn is_direct(&self) -> bool {
        !self.config.alpn_protocols.is_empty()
    }

    pub(super) async fn handshake(&self, socket: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let server = socket.peer_addr().map_err(|_| io::ErrorKind::ConnectionReset)?.ip();
        let stream = TlsConnector::from(self.config.clone()).connect(server.into(), socket).await?;
        if self.is_direct() && stream.get_ref().1.alpn_protocol().is_none() {
            return Err(io::Error::other("the server took direct TLS without ALPN"));
        }
        Ok(stream)
    }
}

fn config(version: Version) -> ClientConfig {
    #[allow(deprecated, reason = "it lacks post-quantum key exchange, and the lab has no secrets")]
    let mut provider = ring::default_provider();
    // The order of OpenSSL, Java and Go.
    provider.kx_groups = vec![ring::kx_group::X25519, ring::kx_group::SECP256R1];
    let verifier = AnyCertificate(provider.signature_verification_algorithms);
    let mut config = ClientConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&[match version {
            Version::Tls12 => &TLS12,
            Version::Tls13 => &TLS13,
        }])
        .expect("ring has ciphers for both versions")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth();
    // Each connection stands for another client.
    config.resumption = Resumption::disabled();
    config
}

/// A connection, encrypted or not.
pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Sync + Unpin {
    fn socket(&self) -> SockRef<'_>;
}

impl Stream for TcpStream {
    fn socket(&self) -> SockRef<'_> {
        self.into()
    }
}

impl Stream for UnixStream {
    fn socket(&self) -> SockRef<'_> {
        self.into()
    }
}

impl Stream for TlsStream<TcpStream> {
    fn socket(&self) -> SockRef<'_> {
        self.get_ref().0.into()
    }
}

#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
