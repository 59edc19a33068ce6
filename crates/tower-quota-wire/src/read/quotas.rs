//! Reading the quotas that have a place for each figure.

use std::cmp::Reverse;
use std::time::Duration;

use super::ietf::window_of;
use super::quota_shape::QuotaShape;
use super::reported::Reported;
use super::response::Response;
use super::values;

/// A place that one shape has read is passed over by the later ones, so that a user's row can
/// correct a built-in one.
pub(super) fn read<'s>(
    shapes: impl Iterator<Item = &'s QuotaShape>,
    response: &Response<'_>,
) -> Vec<Reported> {
    let (mut quotas, mut taken) = (Vec::new(), Vec::new());
    for shape in shapes {
        if taken.contains(&&shape.count) {
            continue;
        }
        let found = shape.read(response);
        if !found.is_empty() {
            taken.push(&shape.count);
            quotas.extend(found);
        }
    }
    quotas
}

impl QuotaShape {
    /// One quota for each value of the count.
    fn read(&self, response: &Response<'_>) -> Vec<Reported> {
        let found = response.labelled(&self.count);
        // Another API may use the same header for something else.
        if !found.len().is_multiple_of(self.known_windows.len().max(1)) {
            return Vec::new();
        }
        let read = found
            .iter()
            .enumerate()
            .map(|(index, (label, value))| self.one(response, index, label, value));
        read.flatten().collect()
    }

    /// Where a header has several values, a figure goes with the one in the same position.
    fn one(
        &self,
        response: &Response<'_>,
        index: usize,
        label: &str,
        value: &str,
    ) -> Option<Reported> {
        let beside = |place: &String| response.values(place).take(index + 1).last();
        let text = |places: &[String]| places.iter().find_map(beside);
        let count = |places: &[String]| values::count(&text(places)?);
        let time = |(place, unit): &(String, Duration)| response.time(&beside(place)?, *unit);
        let (label, remaining, limit) = self.figures(label, value, count(&self.limit))?;
        let rate =
            text(&self.refill).and_then(|rate| values::number(&rate)).filter(|&rate| rate > 0.0);
        let refills_in = self.refills_in.or_else(|| values::span(limit? as f64 / rate?));
        let until_full = || {
            let spent = limit?.checked_sub(remaining)? as f64 / limit?.max(1) as f64;
            values::span(refills_in?.as_secs_f64() * spent)
        };
        let known_window = self.known_windows.iter().cycle().nth(index).copied();
        let window = refills_in
            .or_else(|| self.window_length.iter().find_map(time).filter(|span| !span.is_zero()))
            .or_else(|| self.window.iter().find_map(|header| window_of(response, header, limit?)))
            .or(known_window);
        let by_the_clock = || response.rest_of(window.filter(|_| self.on_the_clock)?);

        let given_name = text(&self.name);
        let own_name = self.known_name.as_deref().or(self.unit.as_deref());
        let name = given_name.as_deref().or(own_name).unwrap_or(label);
        let named = match known_window.filter(|_| self.known_windows.len() > 1) {
            Some(window) => Reported::named(&with_length(name, window)),
            None => Reported::named(name),
        };
        let quota = Reported {
            limit,
            remaining: Some(remaining),
            window,
            reset: self.reset.iter().find_map(time).or_else(until_full).or_else(by_the_clock),
            cost: count(&self.cost),
            gradual: self.gradual,
            per_object: text(&self.object).is_some(),
            per_model: self.per_model,
            ..named
        };
        Some(match &self.unit {
            Some(unit) => quota.in_unit(unit),
            None => quota,
        })
    }

    /// The name, what is left and the limit, from one value of the count.
    fn figures<'v>(
        &self,
        label: &'v str,
        value: &'v str,
        limit: Option<u64>,
    ) -> Option<(&'v str, u64, Option<u64>)> {
        let (name, count, limit) = match (value.split_once(';'), value.split_once('/')) {
            _ if values::count(value).is_some() => (label, values::count(value)?, limit),
            (Some((name, count)), _) => (name, values::count(count)?, None),
            (None, Some((used, size))) => {
                let size = values::count(size).filter(|&size| size > 0)?;
                return Some((label, size.saturating_sub(values::count(used)?), Some(size)));
            }
            (None, None) => return None,
        };
        let limit = limit.or(self.known_limit);
        Some((name, if self.counts_used { limit?.saturating_sub(count) } else { count }, limit))
    }
}

/// As in `read-15m`.
fn with_length(name: &str, window: Duration) -> String {
    let millis = window.as_millis();
    let units = [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m"), (1000, "s")];
    let (size, unit) =
        units.into_iter().find(|(size, _)| millis.is_multiple_of(*size)).unwrap_or((1, "ms"));
    let dash = if name.is_empty() { "" } else { "-" };
    format!("{name}{dash}{}{unit}", millis / size)
}

/// Keeps the strictest of the reports that have one name and partition.
pub(super) fn without_repeats(quotas: Vec<Reported>) -> Vec<Reported> {
    let room = |quota: &Reported| (quota.remaining.unwrap_or(u64::MAX), Reverse(quota.reset));
    let mut kept: Vec<Reported> = Vec::with_capacity(quotas.len());
    for quota in quotas {
        match kept
            .iter_mut()
            .find(|other| other.name == quota.name && other.partition == quota.partition)
        {
            Some(other) if room(&quota) < room(other) => *other = quota,
            Some(_) => {}
            None => kept.push(quota),
        }
    }
    kept
}
