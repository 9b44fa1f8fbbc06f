//! The JSON Schema of one line, generated from the record types.

use schemars::SchemaGenerator;
use serde_json::{Map, Value, json};

use crate::{FORMAT_VERSION, Rank, Record};

/// The schema that `schemas/trace.schema.json` holds. `x-` keywords give what the MessagePack form adds.
pub fn schema() -> Value {
    let mut generator = SchemaGenerator::default();
    let rank = generator.subschema_for::<Rank>();
    let mut lines = Vec::new();
    for (number, event, fields) in Record::schemas(&mut generator) {
        let mut line = fields.to_value();
        let own = line["properties"].as_object().cloned().unwrap_or_default();
        let mut required = vec![json!("event")];
        let mut properties = Map::from_iter([("event".to_owned(), json!({"const": event}))]);
        if !matches!(event, "run" | "group") {
            required.push(json!("rank"));
            properties.insert("rank".to_owned(), rank.clone().to_value());
        }
        properties.insert("t_ns".to_owned(), json!({"type": ["integer", "null"], "minimum": 0}));
        if own.contains_key("stack") {
            properties.insert("site".to_owned(), json!({"type": ["string", "null"]}));
        }
        required.extend(line["required"].as_array().into_iter().flatten().cloned());
        line["x-number"] = json!(number);
        line["x-fields"] = own.keys().cloned().collect();
        properties.extend(own);
        line["properties"] = properties.into();
        line["required"] = required.into();
        lines.push(line);
    }
    json!({
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": format!("One line of a commtrace trace in JSON Lines, format version {FORMAT_VERSION}"),
        "oneOf": lines,
        "$defs": generator.take_definitions(true),
    })
}
