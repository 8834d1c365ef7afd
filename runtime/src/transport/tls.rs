//! Mutual TLS. Any certificate that the cluster's CA has signed is accepted. Host names are not checked, because all
//! members are trusted equally and their addresses change.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor};
use tokio_rustls::rustls::crypto::{self, WebPkiSupportedAlgorithms, aws_lc_rs};
use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use tokio_rustls::rustls::version::TLS13;
use tokio_rustls::rustls::{
    self, CipherSuite, ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme,
};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use crate::Result;
use crate::transport::security::unusable;

/// The size of the read and write buffers. By default rustls reads a few kilobytes and writes 64 KiB at a time, with a
/// system call for each.
const BUFFER_BYTES: usize = 256 << 10;

pub type Stream = TlsStream<BufReader<TcpStream>>;

pub struct Tls {
    connector: TlsConnector,
    acceptor: TlsAcceptor,
    /// The acceptor for HTTP. It also admits clients with no certificate, such as health probes.
    http_acceptor: TlsAcceptor,
}

fn certificates(what: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(found) if found.is_empty() => Err(unusable(what, path, "it has no PEM certificate")),
        found => found.map_err(|error| unusable(what, path, error)),
    }
}

impl Tls {
    pub fn load([cert_path, key_path, ca_path]: &[PathBuf; 3]) -> Result<Tls> {
        let chain = certificates("certificate", cert_path)?;
        // Do not pass on the parser's error message, which can quote the private key.
        let key = PrivateKeyDer::from_pem_file(key_path).map_err(|error| match error {
            pem::Error::Io(error) => unusable("key", key_path, error),
            _ => unusable("key", key_path, "it has no unencrypted PEM private key"),
        })?;
        let mut roots = RootCertStore::empty();
        for root in certificates("authority", ca_path)? {
            roots.add(root).map_err(|error| unusable("authority", ca_path, error))?;
        }
        let (roots, mut provider) = (Arc::new(roots), aws_lc_rs::default_provider());
        // Prefer AES-128-GCM, which is the fastest suite.
        provider.cipher_suites.sort_by_key(|suite| suite.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
        let provider = Arc::new(provider);
        let mismatched =
            |error| unusable("certificate", cert_path, format!("with the key in {}: {error}", key_path.display()));

        let acceptor = |allows_anonymous: bool| {
            let mut verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
            if allows_anonymous {
                verifier = verifier.allow_unauthenticated();
            }
            let verifier = verifier.build().map_err(|error| unusable("authority", ca_path, error))?;
            let config = ServerConfig::builder_with_provider(provider.clone()).with_protocol_versions(&[&TLS13]);
            let config = config.and_then(|config| {
                config.with_client_cert_verifier(verifier).with_single_cert(chain.clone(), key.clone_key())
            });
            config.map(|config| TlsAcceptor::from(Arc::new(config))).map_err(mismatched)
        };
        let (acceptor, http_acceptor) = (acceptor(false)?, acceptor(true)?);
        let verifier = Arc::new(SignedByAuthority { roots, algorithms: provider.signature_verification_algorithms });
        let config =
            ClientConfig::builder_with_provider(provider).with_protocol_versions(&[&TLS13]).and_then(|config| {
                config.dangerous().with_custom_certificate_verifier(verifier).with_client_auth_cert(chain, key)
            });
        let mut config = config.map_err(mismatched)?;
        config.resumption = Resumption::disabled();
        Ok(Tls { connector: Arc::new(config).into(), acceptor, http_acceptor })
    }

    pub async fn wrap(&self, stream: TcpStream, accepted: bool) -> io::Result<Stream> {
        let name = ServerName::from(stream.peer_addr()?.ip());
        let stream = BufReader::with_capacity(BUFFER_BYTES, stream);
        let limit = Some(BUFFER_BYTES);
        Ok(if accepted {
            self.acceptor.accept_with(stream, |connection| connection.set_buffer_limit(limit)).await?.into()
        } else {
            self.connector.connect_with(name, stream, |connection| connection.set_buffer_limit(limit)).await?.into()
        })
    }

    /// Accepts an HTTPS connection. Returns the stream, and whether the client presented a certificate. An invalid
    /// certificate is an error.
    pub async fn accept_http(&self, stream: TcpStream) -> io::Result<(Stream, bool)> {
        let stream = self.http_acceptor.accept(BufReader::new(stream)).await?;
        let certified = stream.get_ref().1.peer_certificates().is_some();
        Ok((stream.into(), certified))
    }
}

/// Verifies a server's certificate as usual, except that it does not check the host name.
#[derive(Debug)]
struct SignedByAuthority {
    roots: Arc<RootCertStore>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for SignedByAuthority {
    fn verify_server_cert(
        &self,
        cert: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let cert = ParsedCertificate::try_from(cert)?;
        verify_server_cert_signed_by_trust_anchor(&cert, &self.roots, intermediates, now, self.algorithms.all)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, cert, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, cert, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
