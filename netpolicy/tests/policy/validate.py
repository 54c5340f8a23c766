"""Prints a schema's first complaint about each of a JSON list of YAML texts."""

import json
import sys
from pathlib import Path

import jsonschema
import yaml


def main(schema_path: Path, texts_path: Path) -> None:
    # Editors read YAML 1.2, in which a timestamp is a string.
    yaml.SafeLoader.add_constructor(
        "tag:yaml.org,2002:timestamp", yaml.SafeLoader.construct_yaml_str
    )
    schema = json.loads(schema_path.read_bytes())
    jsonschema.Draft7Validator.check_schema(schema)
    validator = jsonschema.Draft7Validator(schema)
    documents = map(yaml.safe_load, json.loads(texts_path.read_bytes()))
    print(json.dumps([next((e.message for e in validator.iter_errors(d)), "") for d in documents]))


main(Path(sys.argv[1]), Path(sys.argv[2]))
