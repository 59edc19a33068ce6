//! A line's values, sorted by what each is used for.

use smallvec::SmallVec;

use super::format::{Role, Unit};
use super::mapping::{Mapping, Use};
use super::names::Fields;
use super::values;

/// A place for one value of a request. The extras follow.
#[derive(Clone, Copy)]
pub(super) enum Slot {
    Start,
    End,
    Date,
    Peer,
    Client,
    Forwarded,
    /// The header that `[client_ip]` reads, if that is not `X-Forwarded-For`.
    ProxyHeader,
    Request,
    Method,
    Target,
    Query,
    Status,
    Host,
    Duration,
    Only,
    Sign,
    Extras,
}

/// A line's values, by slot.
#[derive(Default)]
pub(super) struct Picked<'a> {
    slots: [Option<(&'a Use, &'a str)>; Slot::Extras as usize],
    extras: Vec<Option<(&'a Use, &'a str)>>,
    pub(super) more_durations: SmallVec<[(Unit, &'a str); 2]>,
}

impl Role {
    pub(super) fn slot(self) -> Slot {
        match self {
            Self::Start => Slot::Start,
            Self::End => Slot::End,
            Self::Date => Slot::Date,
            Self::Peer | Self::PeerAndPort | Self::Viewer => Slot::Peer,
            Self::Client => Slot::Client,
            Self::Forwarded => Slot::Forwarded,
            Self::Request => Slot::Request,
            Self::Method => Slot::Method,
            Self::Target => Slot::Target,
            Self::Query => Slot::Query,
            Self::Status => Slot::Status,
            Self::Host => Slot::Host,
            Self::Duration(_) | Self::MoreDuration(_) => Slot::Duration,
            Self::Only(_) => Slot::Only,
            Self::Sign | Self::Message | Self::SpanKind => Slot::Sign,
        }
    }
}

impl Mapping {
    #[inline]
    pub(super) fn pick<'a>(&'a self, fields: &'a Fields<'_>, picked: &mut Picked<'a>) {
        picked.extras.resize(self.extras, None);
        for (name, value) in fields {
            let value = value.trim_ascii();
            if matches!(value, "" | "-" | "REDACTED") {
                continue;
            }
            for one in self.uses_of(*name) {
                let slot = picked
                    .slots
                    .get_mut(one.slot)
                    .unwrap_or_else(|| &mut picked.extras[one.slot - Slot::Extras as usize]);
                match (one.role, slot) {
                    // A name such as `time` or `client` may be used for something else.
                    (Some(Role::Start | Role::End), _) if !values::may_be_time(value) => {}
                    (Some(Role::Peer), _)
                        if !value.bytes().any(|byte| matches!(byte, b'.' | b':')) => {}
                    (Some(Role::Duration(Unit::Written)), _) if !value.ends_with('s') => {}
                    (Some(Role::MoreDuration(unit)), _) => {
                        picked.more_durations.push((unit, value))
                    }
                    (_, slot) if slot.is_none_or(|(other, _)| one.rank < other.rank) => {
                        *slot = Some((one, value))
                    }
                    _ => {}
                }
            }
        }
    }
}

impl<'a> Picked<'a> {
    pub(super) fn get(&self, slot: Slot) -> Option<(&'a Use, &'a str)> {
        self.slots[slot as usize]
    }

    pub(super) fn text(&self, slot: Slot) -> Option<&'a str> {
        Some(self.get(slot)?.1)
    }

    /// The value in `slot`, if the user has said where it is.
    pub(super) fn given(&self, slot: Slot) -> Option<(&'a Use, &'a str)> {
        self.get(slot).filter(|(one, _)| one.given.is_some())
    }

    pub(super) fn extras(&self) -> impl Iterator<Item = Option<&'a str>> {
        self.extras.iter().map(|slot| Some((*slot)?.1))
    }

    /// The places in `Options::fields` of those that this line has.
    pub(super) fn all_given(&self) -> impl Iterator<Item = usize> {
        self.slots.iter().flatten().filter_map(|(one, _)| one.given)
    }
}
