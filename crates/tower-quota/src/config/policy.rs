//! Making a policy, in code or from a file. Its settings are in [`definition`](super::definition).

use serde_json::json;
use tower_quota_core::{Algorithm, Limit};

use super::definition::Policy;
use super::file::field::{Field, Read, Surroundings};
use super::file::node::Node;
use super::table::{self, Section};
use super::when::Condition;

impl Policy {
    /// A token bucket by address, for every request. The name is public: clients see it.
    pub fn new(name: impl Into<String>, limit: Limit) -> Self {
        Self { name: name.into(), limit, ..Self::defaults() }
    }

    /// A policy that finds the service's capacity by itself, and sheds what is beyond it. For a
    /// ceiling, give [`Policy::new`] a [`Limit::at_once`] and set the algorithm.
    pub fn adaptive(name: impl Into<String>) -> Self {
        Self::new(name, Limit::ANY_AT_ONCE).algorithm(Algorithm::Adaptive)
    }

    /// A policy that refuses every request that it applies to, with 403.
    pub fn blocked(name: impl Into<String>) -> Self {
        Self::new(name, Limit::BLOCKED)
    }

    /// Begins another set of conditions. The policy applies if all of one set hold.
    pub fn or_when(self, identity: impl Into<String>, condition: Condition) -> Self {
        Self { when: self.when.or(identity, condition), ..self }
    }

    pub(super) fn read(field: &Field<'_>) -> Read<Self> {
        // The name is found first, so that every error in the policy can give it.
        let place = match field.get("name")?.map(|name| name.node) {
            Some(Node::Text(name)) => field.place.clone().in_policy(name),
            _ => field.place.clone(),
        };
        let surroundings = Surroundings {
            counts_bytes: field.get("count_bytes")?.is_some(),
            ..field.surroundings
        };
        let field = Field { place, surroundings, ..*field };
        let policy: Self = table::read(&field, &[])?;
        field.need("name", "\"per-ip\"")?;
        if !policy.is_adaptive() {
            field.need("limit", "\"100/min\"")?;
        }
        Ok(policy)
    }

    pub(super) fn schema() -> serde_json::Value {
        let mut schema = table::schema::<Self>(&["name"]);
        let is_adaptive = json!({ "required": ["algorithm"], "properties": { "algorithm": { "const": "adaptive" } } });
        let has_limit = json!({ "required": ["limit"], "properties": { "limit": { "not": { "type": "null" } } } });
        schema["anyOf"] = json!([is_adaptive, has_limit]);
        schema
    }
}
