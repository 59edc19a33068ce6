//! The fields and codes that Rust and the main script exchange, each defined here and nowhere else.
//!
//! The Lua files write them as `Term.Capacity`, and [`with_numbers`] puts the number in its place. `Term.LEN` is
//! how many there are, and `Time.NEVER` is the end of a lifetime.

use tower_quota_core::Micros;

/// An enum whose variants are numbered in order from `$first`, with their names for Lua.
macro_rules! numbered {
    ($($(#[$about:meta])* $group:ident from $first:literal { $($(#[$doc:meta])* $name:ident,)* })*) => {
        $(
            $(#[$about])*
            #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
            pub(crate) enum $group { $($(#[$doc])* $name,)* }

            impl $group {
                /// In the order of their numbers.
                pub(crate) const ALL: [Self; [$(Self::$name),*].len()] = [$(Self::$name),*];
            }

            impl From<$group> for u64 {
                fn from(name: $group) -> u64 {
                    name as u64 + $first
                }
            }
        )*

        fn names() -> Vec<(String, u64)> {
            let mut names = Vec::new();
            $(
                names.extend($group::ALL.map(|name| (format!("{}.{name:?}", stringify!($group)), name.into())));
                names.push((concat!(stringify!($group), ".LEN").to_owned(), $group::ALL.len() as u64));
            )*
            names
        }
    };
}

numbered! {
    /// The script's arguments.
    Argv from 1 {
        /// A flat list. For each operation: its `Op`, how many charges it has, the `Part`s of each, and then its
        /// `Detail`s or, for `Op.Plain`, how many equal requests it stands for.
        Operations,
        /// A list of `Term`s for each kind of charge.
        Terms,
        /// So many keys hold values. The last of them is the journal, and sorted sets follow.
        Values,
        /// The time in a simulation, or 0.
        Now,
        /// The call's number, for the journal.
        Number,
        /// The name of this process.
        Process,
    }

    /// Those before `Reset` read the key's spending, and those after `Peek` need its notes.
    Op from 0 { Plain, Admit, Peek, Settle, Cancel, Spend, Block, Unblock, Excuse, Offences, Restore, Refund, Reset, Release, Renew, }

    /// Where a charge has its terms and its keys. `Notes` is 0 if it has none.
    Part from 0 { Terms, Value, Sets, Notes, }

    /// `Op.Restore` has a tally in `Amount`, `Generation`, `Time` and `Mark`, and in `Id` the last time at which
    /// Redis is known to have had all its data. `Op.Reset` and `Op.Unblock` have a `Time` if they repeat one from then.
    /// `Op.Offences` has their count in `Amount`, and the `Time` at which that was known. `Op.Block` has the
    /// `Time` at which it began.
    Detail from 0 {
        /// Of a slot or a waiter.
        Id,
        /// That of the receipt, or when a waiter arrived.
        Time,
        Mark,
        Generation,
        Amount,
        /// When a change was made, or a block, an excuse or the memory of offences ends; 0 for now.
        Happened,
    }

    /// An algorithm.
    Kind from 1 { Bucket, Leaky, Fixed, Sliding, Log, Slots, }

    /// A charge with its rule and limit. A flag is 0 or 1.
    Term from 1 {
        Kind,
        Shadow,
        Refundable,
        Queues,
        Count,
        Capacity,
        /// How many units a leaky bucket lets through with no delay.
        AtOnce,
        /// 0 for calendar months and a lifetime.
        Period,
        Cost,
        BlockFor,
        /// A list, or 0 if blocks do not grow.
        LaterBlocks,
        ForgetAfter,
        /// The coarsest part of a unit in which a bucket's level is always whole.
        Grain,
        GrainsInUnit,
        /// How many grains drain in a microsecond.
        Drain,
        ExpectsRefunds,
        LimitsVary,
        MaxQueue,
        Leases,
        KeepsPrevious,
        TracksPending,
        Linger,
        Sliver,
        /// These three are 0 unless the window is from the calendar.
        WindowStart,
        WindowEnd,
        NextWindowEnd,
        /// Each grant's time is followed by the capacity after it.
        EndedGrant,
        CapacityAfterEndedGrant,
        OpenGrant,
        CapacityAfterOpenGrant,
        /// From here on, for a window from the calendar: the rule's number under each other algorithm.
        Siblings,
    }

    /// The first byte of an answer. Only a verdict has `Field`s after it.
    Code from 0 {
        /// The operation has not run, and has to be sent again.
        Again,
        Admitted,
        Committed,
        Refused,
        TooLarge,
        NoRoom,
        StartsBlock,
        /// The operation has nothing to tell.
        Done,
        AgainWithNotes,
        /// Refused, but only because of charges in flight.
        AwaitsRefunds,
    }

    /// The doubles of a verdict.
    Field from 1 {
        /// The wait, or the delay.
        Time,
        Remaining,
        /// For a slot, the place in the queue.
        Reset,
        Period,
        /// For a slot, when the request arrived.
        At,
        Expires,
        Generation,
        Spent,
        Part,
        InFlight,
        BlockedFor,
        Used,
        Previous,
        /// The sum of the refundable charges whose owners are noted.
        Owned,
        Offences,
        /// When those are forgotten.
        OffencesUntil,
    }

    /// The doubles of a stored state, which is also the answer to `Op.Plain`. A change needs a new layout in key names.
    State from 1 { Spent, Part, At, Expires, Blocked, }
}

/// `source` with a number in place of each name.
pub(crate) fn with_numbers(source: &str) -> String {
    let mut names = names();
    names.push(("Time.NEVER".to_owned(), Micros::NEVER.0));
    // One name can begin with another.
    names.sort_by_key(|(name, _)| std::cmp::Reverse(name.len()));
    names
        .iter()
        .fold(source.to_owned(), |source, (name, number)| source.replace(name, &number.to_string()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_script_uses_no_name_that_is_not_defined() {
        let source = super::with_numbers(crate::script::BATCH_SOURCE);
        for (name, _) in super::names() {
            let group = &name[..=name.find('.').unwrap()];
            let is_name = |(at, _)| source[at + group.len()..].starts_with(char::is_alphabetic);
            assert!(!source.match_indices(group).any(is_name), "{group}");
        }
    }
}
