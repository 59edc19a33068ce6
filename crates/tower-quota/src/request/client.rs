//! The client's address.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use http::{Extensions, HeaderMap, HeaderName};

use super::forwarding::hops_from_the_right;
use crate::policy::ClientIp;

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
    warned: AtomicBool,
}

impl ClientFinder {
    pub(crate) fn new(settings: &ClientIp) -> Self {
        let header = settings.header.clone().unwrap_or(X_FORWARDED_FOR);
        Self { settings: settings.clone(), header, warned: AtomicBool::new(false) }
    }

    /// Whether no proxy is configured.
    #[inline]
    pub(super) fn is_direct(&self) -> bool {
        self.settings.hops.is_none() && self.settings.trusted_proxies.is_empty()
    }

    #[inline(always)]
    pub(super) fn direct(&self, extensions: &Extensions, headers: &HeaderMap) -> Option<Client> {
        let address = peer(extensions)?.ip().to_canonical();
        self.warn_of_an_unknown_proxy(address, headers);
        Some(Client { address, is_proxy: false })
    }

    #[inline(always)]
    pub(super) fn direct_ipv4(
        &self,
        extensions: &Extensions,
        headers: &HeaderMap,
    ) -> Option<Ipv4Addr> {
        let SocketAddr::V4(peer) = self.is_direct().then(|| peer(extensions))?? else {
            return None;
        };
        self.warn_of_an_unknown_proxy((*peer.ip()).into(), headers);
        Some(*peer.ip())
    }

    pub(super) fn proxied(&self, extensions: &Extensions, headers: &HeaderMap) -> Option<Client> {
        let client = |address| Client { address, is_proxy: false };
        let proxy = |address| Client { address, is_proxy: true };
        let peer = peer(extensions).map(|peer| peer.ip().to_canonical());
        if let Some(hops) = self.settings.hops {
            let named = hops_from_the_right(headers, &self.header).nth(hops - 1).flatten();
            return named.map(client).or(peer.map(proxy));
        }

        let mut last = peer?;

        let mut hops = hops_from_the_right(headers, &self.header);
        while self.settings.trusted_proxies.iter().any(|range| range.contains(&last)) {
            match hops.next().flatten() {
                Some(hop) => last = hop,
                None => return Some(proxy(last)),
            }
        }
        Some(client(last))
    }

    #[inline(always)]
    fn warn_of_an_unknown_proxy(&self, peer: IpAddr, headers: &HeaderMap) {
        let private = match peer {
            IpAddr::V4(peer) => peer.is_private() || peer.is_loopback() || peer.is_link_local(),
            IpAddr::V6(peer) => {
                peer.is_unique_local() || peer.is_loopback() || peer.is_unicast_link_local()
            }
        };
        if private
            && !self.warned.load(Relaxed)
            && headers.contains_key(X_FORWARDED_FOR)
            && !self.warned.swap(true, Relaxed)
        {
            tracing::warn!(
                target: "tower_quota",
                "a peer on a private network sent X-Forwarded-For, but no proxy is configured, so all \
                 its clients share one quota; set `client_ip.trusted_proxies` or `client_ip.hops`"
            );
        }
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
