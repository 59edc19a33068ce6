//! What a request asks of the policies that apply to it.

use smallvec::SmallVec;
use tower_quota_core::{Charge, KeyPart, Outcome};

use super::grpc_methods::UnconfirmedGrpcMethod;
use crate::config::Allowance;

pub(crate) type KeyParts<'a> = SmallVec<[KeyPart<'a>; 2]>;
pub(crate) type Charges = SmallVec<[Charge; 3]>;

pub(crate) struct Selection {
    /// In file order.
    pub(crate) charges: Charges,
    /// The request needs nothing but the store's verdict, so the fields below are empty, no charge
    /// has to be ended, and no policy can make it wait.
    pub(crate) is_plain: bool,
    /// For the policies that are watched, and for those under which the caller has no limit to be charged.
    pub(crate) accounts: Vec<Account>,
    pub(crate) unconfirmed: Option<Box<UnconfirmedGrpcMethod>>,
}

/// One caller under one policy, before any order is applied.
#[derive(Clone)]
pub(crate) struct Account {
    /// If the allowance is not charged, this has the policy's own limit.
    pub(crate) charge: Charge,
    pub(crate) allowance: Allowance,
    pub(crate) is_charged: bool,
    pub(crate) key: KeyParts<'static>,
}

impl Selection {
    #[inline]
    pub(crate) fn new() -> Self {
        Self { charges: Charges::new(), is_plain: true, accounts: Vec::new(), unconfirmed: None }
    }

    pub(crate) fn account(&self, charge: &Charge) -> Option<&Account> {
        self.accounts.iter().find(|account| account.charge.policy == charge.policy)
    }

    /// The charge that the store was asked for `account`, and its outcome if there is one.
    #[inline]
    pub(crate) fn decided<'a>(
        &'a self,
        account: &'a Account,
        outcomes: &'a [Outcome],
    ) -> (&'a Charge, Option<&'a Outcome>) {
        match self.charges.iter().position(|charge| charge.policy == account.charge.policy) {
            Some(index) => (&self.charges[index], outcomes.get(index)),
            None => (&account.charge, None),
        }
    }
}
