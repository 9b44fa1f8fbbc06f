//! `trace.schema.json` and the reference in `SPEC.md` follow from the record types.
//!
//! After changing a type, run `UPDATE=1 cargo test -p commtrace-schemas --test generated`.

use std::fmt::Write;
use std::path::Path;

use commtrace_schemas::jsonl;
use serde_json::Value;

const MARKER: &str = "<!-- What follows is generated from the record types. -->\n";

fn assert_current(name: &str, render: impl FnOnce(&str) -> String) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(name);
    let stored = std::fs::read_to_string(&path).unwrap_or_default();
    let current = render(&stored);
    if std::env::var_os("UPDATE").is_some() {
        std::fs::write(&path, current).unwrap();
    } else {
        assert!(stored == current, "{name} is out of date; see the top of {}", file!());
    }
}

#[test]
fn the_json_schema_is_current() {
    assert_current("trace.schema.json", |_| format!("{:#}\n", jsonl::schema()));
}

#[test]
fn the_reference_is_current() {
    assert_current("SPEC.md", |stored| format!("{}{MARKER}{}", stored.split(MARKER).next().unwrap(), reference()));
}

fn reference() -> String {
    let (schema, mut text) = (jsonl::schema(), "\n## Record types\n".to_owned());
    for record in schema["oneOf"].as_array().unwrap() {
        let (number, event) = (&record["x-number"], string(&record["properties"]["event"]["const"]));
        write!(text, "\n### {number} `{event}`\n\n{}\n", string(&record["description"])).unwrap();
        text += &fields(record, record["x-fields"].as_array().unwrap().iter().map(string));
    }
    text += "\n## Field types\n";
    for (name, definition) in schema["$defs"].as_object().unwrap() {
        write!(text, "\n### {name}\n\n{}\n", string(&definition["description"])).unwrap();
        if let Some(properties) = definition["properties"].as_object() {
            text += &fields(definition, properties.keys().cloned());
        } else if let Some(words) = definition["enum"].as_array() {
            let values = words.iter().zip(definition["x-numbers"].as_array().unwrap());
            let values: Vec<_> = values.map(|(word, number)| format!("{number} `{}`", string(word))).collect();
            write!(text, "\n{}.\n", values.join(", ")).unwrap();
        }
    }
    text
}

fn fields(object: &Value, names: impl Iterator<Item = String>) -> String {
    names.fold("\n| Field | Type | Meaning |\n|---|---|---|\n".to_owned(), |table, name| {
        let field = &object["properties"][&name];
        table + &format!("| `{name}` | {} | {} |\n", type_of(field), string(&field["description"]))
    })
}

fn type_of(field: &Value) -> String {
    let nullable = field["anyOf"].is_array() || field["type"].is_array();
    let field = field.get("anyOf").map_or(field, |choices| &choices[0]);
    let name = match (field["$ref"].as_str(), string(field["type"].get(0).unwrap_or(&field["type"])).as_str()) {
        (Some(target), _) => target.rsplit('/').next().unwrap().to_owned(),
        (_, "array") => format!("array of {}", type_of(&field["items"])),
        (_, "object") => "map of strings".to_owned(),
        (_, other) => other.to_owned(),
    };
    if nullable { name + "?" } else { name }
}

fn string(value: &Value) -> String {
    value.as_str().unwrap_or_default().replace('\n', " ")
}
