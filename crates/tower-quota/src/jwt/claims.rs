//! The claims of a verified token that some identity reads.

use std::sync::Arc;

#[derive(Default)]
pub(crate) struct Claims {
    /// Each claim's name with one value. A claim that is a list has a pair for each item.
    pairs: Vec<(Arc<str>, Box<[u8]>)>,
    /// The names of those that are the JSON value `false`.
    false_claims: Vec<Arc<str>>,
}

impl Claims {
    pub(crate) fn values(&self, claim: &str) -> impl Iterator<Item = &[u8]> {
        self.pairs.iter().filter(move |(name, _)| **name == *claim).map(|(_, value)| &**value)
    }

    pub(crate) fn is_false(&self, claim: &str) -> bool {
        self.false_claims.iter().any(|name| **name == *claim)
    }
}

#[cfg(feature = "jwt")]
mod reading {
    use std::sync::Arc;

    use serde_json::Value;

    use super::Claims;

    impl Claims {
        pub(in crate::jwt) fn read(payload: &Value, wanted: &[Arc<str>]) -> Self {
            let mut claims = Self::default();
            for name in wanted {
                let values = match find(payload, name) {
                    Some(Value::Array(items)) => items,
                    Some(one) => std::slice::from_ref(one),
                    None => &[],
                };
                let texts = values.iter().filter_map(text);
                claims.pairs.extend(texts.map(|text| (Arc::clone(name), text.into_bytes().into())));
                if matches!(values, [Value::Bool(false)]) {
                    claims.false_claims.push(Arc::clone(name));
                }
            }
            claims
        }
    }

    /// A dot leads into an object, unless it is part of a name, as in `https://example.com/tenant`.
    fn find<'a>(object: &'a Value, path: &str) -> Option<&'a Value> {
        let nested = |(dot, _)| find(object.get(&path[..dot])?, &path[dot + 1..]);
        object.get(path).or_else(|| path.rmatch_indices('.').find_map(nested))
    }

    fn text(value: &Value) -> Option<String> {
        match value {
            Value::String(text) => Some(text.clone()),
            Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
            Value::Null | Value::Array(_) | Value::Object(_) => None,
        }
    }
}
