//! A record as one line for a person. Any field may hold a sandbox's text.

use bulkhead_plan::event::Reason;
use serde::Deserialize;
use serde_json::Value;

use crate::output::{shell_word, shown};
use crate::show::size;

/// Whether it is a step of a connection that passed, and adds nothing to the connection's row.
pub fn is_routine(record: &Value) -> bool {
    record["decision"]["allowed"] == true
        && (record["kind"] == "address"
            || record["kind"] == "server_name"
            || record["place"] == "body")
}

pub fn row(record: &Value) -> String {
    let time = text(&record["time"]).chars().take(23).collect::<String>().replace('T', " ");
    let verdict = match record["decision"]["allowed"].as_bool() {
        Some(true) => "allow",
        Some(false) => "DENY",
        None => "",
    };
    let details = details(record);
    let details: Vec<_> = details.iter().filter(|it| !it.is_empty()).map(String::as_str).collect();
    shown(format!("{time}  {:<11} {verdict:<5}  {}", text(&record["kind"]), details.join("  ")))
}

fn details(record: &Value) -> Vec<String> {
    let field = |name: &str| text(&record[name]);
    let labelled = |label: &str, value: &Value| match text(value) {
        value if value.is_empty() => value,
        value => format!("{label}{value}"),
    };
    match &*field("kind") {
        "start" => vec![
            field("name"),
            labelled("in ", &record["plan"]["workspace"]["path"]),
            labelled("for ", &record["plan"]["parent"]["name"]),
        ],
        "nested" => vec![field("name")],
        "tool" => {
            let input = record["input"].as_object().into_iter().flat_map(|it| it.values());
            [field("tool")].into_iter().chain(input.map(text)).chain([field("error")]).collect()
        }
        "command" => {
            let words = record["argv"].as_array().into_iter().flatten();
            vec![words.map(|word| shell_word(text(word))).collect::<Vec<_>>().join(" ")]
        }
        "exit" | "ended" => {
            vec![labelled("status ", &record["exit"]["code"]), text(&record["exit"]["reason"])]
        }
        "suppressed" => vec![format!("{} further denials", field("count"))],
        _ => {
            let bytes =
                |name: &str| record[name].as_u64().map(|count| format!("{name} {}", size(count)));
            let reason =
                Reason::deserialize(&record["decision"]["reason"]).map(|it| it.to_string());
            let rule = text(&record["decision"]["rule"]) + &field("request_rule");
            vec![
                field("host") + &labelled(":", &record["port"]),
                field("record"),
                format!("{} {}", field("method"), field("path")).trim().into(),
                field("secret") + &labelled(" in ", &record["place"]),
                labelled("with the login ", &record["login"]),
                labelled("named ", &record["claimed"]),
                labelled("at ", &record["address"]),
                field("change") + &field("body"),
                bytes("sent").unwrap_or_default(),
                bytes("received").unwrap_or_default(),
                reason
                    .map(|it| {
                        if rule.is_empty() { format!("({it})") } else { format!("({it}: {rule})") }
                    })
                    .unwrap_or_default(),
                field("error"),
            ]
        }
    }
}

fn text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}
