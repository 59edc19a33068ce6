//! The client's address.

use std::net::{IpAddr, SocketAddr};

use http::{Extensions, HeaderMap, HeaderName};

use super::forwarding::hops_from_the_right;
use super::proxy_check::{ProxyCheck, Symptom};
use crate::config::ClientIp;
use crate::syntax::address::is_private;

const X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

#[derive(Clone, Copy, Debug)]
pub(crate) struct Client {
    pub(crate) address: IpAddr,
    /// The address is a proxy's own, standing in for a client that it did not name.
    pub(crate) is_proxy: bool,
}

#[derive(Debug)]
pub(crate) struct ClientFinder {
    settings: ClientIp,
    header: HeaderName,
    check: ProxyCheck,
}

impl ClientFinder {
    pub(crate) fn new(settings: &ClientIp) -> Self {
        let header = settings.header.clone().unwrap_or(X_FORWARDED_FOR);
        Self { settings: settings.clone(), header, check: ProxyCheck::default() }
    }

    /// `None` if the server supplies no address and no proxy names one.
    #[inline]
    pub(super) fn find(&self, extensions: &Extensions, headers: &HeaderMap) -> Option<Client> {
        let peer = peer(extensions).map(|peer| peer.ip().to_canonical());
        let ClientIp { hops, trusted_proxies, .. } = &self.settings;
        if hops.is_some() || self.trusts(peer?) {
            return self.behind_proxy(peer, headers);
        }
        let address = peer?;
        let forwarded = headers.contains_key(&self.header);
        self.check.note(
            forwarded.then(|| match trusted_proxies.is_empty() && is_private(address) {
                true => Symptom::NoProxyConfigured,
                false => Symptom::PeerNotTrusted,
            }),
            &self.header,
        );
        Some(Client { address, is_proxy: false })
    }

    fn behind_proxy(&self, peer: Option<IpAddr>, headers: &HeaderMap) -> Option<Client> {
        let mut entries = hops_from_the_right(headers, &self.header);
        let mut nearest_proxy = peer;
        let named = match self.settings.hops {
            Some(hops) => entries.nth(hops - 1).flatten(),
            None => loop {
                match entries.next().flatten() {
                    Some(entry) if self.trusts(entry) => nearest_proxy = Some(entry),
                    entry => break entry,
                }
            },
        };
        let symptom = match named {
            // Trusted to the far end: the request began inside the network.
            None if nearest_proxy != peer => None,
            None => Some(Symptom::TooShort),
            Some(client) if is_private(client) && entries.next().is_some() => {
                Some(Symptom::StopsAtProxy)
            }
            Some(_) => None,
        };
        self.check.note(symptom, &self.header);
        Some(Client { address: named.or(nearest_proxy)?, is_proxy: named.is_none() })
    }

    #[inline]
    fn trusts(&self, address: IpAddr) -> bool {
        self.settings.trusted_proxies.iter().any(|range| range.contains(&address))
    }
}

#[inline(always)]
fn peer(extensions: &Extensions) -> Option<&SocketAddr> {
    #[cfg(feature = "axum")]
    {
        use axum::extract::connect_info::{ConnectInfo, MockConnectInfo};
        // The mock inserts itself, not a `ConnectInfo`.
        let real = extensions.get::<ConnectInfo<SocketAddr>>().map(|info| &info.0);
        if let Some(peer) =
            real.or_else(|| Some(&extensions.get::<MockConnectInfo<SocketAddr>>()?.0))
        {
            return Some(peer);
        }
    }
    #[cfg(feature = "tonic")]
    if let Some(info) = extensions.get::<tonic::transport::server::TcpConnectInfo>() {
        return info.remote_addr.as_ref();
    }
    extensions.get()
}
