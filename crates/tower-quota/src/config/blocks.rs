//! The settings `block_for` and `forget_after`.

use std::time::Duration;

use tower_quota_core::parse_duration;

use super::definition::Policy;
use super::error::{Checked, Place};
use super::file::field::{Field, Read};
use super::kind::{Custom, Kind, NonEmpty, Span};

/// Each call to Redis carries the list.
const MAX_BLOCKS: usize = 32;
const DAY: Duration = Duration::from_secs(86_400);

pub(super) const FIRST_BLOCK: Custom<Option<Duration>> = Custom {
    schema: || NonEmpty(Span).schema(None),
    ..Custom::text(|field| Ok(field.non_empty_list(block)?.first().copied()))
};
pub(super) const LATER_BLOCKS: Custom<Vec<Duration>> =
    Custom::text(|field| Ok(field.non_empty_list(block)?.into_iter().skip(1).collect()));

fn block(field: &Field<'_>) -> Read<Duration> {
    field.place.require(
        !field.text().is_ok_and(is_rising_list),
        "write blocks that grow as a list, like [\"1min\", \"10min\"]",
    )?;
    field.duration()
}

/// Whether it is like `1min 10min`, which would be added up as `1h 30min` is.
fn is_rising_list(text: &str) -> bool {
    let unit = text.find(char::is_alphabetic).unwrap_or(text.len());
    let Some(second) = text[unit..].find(|c: char| c.is_ascii_digit()) else { return false };
    let (first, rest) = text.split_at(unit + second);
    let span = |text: &str| parse_duration(&text.replace(',', " "));
    matches!((span(first), span(rest)), (Ok(first), Ok(rest)) if first <= rest)
}

impl Policy {
    /// How long a refusal keeps the key refused; no longer than needed by default. Whoever can
    /// spend another caller's key can lock that caller out.
    pub fn block_for(self, block_for: Duration) -> Self {
        self.growing_blocks([block_for])
    }

    /// How long a key's first block lasts, its second, and so on, as a list for `block_for` says in a file. The
    /// last repeats.
    pub fn growing_blocks(self, blocks: impl IntoIterator<Item = Duration>) -> Self {
        let mut blocks = blocks.into_iter();
        Self { block_for: blocks.next(), later_blocks: blocks.collect(), ..self }
    }

    /// The length of each block, from the first.
    pub fn blocks(&self) -> impl Iterator<Item = Duration> {
        self.block_for.into_iter().chain(self.later_blocks.iter().copied())
    }

    /// How long a key with this many `earlier` offences is blocked for its next.
    pub fn block_after(&self, earlier: usize) -> Option<Duration> {
        self.blocks().take(earlier.saturating_add(1)).last()
    }

    /// How long after its last block a key's offences are forgotten.
    pub fn effective_forget_after(&self) -> Duration {
        self.forget_after.unwrap_or(DAY)
    }
}

/// Whether some offence now costs a longer block.
pub(super) fn has_longer_block(old: &Policy, new: &Policy) -> bool {
    (0..MAX_BLOCKS).any(|earlier| new.block_after(earlier) > old.block_after(earlier))
}

pub(super) fn remembers_longer(old: &Policy, new: &Policy) -> bool {
    let grows = |policy: &Policy| !policy.later_blocks.is_empty();
    grows(old) && grows(new) && new.effective_forget_after() > old.effective_forget_after()
}

pub(super) fn check_blocks(policy: &Policy, place: &Place) -> Checked {
    let (list, blocks) = (place.setting("block_for"), policy.blocks().collect::<Vec<_>>());
    list.require(
        policy.block_for.is_some() || blocks.is_empty(),
        "there are later blocks but no first one; use `growing_blocks`",
    )?;
    list.require(blocks.len() <= MAX_BLOCKS, "give at most 32 lengths; the last one repeats")?;
    for (index, block) in blocks.iter().enumerate() {
        let place = list.item(index);
        Span.check(block, &place)?;
        place.require(!block.is_zero(), "a block of no length does nothing; drop this setting")?;
        place.require(
            blocks[..index].last() <= Some(block),
            "this block is shorter than the one before; list them from the shortest",
        )?;
    }
    let quiet = place.setting("forget_after");
    quiet.require(
        policy.forget_after.is_none() || blocks.len() > 1,
        "only blocks that grow count offences; write a list like block_for = [\"1min\", \"1h\"], or drop this setting",
    )?;
    quiet.require(
        policy.forget_after != Some(Duration::ZERO),
        "offences that are forgotten at once never make a block longer; write more than 0",
    )
}
