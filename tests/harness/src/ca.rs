//! A certificate authority whose certificates pass strict verification.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tempfile::TempDir;

/// A new authority that nothing trusts until it is told to.
pub struct TestCa {
    issuer: CertifiedIssuer<'static, KeyPair>,
    file: PathBuf,
    dir: TempDir,
}

/// A server certificate and its key. The files last as long as the authority.
#[derive(Clone)]
pub struct Leaf {
    pub certificate_file: PathBuf,
    pub key_file: PathBuf,
    pub certificate: CertificateDer<'static>,
    key: Vec<u8>,
}

impl TestCa {
    pub fn new() -> Result<Self> {
        let dir = TempDir::with_prefix("postern-ca-")?;
        // Verifiers look issuers up by name, so no two authorities may share one.
        let name = dir.path().file_name().unwrap_or_default().to_string_lossy();
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
        let file = dir.path().join("ca.pem");
        std::fs::write(&file, issuer.pem())?;
        Ok(Self { issuer, file, dir })
    }

    pub fn pem(&self) -> String {
        self.issuer.pem()
    }

    /// The authority's certificate as a PEM file.
    pub fn file(&self) -> &Path {
        &self.file
    }

    /// Issues a certificate for host names, wildcards or addresses.
    pub fn leaf(&self, names: &[&str]) -> Result<Leaf> {
        self.leaf_with(names, |_| {})
    }

    /// Like [`leaf`](Self::leaf), after `adjust` has changed it, for example to be expired.
    pub fn leaf_with(
        &self,
        names: &[&str],
        adjust: impl FnOnce(&mut CertificateParams),
    ) -> Result<Leaf> {
        let names: Vec<_> = names.iter().map(|name| name.to_string()).collect();
        let mut params = CertificateParams::new(names)?;
        params.distinguished_name.push(DnType::CommonName, "mock");
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        adjust(&mut params);
        let key = KeyPair::generate()?;
        let certificate = params.signed_by(&key, &self.issuer)?;

        let folder = TempDir::new_in(&self.dir)?.keep();
        let leaf = Leaf {
            certificate_file: folder.join("certificate.pem"),
            key_file: folder.join("key.pem"),
            certificate: certificate.der().clone(),
            key: key.serialize_der(),
        };
        std::fs::write(&leaf.certificate_file, certificate.pem())?;
        std::fs::write(&leaf.key_file, key.serialize_pem())?;
        Ok(leaf)
    }

    /// A client that trusts this authority alone.
    pub fn client_config(&self) -> Result<ClientConfig> {
        let mut roots = RootCertStore::empty();
        roots.add(self.issuer.der().clone())?;
        let builder = ClientConfig::builder_with_provider(provider());
        Ok(builder
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth())
    }
}

impl Leaf {
    pub fn server_config(&self) -> Result<ServerConfig> {
        let key = PrivatePkcs8KeyDer::from(self.key.clone());
        let builder = ServerConfig::builder_with_provider(provider());
        Ok(builder
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![self.certificate.clone()], key.into())?)
    }
}

#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, which mocks do not need"
)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
