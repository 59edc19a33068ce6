//! Who sent a logged request: the peer and the forwarded header that the layer would have seen.

use std::borrow::Cow;
use std::net::{IpAddr, SocketAddr};

use tower_quota::ClientIp;

use super::format::{Escapes, Role};
use super::mapping::Use;
use super::picked::{Picked, Slot};
use super::values;

pub(super) struct Caller<'a> {
    pub(super) peer: IpAddr,
    /// The value of the header that `[client_ip]` names.
    pub(super) header: Option<Cow<'a, str>>,
    /// The field that decides who the client is, and whether it is that header.
    pub(super) field: &'a Use,
    pub(super) is_forwarded: bool,
    /// The line names a client behind the peer, but `[client_ip]` does not lead there.
    pub(super) ignores_forwarded: bool,
}

pub(super) fn find<'a>(
    picked: &Picked<'a>,
    settings: &ClientIp,
    escapes: Escapes,
) -> Option<Caller<'a>> {
    let (client, peer) = (picked.get(Slot::Client), picked.get(Slot::Peer));
    // With `--field ip`, nothing else counts unless it is given too.
    let (peer, forwarded, proxy_header) = match picked.given(Slot::Client) {
        Some(_) => (None, picked.given(Slot::Forwarded), None),
        None => (peer, picked.get(Slot::Forwarded), picked.get(Slot::ProxyHeader)),
    };
    // Some formats have the whole header where the address usually is.
    let is_list = |(_, text): &(&Use, &str)| text.bytes().any(|byte| byte == b',');
    let forwarded =
        forwarded.or(client.filter(is_list)).or(peer.filter(is_list)).and_then(|(field, text)| {
            // HAProxy puts all the headers that it has captured into one field.
            let mut lists = text.rsplit('|').map(|list| values::header(list, escapes));
            let found = lists.find_map(|list| Some((field, values::nearest(&list)?, list)));
            // A private address with a port is nginx's upstream, which is often logged in the same place.
            found.filter(|(_, _, list)| {
                !list.split(", ").all(|entry| {
                    entry
                        .parse::<SocketAddr>()
                        .is_ok_and(|upstream| ClientIp::is_private(upstream.ip()))
                })
            })
        });
    let address = |value: Option<(&'a Use, &str)>| {
        let (field, text) = value.filter(|value| !is_list(value))?;
        Some((field, ClientIp::parse_address(text, field.role == Some(Role::PeerAndPort))?))
    };

    let reads_other_header =
        settings.header.as_ref().is_some_and(|header| header != "x-forwarded-for");
    let mut header = match proxy_header {
        Some((field, text)) => Some((field, values::header(text, escapes))),
        None => forwarded
            .clone()
            .filter(|(field, ..)| !reads_other_header || field.given.is_some())
            .map(|(field, _, list)| (field, list)),
    };
    // The server's own idea of the client counts only where the policy file has none.
    let has_proxies = settings.has_proxy();
    let (first, second) =
        if has_proxies && header.is_some() { (peer, client) } else { (client, peer) };
    let logged = address(first).or_else(|| address(second));
    // With no peer in the line, the header's last entry is the nearest that is known.
    let in_header =
        || header.as_ref().and_then(|(field, text)| Some((*field, values::nearest(text)?)));
    let (field, peer) = logged
        .or(forwarded.as_ref().map(|(field, nearest, _)| (*field, *nearest)))
        .or_else(in_header)?;

    if field.role == Some(Role::Viewer) && !reads_other_header {
        header = header.map(|(field, list)| (field, format!("{list}, {peer}").into()));
    }
    let is_trusted = settings.hops > Some(0)
        || settings.trusted_proxies.iter().any(|range| range.contains(&peer));
    let header = header.filter(|_| is_trusted);
    let names_another =
        forwarded.is_some_and(|(_, nearest, list)| nearest != peer || list.contains(','));
    let is_resolved = logged.is_some()
        && field.role == Some(Role::Client)
        && picked.text(Slot::Peer) != picked.text(Slot::Client);
    Some(Caller {
        peer,
        field: header.as_ref().map_or(field, |(field, _)| field),
        is_forwarded: header.is_some(),
        ignores_forwarded: names_another && header.is_none() && !is_resolved,
        header: header.map(|(_, list)| list),
    })
}
