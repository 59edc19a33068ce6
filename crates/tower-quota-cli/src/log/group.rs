//! A log's requests, counted by what they have. Whether a group is replayed is known only once the log has ended.

use serde::{Deserialize, Serialize};
use tower_quota::store::Micros;

use super::line::{Parts, Rank, Reading, Request};

const LONG: Micros = Micros::from_seconds(300);
pub(super) const NAMED_LINES: usize = 5;
/// Wrappers combine in thousands of ways, and only so many are told apart.
const MAX_READINGS: usize = 64;

/// What the requests of a group share.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Class {
    pub(super) parts: Parts,
    pub(super) rank: Option<Rank>,
}

/// A line's number among those of all the files, and in its own.
pub(super) type Place = (u64, u64);

#[derive(Default)]
pub(super) struct Group {
    pub(super) class: Class,
    pub(super) requests: u64,
    pub(super) first_lines: Vec<Place>,
    pub(super) readings: Vec<(Reading, u64)>,
    pub(super) forwarded_but_ignored: u64,
    pub(super) long_requests: u64,
    pub(super) has_fractions: bool,
    /// Whether any of the requests has it.
    pub(super) has_status: bool,
    pub(super) has_duration: bool,
    pub(super) has_extras: Vec<bool>,
    /// The hashes of up to two different messages, if the requests are events.
    pub(super) messages: Vec<u64>,
}

impl Group {
    /// The one of `groups` for `class`, which is added if need be.
    #[inline]
    pub(super) fn of(groups: &mut Vec<Self>, class: Class) -> &mut Self {
        let index = groups.iter().position(|group| group.class == class).unwrap_or_else(|| {
            groups.push(Self { class, ..Self::default() });
            groups.len() - 1
        });
        &mut groups[index]
    }

    pub(super) fn add(&mut self, request: &Request<'_>, place: Place) {
        let entry = &request.entry;
        self.requests += 1;
        if self.first_lines.len() < NAMED_LINES {
            self.first_lines.push(place);
            self.has_extras.resize(entry.extras.len(), false);
        }
        self.add_reading(request.reading, 1);
        self.forwarded_but_ignored += u64::from(request.ignores_forwarded);
        self.long_requests += u64::from(entry.duration > Some(LONG.0));
        self.has_fractions |= !request.logged.0.is_multiple_of(Micros::SECOND.0);
        self.has_status |= entry.status.is_some();
        self.has_duration |= entry.duration.is_some();
        for (has, extra) in self.has_extras.iter_mut().zip(&entry.extras) {
            *has |= extra.is_some();
        }
        if let Some(message) = request.event.and_then(|event| event.message) {
            self.add_message(message);
        }
    }

    /// Adds the requests of later lines.
    pub(super) fn merge(&mut self, other: &Self) {
        self.requests += other.requests;
        self.first_lines
            .extend(other.first_lines.iter().take(NAMED_LINES - self.first_lines.len()));
        for &(reading, lines) in &other.readings {
            self.add_reading(reading, lines);
        }
        self.forwarded_but_ignored += other.forwarded_but_ignored;
        self.long_requests += other.long_requests;
        self.has_fractions |= other.has_fractions;
        self.has_status |= other.has_status;
        self.has_duration |= other.has_duration;
        self.has_extras.resize(self.has_extras.len().max(other.has_extras.len()), false);
        for (has, other) in self.has_extras.iter_mut().zip(&other.has_extras) {
            *has |= other;
        }
        for &message in &other.messages {
            self.add_message(message);
        }
    }

    fn add_reading(&mut self, reading: Reading, lines: u64) {
        match self.readings.iter().position(|(known, _)| *known == reading) {
            Some(index) => self.readings[index].1 += lines,
            None if self.readings.len() < MAX_READINGS => self.readings.push((reading, lines)),
            None => {}
        }
    }

    fn add_message(&mut self, message: u64) {
        if self.messages.len() < 2 && !self.messages.contains(&message) {
            self.messages.push(message);
        }
    }
}
