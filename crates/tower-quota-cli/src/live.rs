//! A limiter on the store that running servers use.

use std::io::{self, Write};
use std::path::Path;
use std::sync::mpsc;
use std::thread;

use serde_json::Value;
use tokio::runtime::Runtime;
use tower_quota::{Cursor, Limiter, LimiterError, Order, Page, Policy, Settings, Usage};
use tower_quota_describe as describe;

use crate::text::list;
use crate::{Error, load, sentences};

const IN_MEMORY: &str = "counted in each server's memory. To ask a server, give its admin's --url in place of the file \
    (`export` and `import` take none)";

pub(crate) struct Live {
    pub(crate) limiter: Limiter,
    pub(crate) settings: Settings,
    pub(crate) runtime: Runtime,
}

impl Live {
    /// `policy` is the one that will be asked about, if there is one.
    pub(crate) fn open(file: &Path, policy: Option<&str>) -> Result<Self, Error> {
        let settings = load::online(file)?;
        let is_local = policy
            .map(|name| find(&settings, name))
            .transpose()?
            .is_some_and(|policy| policy.local);
        if settings.redis.is_none() && settings.file.path().is_none() {
            return Err(format!(
                "these policies are {IN_MEMORY}, or add `store.file` or [store.redis]"
            )
            .into());
        }
        // Beside Redis, the file may be on another machine.
        let is_here = policy.is_none() && settings.file.path().is_some_and(|path| path.exists());
        let needs_file = is_local || is_here || settings.redis.is_none();
        let visited = load::with_stated_claims(settings.clone());
        let policies = if needs_file { visited } else { visited.no_file() }.visit()?;
        // The store's own warnings say why Redis could not be reached.
        tracing_subscriber::fmt()
            .with_writer(std::io::stderr)
            .with_max_level(tracing_subscriber::filter::LevelFilter::WARN)
            .without_time()
            .with_ansi(false)
            .init();
        let limiter = Limiter::new(policies);
        Ok(Self {
            limiter,
            settings,
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
        })
    }

    pub(crate) fn policy(&self, name: &str) -> Result<&Policy, Error> {
        find(&self.settings, name)
    }

    /// Gives `take` the rows of each page that `read` gives, and prints its warnings. The next page is read meanwhile.
    pub(crate) fn each_page<T: Send>(
        &self,
        read: impl AsyncFn(Cursor) -> Result<Page<T>, LimiterError> + Send,
        mut take: impl FnMut(Vec<T>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (sender, pages) = mpsc::sync_channel(0);
        let read_all = move || {
            let mut next = Some(Cursor::default());
            while let Some(cursor) = next {
                let page = self.runtime.block_on(read(cursor));
                next = page.as_ref().ok().and_then(|page| page.next);
                if sender.send(page).is_err() {
                    break;
                }
            }
        };
        thread::scope(|scope| {
            thread::Builder::new().spawn_scoped(scope, read_all)?;
            for page in pages {
                let page = page?;
                for warning in &page.warnings {
                    let _ = writeln!(io::stderr(), "warning: {warning}");
                }
                take(page.rows)?;
            }
            Ok(())
        })
    }

    /// Whether the policy's spending is in a store that this process can read. Its orders always are.
    fn sees_spending(&self, policy: &Policy) -> bool {
        let has_file = self.limiter.policies().settings().file.path().is_some();
        !policy.is_adaptive() && (has_file || !policy.local)
    }

    /// Takes out of `usage` what only a server's memory could say.
    pub(crate) fn hide_unread(&self, usage: &mut Usage) {
        if self.is_hidden(usage) {
            (usage.standing, usage.refusals) = (None, None);
        }
    }

    pub(crate) fn is_hidden(&self, usage: &Usage) -> bool {
        self.settings.find(&usage.policy).is_some_and(|policy| !self.sees_spending(policy))
    }

    pub(crate) fn usage_json(&self, usage: &Usage) -> Value {
        let mut json = describe::usage_json(usage);
        if self.is_hidden(usage) {
            json["seen"] = Value::Null;
        }
        json
    }

    pub(crate) fn order_line(&self, order: &Order) -> String {
        let terms = describe::order(order, self.settings.find(&order.policy));
        sentences::order_line(&order.policy, &order.caller.to_string(), &terms)
    }

    pub(crate) fn require_spending_visible(&self, policy: &Policy) -> Result<(), Error> {
        if self.sees_spending(policy) {
            Ok(())
        } else {
            Err(format!("this policy is {IN_MEMORY}").into())
        }
    }
}

fn find<'a>(settings: &'a Settings, name: &str) -> Result<&'a Policy, Error> {
    let names = list(settings.policies.iter().map(|policy| &policy.name), "and");
    Ok(settings
        .find(name)
        .ok_or_else(|| format!("there is no policy {name:?}; the file has {names}"))?)
}
