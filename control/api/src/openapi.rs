//! The OpenAPI document, from the table of routes and the types that they read and write.

use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use crate::routes::{Content, JSON, Route};
use crate::wire;

pub(crate) fn document(routes: &[Route]) -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut schemas = settings.into_generator();
    let mut paths = json!({});
    for route in routes {
        let method = route.method.as_str().to_lowercase();
        paths[route.path.replace("{*", "{")][method] = operation(route, &mut schemas);
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "Postern", "version": env!("CARGO_PKG_VERSION")},
        "paths": paths,
        "components": {
            "schemas": schemas.take_definitions(true),
            "securitySchemes": {
                "key": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
                "bearer": {"type": "http", "scheme": "bearer"},
            },
        },
    })
}

fn operation(route: &Route, schemas: &mut SchemaGenerator) -> Value {
    let failure = json!({"description": "A failure", "content": {JSON: {"schema": schemas.subschema_for::<wire::Failure>()}}});
    let mut responses = json!({"default": failure});
    let nothing = route.replies.is_empty().then_some((204, None));
    for (status, content) in route.replies.iter().chain(&nothing) {
        let response = &mut responses[status.to_string()];
        response["description"] = json!(route.summary);
        if let Some(content) = content {
            response["content"] = describe(content, schemas);
        }
    }
    let mut operation = json!({
            "summary": route.summary,
            "parameters": parameters(route, schemas),
            "responses": responses,
            "security": match &route.gate {
                Some(gate) => {
        let choices = [gate.scopes.clone()].into_iter().chain(gate.other_scope.map(|it| vec![it]));
        choices.flat_map(|scopes| [json!({"key": scopes}), json!({"bearer": scopes})]).collect()
    }
                None => json!([]),
            },
        });
    if let Some(body) = &route.body {
        operation["requestBody"] = json!({"content": describe(body, schemas)});
    }
    operation
}

fn parameters(route: &Route, schemas: &mut SchemaGenerator) -> Vec<Value> {
    let segments = route.path.split('/');
    let names = segments.filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
    let in_path = |name: &str| json!({"name": name.trim_start_matches('*'), "in": "path", "required": true, "schema": {"type": "string"}});
    let query = route.query.map(|describe| describe(schemas).to_value());
    let fields = query.and_then(|query| query["properties"].as_object().cloned());
    let in_query = |(name, mut schema): (String, Value)| {
        // A query has no null: the parameter is left out.
        if let Some([kind, _null]) = schema["type"].as_array().map(Vec::as_slice) {
            schema["type"] = kind.clone();
        }
        schema
            .as_object_mut()
            .map(|schema| schema.remove("default"));
        json!({"name": name, "in": "query", "schema": schema})
    };
    let fields = fields.into_iter().flatten().map(in_query);
    names.map(in_path).chain(fields).collect()
}

fn describe(content: &Content, schemas: &mut SchemaGenerator) -> Value {
    let schema = content.schema.map(|describe| describe(schemas).to_value());
    let schema = schema.unwrap_or(json!({"type": "string"}));
    json!({content.media_type: {"schema": schema}})
}
