//! One sandbox's certificate authority. Its key is only ever in the supervisor's memory.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bulkhead_plan::host::Host;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::crypto::ring::sign::any_ecdsa_type;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::server::NoServerSessionStorage;
use rustls::sign::{CertifiedKey, SingleCertAndKey};

use crate::{limits, verify};

/// For a clock inside that is a little behind.
const BACKDATED: Duration = Duration::from_hours(1);

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    /// The dates, which every certificate shares.
    template: CertificateParams,
    /// The key of every server that we stand in for.
    leaf_key: KeyPair,
    leaves: RefCell<BTreeMap<Host, Arc<CertifiedKey>>>,
    serial: Cell<u64>,
}

impl Authority {
    pub fn new() -> io::Result<Self> {
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().map_err(io::Error::other)?;
        let now = rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(since_1970.as_secs());
        let mut template = CertificateParams::default();
        (template.not_before, template.not_after) = (now - BACKDATED, now + limits::AUTHORITY);

        let mut own = template.clone();
        own.distinguished_name = named(DnType::CommonName, "Bulkhead sandbox authority");
        own.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        own.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = || KeyPair::generate().map_err(io::Error::other);
        let issuer = CertifiedIssuer::self_signed(own, key()?).map_err(io::Error::other)?;
        Ok(Self {
            issuer,
            template,
            leaf_key: key()?,
            leaves: RefCell::default(),
            serial: 0.into(),
        })
    }

    pub fn certificate(&self) -> &CertificateDer<'static> {
        self.issuer.der()
    }

    /// The settings for one handshake in the name of `host`.
    pub fn server(&self, host: &Host, protocol: Option<Vec<u8>>) -> io::Result<Arc<ServerConfig>> {
        let mut config = ServerConfig::builder_with_provider(verify::provider())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(self.leaf(host)?)));
        config.alpn_protocols.extend(protocol);
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(config.into())
    }

    fn leaf(&self, host: &Host) -> io::Result<Arc<CertifiedKey>> {
        let mut leaves = self.leaves.borrow_mut();
        if let Some(leaf) = leaves.get(host) {
            return Ok(leaf.clone());
        }
        let name = match host {
            Host::Name(name) => name.to_string(),
            Host::Address(address) => address.to_string(),
        };
        self.serial.update(|serial| serial + 1);
        let mut leaf = self.template.clone();
        leaf.subject_alt_names =
            CertificateParams::new([name]).map_err(io::Error::other)?.subject_alt_names;
        leaf.distinguished_name = named(DnType::OrganizationName, "Bulkhead gateway");
        leaf.serial_number = Some(self.serial.get().into());
        leaf.is_ca = IsCa::ExplicitNoCa;
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        leaf.use_authority_key_identifier_extension = true;
        let leaf = leaf.signed_by(&self.leaf_key, &self.issuer).map_err(io::Error::other)?;
        let key = PrivatePkcs8KeyDer::from(self.leaf_key.serialized_der());
        let key = any_ecdsa_type(&key.into()).map_err(io::Error::other)?;
        if leaves.len() == limits::LEAVES {
            leaves.clear();
        }
        let leaf = Arc::new(CertifiedKey::new(vec![leaf.into()], key));
        Ok(leaves.entry(host.clone()).or_insert(leaf).clone())
    }
}

fn named(kind: DnType, text: &str) -> DistinguishedName {
    let mut name = DistinguishedName::new();
    name.push(kind, text);
    name
}
