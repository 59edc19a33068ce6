//! Finding the line of a setting in any format: read the text again and fail on purpose at that
//! setting, since every parser can say where it failed.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::node::Node;
use crate::config::Step;
use crate::syntax::word;

/// The index of each entry or item on the way to a setting, as far as the tree has it.
pub(super) fn positions(mut node: &Node, steps: &[Step]) -> Vec<usize> {
    let mut positions = Vec::new();
    for step in steps {
        let found = match (step, node) {
            (Step::Item(index), Node::List(items)) => items.get(*index).map(|item| (*index, item)),
            // One value stands for a list of one.
            (Step::Item(_), _) => continue,
            (Step::Setting(name) | Step::Entry(name), Node::Table(entries)) => {
                let exact = entries.iter().rposition(|(known, _)| known == name);
                let index =
                    exact.or_else(|| entries.iter().position(|(known, _)| word::same(known, name)));
                index.map(|index| (index, &entries[index].1))
            }
            _ => None,
        };
        let Some((index, child)) = found else { break };
        positions.push(index);
        node = child;
    }
    positions
}

/// Fails at the end of these positions. The visitor's defaults do that for any scalar.
pub(super) struct Locate<'a>(pub(super) &'a [usize]);

impl<'de> DeserializeSeed<'de> for Locate<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Locate<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("nothing")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let (&index, rest) = self.0.split_first().unwrap_or((&0, &[]));
        for _ in 0..index {
            list.next_element::<IgnoredAny>()?;
        }
        list.next_element_seed(Locate(rest))?;
        Err(serde::de::Error::custom("here"))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut table: A) -> Result<(), A::Error> {
        let Some((&index, rest)) = self.0.split_first() else {
            return Err(serde::de::Error::custom("here"));
        };
        for _ in 0..index {
            table.next_entry::<String, IgnoredAny>()?;
        }
        if rest.is_empty() {
            return table.next_key_seed(Locate(rest)).map(drop);
        }
        table.next_key::<String>()?;
        table.next_value_seed(Locate(rest))
    }
}
