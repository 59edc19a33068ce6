use std::collections::HashSet;
use std::fmt;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};

/// A value of any format. Unlike `serde_json::Value`, it keeps a setting that is given twice.
#[derive(Debug)]
pub(crate) enum Node {
    Empty,
    Flag(bool),
    /// Text, or the digits of a whole number: `50` and `"50"` read alike.
    Text(String),
    /// The digits of a whole number that was written like `10.0`. It is accepted as a count but not
    /// as text, where `1.0` and `1` differ.
    Whole(String),
    /// No setting takes one.
    Fraction,
    List(Vec<Node>),
    Table(Vec<(String, Node)>),
}

impl Node {
    /// Marks numbers written like `1.000` as fractions, which no setting takes, since that is a thousand in some
    /// countries. Parsers lose the spelling, so this searches the text.
    pub(super) fn reject_dotted_thousands(&mut self, text: &str) {
        let numbers = text.split(|c: char| !c.is_ascii_digit() && c != '.');
        let short = numbers.filter_map(|number| number.strip_suffix(".000"));
        self.mark_as_fractions(&short.filter(|digits| digits.len() <= 3).collect());
    }

    fn mark_as_fractions(&mut self, doubtful: &HashSet<&str>) {
        match self {
            Self::Whole(digits) if doubtful.contains(digits.as_str()) => *self = Self::Fraction,
            Self::List(items) => items.iter_mut().for_each(|item| item.mark_as_fractions(doubtful)),
            Self::Table(entries) => {
                entries.iter_mut().for_each(|(_, node)| node.mark_as_fractions(doubtful))
            }
            _ => {}
        }
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NodeVisitor)
    }
}

struct NodeVisitor;

impl<'de> Visitor<'de> for NodeVisitor {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a setting's value")
    }

    fn visit_unit<E: Error>(self) -> Result<Node, E> {
        Ok(Node::Empty)
    }

    fn visit_none<E: Error>(self) -> Result<Node, E> {
        Ok(Node::Empty)
    }

    fn visit_bool<E: Error>(self, flag: bool) -> Result<Node, E> {
        Ok(Node::Flag(flag))
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<Node, E> {
        Ok(Node::Text(number.to_string()))
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<Node, E> {
        Ok(Node::Text(number.to_string()))
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<Node, E> {
        Ok(if number.fract() == 0.0 { Node::Whole(number.to_string()) } else { Node::Fraction })
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Node, E> {
        Ok(Node::Text(text.trim().to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| list.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Node::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut table: A) -> Result<Node, A::Error> {
        let mut entries = Vec::new();
        while let Some((name, value)) = table.next_entry::<String, Node>()? {
            entries.push((name.trim().to_owned(), value));
        }
        Ok(Node::Table(entries))
    }
}
