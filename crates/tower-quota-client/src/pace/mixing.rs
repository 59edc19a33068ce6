//! Noticing that requests which are paced together spend different quotas.

/// One sign can be a change of plan, or one odd answer.
const ENOUGH: u32 = 2;
const MAX_CLIENTS: usize = 64;

#[derive(Debug, Default)]
pub(crate) struct Mixing {
    signs: u32,
    is_reported: bool,
    /// The clients that have been answered although they showed no credential, the latest last.
    clients: Vec<usize>,
}

impl Mixing {
    /// An answer has contradicted the one before it.
    pub(super) fn contradicted(&mut self) {
        self.signs = self.signs.saturating_add(1);
    }

    /// `is_other_quota` if the answer lists none of the policies that the last one to its route did.
    /// Returns whether the answer before it went to another client.
    pub(super) fn answered(&mut self, client: Option<usize>, is_other_quota: bool) -> bool {
        let Some(client) = client.filter(|client| self.clients.last() != Some(client)) else {
            return false;
        };
        if is_other_quota {
            self.contradicted();
        }
        self.clients.retain(|&other| other != client);
        self.clients.drain(..self.clients.len().saturating_sub(MAX_CLIENTS));
        self.clients.push(client);
        self.clients.len() > 1
    }

    /// Warns at once if only other clients' answers hold this one up, since it can send nothing that
    /// would reveal the mix-up.
    pub(crate) fn hold_up(&mut self, client: Option<usize>) {
        if client.is_some_and(|client| !self.clients.is_empty() && !self.clients.contains(&client))
        {
            self.signs = ENOUGH;
        }
    }

    /// True once, when there is enough to say so.
    pub(crate) fn take_warning(&mut self) -> bool {
        self.signs >= ENOUGH && !std::mem::replace(&mut self.is_reported, true)
    }
}
