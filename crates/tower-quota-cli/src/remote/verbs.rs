//! Each support command as requests, and their answers in words.

use std::time::Duration;

use serde_json::{Value, json};
use tower_quota::Order;

use super::client::Client;
use crate::caller::{Arguments, Who};
use crate::sentences::{self, Finding, NEVER_SEEN, NO_ORDERS};
use crate::support::{Ban, Grant, List, Override, Unban};
use crate::text::{number, table};
use crate::{Command, Error, switches, top, why};

pub(super) fn run(command: &Command, client: &Client) -> Result<String, Error> {
    let act = |endpoint, Arguments { who, limit }: &Arguments, terms| {
        act(client, endpoint, who, limit.as_deref(), terms)
    };
    match command {
        Command::Why(arguments) => why(client, arguments),
        Command::Status(caller) => status(client, caller),
        Command::Reset(caller) => act("reset", caller, json!({})),
        Command::Unblock(caller) => act("unblock", caller, json!({})),
        Command::Grant(Grant { caller, amount: None, .. }) => {
            act("revoke-grants", caller, json!({}))
        }
        Command::Grant(Grant { caller, amount, note, .. }) => {
            act("grant", caller, json!({ "amount": amount, "note": note.text }))
        }
        Command::Override(Override { who, limit: None, .. }) => {
            self::act(client, "lift-override", who, None, json!({}))
        }
        Command::Override(Override { who, limit: Some(limit), span, note, .. }) => {
            let terms = json!({ "limit": limit, "for": written(*span), "note": note.text });
            self::act(client, "override", who, None, terms)
        }
        Command::Ban(Ban { caller, reach, span, note }) => {
            let mut terms = json!({ "for": written(*span), "note": note.text });
            if !reach.everywhere {
                return act("ban", caller, terms);
            }
            terms["value"] = caller.who.policy.clone().into();
            client.post("ban-everywhere", &terms)?;
            Ok(sentences::banned_everywhere(caller.who.json))
        }
        Command::Unban(Unban { caller, reach }) if reach.everywhere => {
            unban_everywhere(client, &caller.who)
        }
        Command::Unban(Unban { caller, .. }) => act("unban", caller, json!({})),
        Command::Mode(arguments) => mode(client, arguments),
        Command::List(arguments) => list(client, arguments),
        Command::Top(arguments) => top(client, arguments),
        _ => Err("this command needs a file, and takes no --url".into()),
    }
}

fn written(span: Option<Duration>) -> Option<String> {
    span.map(|span| format!("{}ms", span.as_millis()))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn rows(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn with_caller(who: &Who, own_limit: Option<&str>, mut body: Value) -> Value {
    body["policy"] = who.policy.clone().into();
    body["values"] = who.values.clone().into();
    body["anonymous"] = who.anonymous.into();
    body["plan"] = who.chosen_plan().into();
    body["own_limit"] = own_limit.into();
    body["billing_day"] = who.billing_day.into();
    body["start_date"] = who.start_date.map(|date| date.to_string()).into();
    body
}

fn status(client: &Client, Arguments { who, limit }: &Arguments) -> Result<String, Error> {
    let standing = client.post("status", &with_caller(who, limit.as_deref(), json!({})))?;
    if standing["limit"].is_null() {
        return Err(
            "the policy has not recorded this caller's plan; give --plan NAME, or --no-plan".into(),
        );
    }
    Ok(if who.json { format!("{standing:#}") } else { with_doubt(&standing) })
}

/// The standing in words, and a warning if the caller may be misspelt.
fn with_doubt(standing: &Value) -> String {
    let doubt = if standing["seen"] == true { "" } else { NEVER_SEEN };
    format!("{}{doubt}", text(&standing["text"]))
}

fn act(
    client: &Client,
    endpoint: &str,
    who: &Who,
    own_limit: Option<&str>,
    terms: Value,
) -> Result<String, Error> {
    let done = client.post(endpoint, &with_caller(who, own_limit, terms))?;
    let (message, standing) = (text(&done["message"]), &done["standing"]);
    if standing.is_null() {
        return Err(format!("{message} But its standing cannot be read.").into());
    }
    Ok(match endpoint {
        _ if who.json => format!("{standing:#}"),
        // After these, the store may have nothing on a caller whom it knew.
        "reset" | "unblock" => format!("{message}\n{}", text(&standing["text"])),
        _ => format!("{message}\n{}", with_doubt(standing)),
    })
}

fn why(client: &Client, arguments: &why::Arguments) -> Result<String, Error> {
    let answer = client.post("why", &json!({ "values": arguments.values }))?;
    if arguments.json {
        return Ok(format!("{:#}", answer["standings"]));
    }
    let finding = |standing: &Value| Finding {
        policy: text(&standing["policy"]).to_owned(),
        caller: text(&standing["label"]).to_owned(),
        is_refused: standing["refused"] == true,
        is_plan_known: !standing["limit"].is_null(),
        is_hidden: false,
        lines: text(&standing["text"]).to_owned(),
    };
    Ok(sentences::why(&rows(&answer["standings"]).iter().map(finding).collect::<Vec<_>>()))
}

fn unban_everywhere(client: &Client, who: &Who) -> Result<String, Error> {
    let done = client.post("unban-everywhere", &json!({ "value": who.policy }))?;
    // This fails for a range, which has no standing to show.
    let answer = client.post("why", &json!({ "values": [who.policy] })).unwrap_or_default();
    let orders = rows(&answer["standings"][0]["orders"]).iter();
    let left: Vec<_> =
        orders.filter(|order| order["policy"] == Order::EVERYWHERE).map(order_line).collect();
    Ok(sentences::unbanned_everywhere(who.json, done["changed"] == true, &left))
}

/// The row of one policy in an answer that has a row for each.
fn row_of<'a>(answer: &'a Value, field: &str, policy: &str) -> Result<&'a Value, Error> {
    let found =
        rows(&answer["policies"]).iter().find(|row| text(&row[field]).eq_ignore_ascii_case(policy));
    Ok(found.ok_or_else(|| format!("the server has no policy {policy:?}"))?)
}

fn mode(client: &Client, arguments: &switches::Arguments) -> Result<String, Error> {
    let switches::Arguments { policy, mode, span, lift, note, .. } = arguments;
    let done = match mode {
        Some(mode) => {
            let terms = json!({ "policy": policy, "mode": mode.name(), "for": written(*span), "note": note.text });
            Some(client.post("mode", &terms)?)
        }
        None if *lift => Some(client.post("lift-mode", &json!({ "policy": policy }))?),
        None => None,
    };
    let done = done.map(|done| format!("{}\n", text(&done["message"]))).unwrap_or_default();
    match row_of(&client.get("policies")?, "name", policy) {
        Ok(row) => Ok(done + &sentences::mode(text(&row["mode"]))),
        // A switch can outlive its policy.
        Err(_) if *lift => Ok(done),
        Err(error) => Err(error),
    }
}

fn list(client: &Client, arguments: &List) -> Result<String, Error> {
    let (mut orders, mut next) = (Vec::new(), Some(0));
    while let Some(offset) = next {
        let page = client.get(&format!("orders?offset={offset}"))?;
        orders.extend_from_slice(rows(&page["orders"]));
        next = page["next"].as_u64().filter(|&next| next > offset);
    }
    if let Some(policy) = &arguments.policy {
        row_of(&client.get("policies")?, "name", policy)?;
        orders.retain(|order| sentences::is_listed(text(&order["policy"]), Some(policy)));
    }
    Ok(match arguments.json {
        true => format!("{:#}", Value::from(orders)),
        false if orders.is_empty() => NO_ORDERS.to_owned(),
        false => orders.iter().map(order_line).collect(),
    })
}

fn order_line(order: &Value) -> String {
    sentences::order_line(text(&order["policy"]), text(&order["label"]), text(&order["text"]))
}

fn top(client: &Client, arguments: &top::Arguments) -> Result<String, Error> {
    let answer = client.get("callers")?;
    let lists = row_of(&answer, "policy", &arguments.policy)?;
    let mut lines = format!("On this instance, in the last {} s.\n", answer["seconds"]);
    for (field, heading) in
        [("spending", ["Spends most", "Used"]), ("refused", ["Refused most", "Refused"])]
    {
        let row = |row: &Value| {
            vec![text(&row["label"]).to_owned(), number(row["count"].as_u64().unwrap_or(0))]
        };
        let mut cells = vec![heading.map(str::to_owned).to_vec()];
        cells.extend(rows(&lists[field]).iter().take(arguments.count).map(row));
        if cells.len() > 1 {
            lines += &format!("\n{}", table(&cells));
        }
    }
    Ok(lines)
}
