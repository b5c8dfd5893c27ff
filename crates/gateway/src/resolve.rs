//! Looks up granted names with the host's `/etc/hosts` and name servers.

use std::cell::OnceCell;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

use bulkhead_plan::host::HostName;
use hickory_proto::op::Query;
use hickory_proto::rr::{Name, RecordType};
use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolveHosts, ResolverConfig};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::{Hosts, TokioResolver};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::limits;

/// Reads the host's files when they are first needed.
pub struct Resolver {
    hosts: OnceCell<Hosts>,
    servers: OnceCell<TokioResolver>,
    in_flight: Semaphore,
}

impl Resolver {
    pub fn new() -> Self {
        let in_flight = Semaphore::new(limits::LOOKUPS);
        Self { hosts: OnceCell::new(), servers: OnceCell::new(), in_flight }
    }

    /// The addresses of `name`, in the order to try them.
    pub async fn lookup(&self, name: &HostName) -> io::Result<Vec<IpAddr>> {
        let mut query = Name::from_labels(name.as_str().split('.').map(str::as_bytes))
            .map_err(io::Error::other)?;
        let mut addresses = self.in_hosts_file(&query);
        if addresses.is_empty() {
            // A search domain would turn an allowed name into another, so only a bare one gets it.
            query.set_fqdn(name.as_str().contains('.'));
            let lookup = async {
                let _turn = self.in_flight.acquire().await;
                self.servers()?.lookup_ip(query).await.map_err(io::Error::other)
            };
            addresses.extend(timeout(limits::DIAL, lookup).await??.iter());
        }
        Ok(interleave(addresses))
    }

    fn in_hosts_file(&self, name: &Name) -> Vec<IpAddr> {
        let hosts = self.hosts.get_or_init(|| Hosts::from_system().unwrap_or_default());
        let found = [RecordType::A, RecordType::AAAA]
            .map(|kind| hosts.lookup_static_host(&Query::query(name.clone(), kind)));
        let records = found.iter().flatten().flat_map(|lookup| lookup.answers());
        records.filter_map(|record| record.data.ip_addr()).collect()
    }

    fn servers(&self) -> io::Result<&TokioResolver> {
        if let Some(servers) = self.servers.get() {
            return Ok(servers);
        }
        let mut builder = TokioResolver::builder_tokio().unwrap_or_else(|_| {
            // With no usable `resolv.conf`, libc asks the local machine.
            let local = NameServerConfig::udp_and_tcp(Ipv4Addr::LOCALHOST.into());
            let config = ResolverConfig::from_name_servers(vec![local]);
            TokioResolver::builder_with_config(config, TokioRuntimeProvider::default())
        });
        let options = builder.options_mut();
        options.use_hosts_file = ResolveHosts::Never;
        options.cache_size = 1024;
        options.ip_strategy = match UdpSocket::bind((Ipv6Addr::LOCALHOST, 0)) {
            Ok(_) => LookupIpStrategy::Ipv4AndIpv6,
            Err(_) => LookupIpStrategy::Ipv4Only,
        };
        let servers = builder.build().map_err(io::Error::other)?;
        Ok(self.servers.get_or_init(|| servers))
    }
}

/// Alternates the families, IPv4 first, so that a broken one costs a single head start.
fn interleave(addresses: Vec<IpAddr>) -> Vec<IpAddr> {
    let (ipv4, ipv6): (Vec<_>, Vec<_>) = addresses.into_iter().partition(IpAddr::is_ipv4);
    let pairs = (0..limits::ADDRESSES).flat_map(|index| [ipv4.get(index), ipv6.get(index)]);
    pairs.flatten().copied().take(limits::ADDRESSES).collect()
}
