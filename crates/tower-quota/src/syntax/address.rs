//! Which addresses are one caller, and ranges of addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net};

/// An address as one number, with IPv4 in its mapped form. Unlike an `IpAddr`, it is passed in registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Bits(u128);

impl Bits {
    const V4: u128 = 0xffff << 32;

    #[inline(always)]
    pub(crate) fn of_v4(address: Ipv4Addr) -> Self {
        Self(Self::V4 | u128::from(address.to_bits()))
    }

    #[inline(always)]
    fn is_v4(self) -> bool {
        self.0 >> 32 == Self::V4 >> 32
    }
}

impl From<IpAddr> for Bits {
    #[inline(always)]
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(v4) => Self::of_v4(v4),
            IpAddr::V6(v6) => Self(v6.to_bits()),
        }
    }
}

impl From<Bits> for IpAddr {
    #[inline(always)]
    fn from(bits: Bits) -> Self {
        if bits.is_v4() {
            Ipv4Addr::from_bits(bits.0 as u32).into()
        } else {
            Ipv6Addr::from_bits(bits.0).into()
        }
    }
}

/// Ranges of addresses, each with its first and its last.
#[derive(Debug)]
pub(crate) struct Ranges(Vec<[Bits; 2]>);

impl Ranges {
    pub(crate) fn new(ranges: &[IpNet]) -> Self {
        Self(
            ranges.iter().map(|range| [range.network().into(), range.broadcast().into()]).collect(),
        )
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A wide range of IPv6 addresses holds no IPv4 address.
    #[inline]
    pub(crate) fn contain(&self, address: Bits) -> bool {
        self.0.iter().any(|[first, last]| {
            (first.0..=last.0).contains(&address.0) && first.is_v4() == address.is_v4()
        })
    }
}

/// The same for thousands of ranges: those of IPv4 and those of IPv6, each in order and without overlaps.
#[derive(Debug, Default)]
pub(crate) struct SortedRanges([Vec<[Bits; 2]>; 2]);

impl SortedRanges {
    pub(crate) fn new(ranges: impl IntoIterator<Item = IpNet>) -> Self {
        let mut families = <[Vec<[Bits; 2]>; 2]>::default();
        for range in IpNet::aggregate(&ranges.into_iter().collect()) {
            families[usize::from(range.addr().is_ipv4())]
                .push([range.network().into(), range.broadcast().into()]);
        }
        for family in &mut families {
            family.sort_unstable();
        }
        Self(families)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.iter().all(Vec::is_empty)
    }

    /// As [`is_within`].
    pub(crate) fn hold(&self, address: IpAddr) -> bool {
        let contain = |address: Bits| {
            let family = &self.0[usize::from(address.is_v4())];
            let next = family.partition_point(|[_, last]| *last < address);
            family.get(next).is_some_and(|[first, _]| *first <= address)
        };
        contain(address.into()) || address.is_ipv6() && contain(Prefixes::EXACT.key(address).into())
    }
}

/// How many leading bits of an address make a caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Prefixes {
    pub(crate) v4: u8,
    pub(crate) v6: u8,
}

impl Prefixes {
    const EXACT: Self = Self { v4: 32, v6: 128 };

    /// The addresses that are the same caller as `address`.
    pub(crate) fn range(self, address: IpAddr) -> IpNet {
        let key = self.key(address);
        let bits = match address {
            _ if key.is_ipv4() => self.v4,
            IpAddr::V6(v6) if embedded(v6).is_none() => self.v6,
            _ => 128,
        };
        IpNet::new(key, bits).unwrap_or(key.into())
    }

    /// The value of the `ip` key for `address`.
    #[inline(always)]
    pub(crate) fn key(self, address: IpAddr) -> IpAddr {
        match address {
            IpAddr::V4(v4) => self.of_v4(v4).into(),
            IpAddr::V6(v6) => self.of_v6(v6).into(),
        }
    }

    #[inline(always)]
    fn of_v4(self, address: Ipv4Addr) -> Ipv4Addr {
        let host = (u64::from(u32::MAX) >> (self.v4 & 63)) as u32;
        Ipv4Addr::from_bits(address.to_bits() & !host)
    }

    fn of_v6(self, address: Ipv6Addr) -> Bits {
        match embedded(address) {
            Some(Embedded::Routed(v4)) => Bits::of_v4(self.of_v4(v4)),
            Some(Embedded::Unproven(caller)) => Bits(caller.to_bits()),
            None => Bits(address.to_bits() & !u128::MAX.checked_shr(self.v6.into()).unwrap_or(0)),
        }
    }
}

/// The caller behind an IPv6 address that has an IPv4 address inside it.
enum Embedded {
    /// Replies are routed to this IPv4 address, so it is the caller's.
    Routed(Ipv4Addr),
    /// The IPv4 address is private or cannot be located, so anyone could claim it. The caller is then the IPv6 address
    /// less the bits that a host picks.
    Unproven(Ipv6Addr),
}

fn embedded(address: Ipv6Addr) -> Option<Embedded> {
    let bits = address.to_bits();
    let (v4, given) = match address.segments() {
        // How a dual-stack listener shows an IPv4 peer.
        [0, 0, 0, 0, 0, 0xffff, ..] => {
            return Some(Embedded::Routed(Ipv4Addr::from_bits(bits as u32)));
        }
        // NAT64 (RFC 6052) and the older stateless translation (RFC 2765).
        [0x64, 0xff9b, 0, 0, 0, 0, ..] | [0, 0, 0, 0, 0xffff, 0, ..] => (bits, bits),
        // A site's own NAT64 (RFC 8215). Only with a /96 are any of the last 24 bits set; with a
        // shorter prefix, the address does not show where the IPv4 address is.
        [0x64, 0xff9b, 1, ..] if bits & 0xff_ffff == 0 => return Some(Embedded::Unproven(address)),
        [0x64, 0xff9b, 1, ..] => (bits, bits),
        // 6to4 (RFC 3056).
        [0x2002, ..] => (bits >> 80, bits >> 80 << 80),
        // Teredo (RFC 4380) inverts the address. The host picks its server, flags and port.
        [0x2001, 0, ..] => (!bits, bits >> 96 << 96 | bits & 0xffff_ffff),
        _ => return None,
    };
    let v4 = Ipv4Addr::from_bits(v4 as u32);
    let routed = !is_private(v4.into()) && (1..224).contains(&v4.octets()[0]);
    Some(if routed { Embedded::Routed(v4) } else { Embedded::Unproven(Ipv6Addr::from_bits(given)) })
}

/// Whether `address` cannot have come from the internet.
#[inline]
pub(crate) fn is_private(address: IpAddr) -> bool {
    match address {
        // Private, loopback, carrier-grade NAT and link-local. One `match` rejects the rest by their first byte.
        IpAddr::V4(v4) => matches!(
            v4.octets(),
            [10 | 127, ..]
                | [172, 16..32, ..]
                | [192, 168, ..]
                | [100, 64..128, ..]
                | [169, 254, ..]
        ),
        IpAddr::V6(v6) => v6.is_unique_local() || v6.is_loopback() || v6.is_unicast_link_local(),
    }
}

/// Whether `address`, or the IPv4 address that it carries, is in one of `ranges`. This is for
/// imposing a limit: trust and exemptions go by the address alone.
pub(crate) fn is_within(address: IpAddr, ranges: &[IpNet]) -> bool {
    let caller = Prefixes::EXACT.key(address);
    ranges.iter().any(|range| range.contains(&address) || range.contains(&caller))
}

/// Reads an address or a CIDR range. The error says what to write.
pub(crate) fn parse_range(text: &str) -> Result<IpNet, &'static str> {
    let range = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    range.map(unmapped).map_err(|_| "write one address or range, like \"10.0.0.0/8\"")
}

/// Addresses are unmapped before they are compared, so a mapped range would never match.
pub(crate) fn unmapped(range: IpNet) -> IpNet {
    if let IpNet::V6(v6) = range
        && let (Some(v4), Some(prefix)) =
            (v6.addr().to_ipv4_mapped(), v6.prefix_len().checked_sub(96))
        && let Ok(unmapped) = Ipv4Net::new(v4, prefix)
    {
        return unmapped.into();
    }
    range
}
