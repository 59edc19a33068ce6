//! What a request asks of the policies that apply to it.

use http::Method;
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
    /// A policy counts the request's body, which may be longer than was charged.
    pub(crate) is_open_ended: bool,
    /// The bytes of the request's body that its charges have paid for.
    pub(crate) upload_bytes: u64,
    /// It is noted only for a request that is not plain.
    pub(crate) method: MethodKind,
    /// For the policies that are watched, and for those under which the caller has no limit to be charged.
    pub(crate) accounts: Vec<Account>,
    pub(crate) unconfirmed: Option<Box<UnconfirmedGrpcMethod>>,
    /// What other [readings](super::readings) of the request ask of the same policies under other keys.
    pub(crate) further: Option<Box<Selection>>,
}

/// The methods whose responses need special handling.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum MethodKind {
    Other,
    /// The body is not sent.
    Head,
    /// A success opens a tunnel.
    Connect,
}

impl MethodKind {
    pub(super) fn of(method: &Method) -> Self {
        match *method {
            Method::HEAD => Self::Head,
            Method::CONNECT => Self::Connect,
            _ => Self::Other,
        }
    }
}

/// One caller under one policy, before any order is applied.
#[derive(Clone)]
pub(crate) struct Account {
    /// If the allowance is not charged, this has the policy's own limit.
    pub(crate) charge: Charge,
    pub(crate) allowance: Allowance,
    pub(crate) is_charged: bool,
    /// Its allowance is to be written down, since support could not work it out from the file.
    pub(crate) is_noted: bool,
    /// The app has given it that allowance.
    pub(crate) is_own: bool,
    pub(crate) key: KeyParts<'static>,
}

impl Selection {
    #[inline]
    pub(crate) fn new() -> Self {
        Self {
            charges: Charges::new(),
            is_plain: true,
            is_open_ended: false,
            upload_bytes: 0,
            method: MethodKind::Other,
            accounts: Vec::new(),
            unconfirmed: None,
            further: None,
        }
    }

    /// Adds what another reading asks of one policy. Under the same key, the higher cost counts.
    pub(super) fn merge(&mut self, mut other: Self, may_have_two_keys: bool) {
        let Some(&mut new) = other.all_charges().next() else { return };
        self.is_plain = false;
        let known = self.all_charges().find(|charge| charge.policy == new.policy);
        match known.map(|charge| charge.key == new.key) {
            None => {
                self.charges.append(&mut other.charges);
                self.charges.sort_by_key(|charge| charge.policy);
                self.accounts.append(&mut other.accounts);
            }
            Some(true) => {
                for charge in self.all_charges().filter(|charge| charge.policy == new.policy) {
                    charge.cost = charge.cost.max(new.cost);
                    charge.priority = charge.priority.min(new.priority);
                }
            }
            Some(false) if may_have_two_keys => {
                self.further.get_or_insert_with(|| Box::new(Self::new())).merge(other, true)
            }
            Some(false) => {}
        }
    }

    /// Its charges, and those that an order could yet make of it.
    pub(crate) fn asked(&self) -> impl Iterator<Item = &Charge> {
        let uncharged = self.accounts.iter().filter(|account| !account.is_charged);
        self.charges.iter().chain(uncharged.map(|account| &account.charge))
    }

    /// Its charges, and the copies in its accounts.
    pub(super) fn all_charges(&mut self) -> impl Iterator<Item = &mut Charge> {
        self.charges.iter_mut().chain(self.accounts.iter_mut().map(|account| &mut account.charge))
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
