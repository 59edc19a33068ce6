//! Which policies cover which routes: known for a route that has been answered, and inferred for a
//! new one from its neighbours.

use std::collections::HashMap;
use std::hash::BuildHasher;

const MAX_NODES: usize = 2048;
const MAX_DEPTH: usize = 12;

/// A request's method and path, as hashes.
#[derive(Clone, Debug)]
pub(crate) struct Route {
    /// One for the method, then one for each longer prefix of the path, then one for its end.
    prefixes: Vec<u64>,
    /// The path up to its first id, such as `/channels/42`.
    pub(super) object: u64,
    path: String,
}

impl Route {
    pub(crate) fn new(method: &str, path: &str, hasher: &impl BuildHasher) -> Self {
        let is_id = |segment: &str| {
            let digits = segment.bytes().filter(u8::is_ascii_digit).count();
            digits == segment.len() || digits > 0 && segment.len() >= 8
        };
        let (mut prefixes, mut object, mut found) = (vec![hasher.hash_one(method)], 0, false);
        for segment in
            path.split('/').filter(|segment| !segment.is_empty()).take(MAX_DEPTH).chain([""])
        {
            prefixes.push(hasher.hash_one((prefixes.last(), segment)));
            if !found {
                (object, found) = (hasher.hash_one((object, segment)), is_id(segment));
            }
        }
        Self { prefixes, object, path: path.to_ascii_lowercase() }
    }

    pub(super) fn id(&self) -> u64 {
        self.prefixes[self.prefixes.len() - 1]
    }

    /// Whether a word of a refusal's scope names something in the path, as `order` does in `/orders/7`.
    pub(super) fn names(&self, word: &str) -> bool {
        let word = word.to_ascii_lowercase();
        let word = word.trim_end_matches("id").trim_end_matches(['_', '-']);
        word == "route"
            || word.len() > 2 && self.path.split('/').any(|segment| segment.starts_with(word))
    }
}

#[derive(Debug, Default)]
pub(super) struct Coverage(HashMap<u64, Node>);

#[derive(Debug)]
struct Node {
    /// The policies on every route seen below this prefix.
    policies: Vec<u64>,
    first_child: u64,
    /// Routes part here, so what they have in common probably holds for a new one too.
    forks: bool,
}

impl Coverage {
    pub(super) fn learn(&mut self, route: &Route, policies: &[u64]) {
        if self.0.len() >= MAX_NODES {
            // The forks are few, and are what covers all the single routes that are dropped.
            self.0.retain(|_, node| node.forks);
            if self.0.len() >= MAX_NODES / 2 {
                self.0.clear();
            }
        }
        for pair in route.prefixes.windows(2) {
            let node = self.0.entry(pair[0]).or_insert_with(|| Node {
                policies: policies.to_vec(),
                first_child: pair[1],
                forks: false,
            });
            node.policies.retain(|policy| policies.contains(policy));
            node.forks |= node.first_child != pair[1];
        }
        self.0
            .insert(route.id(), Node { policies: policies.to_vec(), first_child: 0, forks: false });
    }

    pub(super) fn known(&self, route: &Route) -> Option<&[u64]> {
        self.0.get(&route.id()).map(|node| &*node.policies)
    }

    /// Whether every route seen so far has `policy`.
    pub(super) fn is_universal(&self, policy: u64) -> bool {
        self.0.values().all(|node| node.policies.contains(&policy))
    }

    pub(super) fn inferred(&self, route: &Route) -> Option<&[u64]> {
        route
            .prefixes
            .iter()
            .rev()
            .filter_map(|prefix| self.0.get(prefix))
            .find(|node| node.forks)
            .map(|node| &*node.policies)
    }
}
