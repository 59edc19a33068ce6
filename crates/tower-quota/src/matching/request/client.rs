//! The client's address.

use std::net::{IpAddr, SocketAddr};

use http::{Extensions, HeaderMap};

use super::forwarding::{ForwardedHeader, is_forwarded};
use super::proxy_check::{ProxyCheck, Symptom};
use crate::config::ClientIp;
use crate::syntax::address::{Bits, Ranges, is_private};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Client {
    address: Bits,
    /// The address is a proxy's own, standing in for a client that it did not name.
    pub(crate) is_proxy: bool,
}

impl Client {
    #[inline(always)]
    pub(crate) fn address(self) -> IpAddr {
        self.address.into()
    }
}

#[derive(Debug)]
pub(crate) struct ClientFinder {
    hops: Option<usize>,
    /// The settings say that there is no proxy.
    is_direct: bool,
    trusted_proxies: Ranges,
    header: ForwardedHeader,
    check: ProxyCheck,
}

impl ClientFinder {
    pub(crate) fn new(settings: &ClientIp) -> Self {
        Self {
            hops: settings.hops.filter(|&hops| hops > 0),
            is_direct: settings.hops == Some(0),
            trusted_proxies: Ranges::new(&settings.trusted_proxies),
            header: ForwardedHeader::new(settings.effective_header()),
            check: ProxyCheck::default(),
        }
    }

    /// `None` if the server supplies no address and no proxy names one, or if the peer seems to be a proxy
    /// that the settings say nothing of.
    #[inline(always)]
    pub(super) fn find(&self, extensions: &Extensions, headers: &HeaderMap) -> Option<Client> {
        let peer = peer(extensions).map(|peer| match peer {
            SocketAddr::V4(peer) => Bits::of_v4(*peer.ip()),
            SocketAddr::V6(peer) => Bits::from(IpAddr::V6(*peer.ip())),
        });
        if self.hops.is_some() || self.trusted_proxies.contain(peer?) {
            return self.behind_proxy(peer, headers);
        }
        let address = peer?;
        if self.trusted_proxies.is_empty() && is_private(address.into()) {
            if !headers.is_empty() && !self.is_direct && is_forwarded(headers) {
                return None;
            }
        } else if self.check.is_due() {
            self.note_ignored_header(headers);
        }
        Some(Client { address, is_proxy: false })
    }

    #[inline(never)]
    fn note_ignored_header(&self, headers: &HeaderMap) {
        let is_ignored = !self.is_direct && headers.contains_key(&self.header.name);
        self.check.note(is_ignored.then_some(Symptom::PeerNotTrusted), &self.header.name);
    }

    fn behind_proxy(&self, peer: Option<Bits>, headers: &HeaderMap) -> Option<Client> {
        let mut entries = self.header.hops_from_the_right(headers);
        let mut nearest_proxy = peer;
        let named = match self.hops {
            Some(hops) => entries.nth(hops - 1).flatten(),
            None => loop {
                match entries.next().flatten() {
                    Some(entry) if self.trusted_proxies.contain(entry) => {
                        nearest_proxy = Some(entry)
                    }
                    entry => break entry,
                }
            },
        };
        let symptom = match named {
            // Trusted to the far end: the request began inside the network.
            None if nearest_proxy != peer => None,
            None => Some(Symptom::TooShort),
            Some(client) if is_private(client.into()) && entries.next().is_some() => {
                Some(Symptom::StopsAtProxy)
            }
            Some(_) => None,
        };
        self.check.note(symptom, &self.header.name);
        Some(Client { address: named.or(nearest_proxy)?, is_proxy: named.is_none() })
    }
}

#[inline(always)]
pub(super) fn peer(extensions: &Extensions) -> Option<&SocketAddr> {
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
