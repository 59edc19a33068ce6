//! The seam before matching, for policies with `[jwt]`: the request's bearer token is verified once.

use std::sync::Arc;

use tower_quota_core::Answer;

use super::Limiter;
use super::admit::{Decided, resolved};
use super::compiled::Compiled;
use super::state::{Asker, OwnedAsker, Unannounced};
use crate::jwt::{Checked, Claims, TokenError};
use crate::matching::{Fault, Head, OwnedHead};

impl Limiter {
    /// Says why `token` would give no identity, if it would not. It waits for keys that are being loaded.
    #[cfg(feature = "jwt")]
    pub async fn verify_token(&self, token: &str) -> Result<(), TokenError> {
        let compiled = self.compiled();
        let verifier = compiled.verifier.as_ref().ok_or(TokenError::NoVerifier)?;
        let check = || verifier.check(token.as_bytes(), &|| None);
        if let Checked::AwaitsKeys(loaded) = check() {
            loaded.await;
        }
        match check() {
            Checked::Valid(_) => Ok(()),
            Checked::Failed(error) => Err(error),
            Checked::AwaitsKeys(_) | Checked::Unchecked => Err(TokenError::UnknownKey),
        }
    }

    /// A token in doubt must not pass for an absent one, since the app may accept it. So where a policy would
    /// read it, the request is refused.
    #[inline(never)]
    pub(super) fn decide_with_token(
        &self,
        state: Unannounced,
        head: &Head<'_>,
        asker: Asker<'_>,
        may_wait: bool,
    ) -> Answer<Decided> {
        let (compiled, matcher) = (&state.compiled, &state.compiled.matcher);
        let (claims, unmatched) = match compiled.check_token(head) {
            Some(Checked::Valid(claims)) => (Some(claims), None),
            Some(Checked::AwaitsKeys(loaded)) if may_wait => {
                let (limiter, head, asker) =
                    (self.clone(), OwnedHead::new(head), OwnedAsker::new(asker));
                return Answer::Pending(Box::pin(async move {
                    loaded.await;
                    let decided =
                        limiter.decide_with_token(state, &head.head(), asker.get(), false);
                    resolved(decided).await
                }));
            }
            Some(Checked::Failed(_) | Checked::AwaitsKeys(_)) => (None, None),
            Some(Checked::Unchecked) => (None, matcher.needs_claims(head, |_| Fault::BadTokens)),
            None => {
                (None, matcher.needs_claims(head, |name| Fault::IdentityAmbiguous(name.into())))
            }
        };
        match unmatched {
            Some(unmatched) => Answer::Ready(Err(state.refuse_unmatched(*unmatched))),
            None => self.decide_in(state, &head.with_claims(claims.as_ref()), asker),
        }
    }
}

impl Compiled {
    /// `None` if the request has several tokens that differ.
    fn check_token(&self, head: &Head<'_>) -> Option<Checked> {
        let mut tokens = head.bearer_tokens();
        let (Some(verifier), Some(token)) = (&self.verifier, tokens.next()) else {
            return Some(Checked::Failed(TokenError::Malformed));
        };
        let sender = || self.matcher.sender(head, self.source.settings().client_ip.ipv6_prefix);
        tokens.all(|other| other == token).then(|| verifier.check(token, &sender))
    }

    pub(super) fn claims(&self, head: &Head<'_>) -> Option<Arc<Claims>> {
        if let Checked::Valid(claims) = self.check_token(head)? { Some(claims) } else { None }
    }
}
