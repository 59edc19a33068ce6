use std::borrow::Cow;
use std::fmt;
use std::net::IpAddr;

/// One part of a key's value. An address never equals a value, whatever the value's bytes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum KeyPart<'a> {
    /// A client's address, already cut to its prefix.
    Address(IpAddr),
    /// Anything else: an identity, a route or a method.
    Value(Cow<'a, [u8]>),
}

impl KeyPart<'_> {
    /// Feeds the part to a hash, behind its kind and length so that no two keys read alike.
    ///
    /// The hashes in Redis are made from these bytes: changing them orphans stored state.
    #[inline(always)]
    pub fn write(&self, mut hash: impl FnMut(&[u8])) {
        match self {
            Self::Address(IpAddr::V4(address)) => {
                let [a, b, c, d] = address.octets();
                hash(&[4, a, b, c, d]);
            }
            Self::Address(IpAddr::V6(address)) => {
                hash(&[6]);
                hash(&address.octets());
            }
            Self::Value(bytes) => {
                hash(&((bytes.len() as u64) << 8).to_le_bytes());
                hash(bytes);
            }
        }
    }

    /// A copy that borrows nothing.
    pub fn into_owned(self) -> KeyPart<'static> {
        match self {
            Self::Address(address) => KeyPart::Address(address),
            Self::Value(bytes) => KeyPart::Value(bytes.into_owned().into()),
        }
    }
}

impl<'a> From<&'a str> for KeyPart<'a> {
    #[inline]
    fn from(text: &'a str) -> Self {
        Self::Value(text.as_bytes().into())
    }
}

/// Shows the kind alone, since a value may be a credential.
impl fmt::Debug for KeyPart<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Address(_) => "Address(..)",
            Self::Value(_) => "Value(..)",
        })
    }
}

/// A key as a store sees it. It is made by [`Counters::hash`](crate::Counters::hash), and means
/// nothing to another store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct KeyHash(pub [u64; 2]);

impl KeyHash {
    /// Its bytes, as they stand in the ids of [records](crate::Record).
    #[inline]
    pub fn to_bytes(self) -> [u8; 16] {
        (u128::from(self.0[0]) << 64 | u128::from(self.0[1])).to_be_bytes()
    }

    /// The reverse of [`to_bytes`](Self::to_bytes).
    pub fn from_bytes(bytes: [u8; 16]) -> Self {
        let bits = u128::from_be_bytes(bytes);
        Self([(bits >> 64) as u64, bits as u64])
    }
}
