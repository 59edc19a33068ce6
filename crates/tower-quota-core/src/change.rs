//! What can happen to a key after its request has been decided.

use crate::time::Micros;

/// How a committed charge ends. Either way frees a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// The request ran, at this final price. What still counts of an excess is refunded, and a
    /// shortfall is spent now, even past the limit.
    Price(u64),
    /// The request never ran, so the charge is taken back.
    NeverRan,
}

impl End {
    /// The final price, which is 0 for a request that never ran.
    pub fn price(self) -> u64 {
        if let Self::Price(price) = self { price } else { 0 }
    }
}

/// A change to one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Adjust {
    /// Forgets the spending, the block and the offences. Held slots stay held.
    Reset,
    /// Lifts the block and forgets the offences, and keeps the spending.
    Unblock,
    /// Refuses the key for at least this long from now.
    Block(Micros),
    /// Remembers at least these offences, which were counted elsewhere.
    Offences {
        /// How many blocks the key has had.
        count: u16,
        /// How long from now they are remembered.
        span: Micros,
    },
    /// Lets no refusal start a block for this long from now, since the key's spending includes a
    /// request that was never answered.
    Excuse(Micros),
    /// Spends, even past the limit, what still counts of an amount that was admitted elsewhere.
    Spend {
        /// In the policy's unit.
        amount: u64,
        /// How long ago it was admitted.
        age: Micros,
        /// How long a bucket then needed to refill what had been spent before it.
        refill_delay: Micros,
    },
    /// Gives back an amount that was admitted `age` ago and has no receipt here. A bucket gives back
    /// all of it, and a window or a log what it still holds from that time.
    Refund {
        /// In the policy's unit.
        amount: u64,
        /// How long ago it was admitted.
        age: Micros,
    },
    /// Takes a slot under this id, even past the limit.
    Hold(u64),
    /// Frees the slot that was taken under this id.
    Release(u64),
}

impl Adjust {
    /// Spends `amount` now.
    pub fn spend(amount: u64) -> Self {
        Self::Spend { amount, age: Micros::ZERO, refill_delay: Micros::ZERO }
    }
}
