"""JSON Schemas and an AsyncAPI document, generated from the event and request classes.

`python -m annalis.bus.schemas FOLDER` writes `asyncapi.json`, and a schema for each type under `events/`.
"""

import inspect
import json
import os
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from annalis.bus.address import DEFAULT_PREFIX, EVERY_TENANT
from annalis.bus.cloudevent import CONTENT_TYPE
from annalis.bus.requests import COMMANDS, QUERIES, CatchUp, Content, Failure, Request
from annalis.kernel.events import CATALOGUE, EventData

Json = dict[str, Any]

_TEXT, _NUMBER = {"type": "string"}, {"type": "string", "pattern": "^[0-9]+$"}
_ATTRIBUTES: Json = {
    "specversion": {"const": "1.0"},
    "source": {"type": "string", "pattern": "^urn:annalis:[A-Za-z0-9_-]+:[0-9]+$", "description": "Log, generation."},
    "position": _NUMBER | {"description": "Commit order. Deduplicate on the generation and this."},
    "id": _TEXT,
    "subject": _TEXT | {"description": "The session's id."},
    "stream": _TEXT | {"description": "The hash chain that the event belongs to."},
    "seq": _NUMBER | {"description": "Its place in that chain, from 1, without gaps."},
    "time": {"type": "string", "format": "date-time"},
    "version": {"type": "integer", "description": "The schema version, if it is above 1."},
    "parent": _TEXT | {"description": "In a child run: the run that started it."},
    "root": _TEXT | {"description": "In a child run: the run at the top of its tree."},
    "rootsession": _TEXT | {"description": "In a child run: the root's session."},
    "via": _TEXT | {"description": "In a child run: any runs between the root and it, from the top, with spaces."},
    **dict.fromkeys(("run", "actor", "traceparent", "salt", "digest", "hash"), _TEXT),
    "withheld": {"enum": ["content", "event"], "description": "What did not fit in the message."},
}
_STAND_INS = {
    "$blobs": {
        "type": "array",
        "items": _TEXT,
        "description": "In the place of content that is over 256 KiB or encrypted. A first name `key.<n>` is its key.",
    },
    "$sealed": _TEXT | {"description": "Encrypted content of up to 256 KiB, in base64url."},
}
_PARAMETERS = {
    "tenant": {"description": f"The tenant's id, percent-encoded. To read events, also `{EVERY_TENANT}`."},
    "session": {"description": "The session's id, percent-encoded, or `<kind>=<id>` for another kind of stream."},
    "type": {"description": "An event's type or, to catch up, also a family such as `message`."},
}


class _Generator(GenerateJsonSchema):
    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        """Without OpenAPI's `discriminator`, which has another shape in AsyncAPI."""
        return {"anyOf": super().tagged_union_schema(schema)["oneOf"]}

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        """What we send may gain fields in a later release."""
        result = super().model_schema(schema)
        if self.mode == "serialization":
            result.pop("additionalProperties", None)
        return result


def event_schemas() -> dict[str, Json]:
    """For each type, the schema of its whole message. Each stands alone."""
    schemas = {}
    for name, event in CATALOGUE.items():
        data = event.model_json_schema(mode="serialization", schema_generator=_Generator)
        shared = {"$defs": data.pop("$defs")} if "$defs" in data else {}
        schemas[name] = {"$schema": _Generator.schema_dialect, **_envelope(event, data), **shared}
    return schemas


def asyncapi(prefix: str = DEFAULT_PREFIX) -> Json:
    """What Annalis sends and receives on NATS, as AsyncAPI 3.0."""
    requests = [*QUERIES, *COMMANDS]
    replies: list[type[BaseModel]] = [Failure, *(kind.reply for kind in requests if kind.reply)]
    sent = dict.fromkeys([*CATALOGUE.values(), *replies])
    models: list[tuple[type[BaseModel], JsonSchemaMode]] = [(model, "serialization") for model in sent]
    models += [(kind, "validation") for kind in requests]
    found, shared = models_json_schema(models, ref_template="#/components/schemas/{model}", schema_generator=_Generator)
    refs = {model: ref for (model, _), ref in found.items()}
    channels: Json = {}
    operations: Json = {}
    for name, event in [*CATALOGUE.items(), ("other", None)]:
        payload = _envelope(event, refs[event] if event else {"type": "object"})
        address = f"{prefix}.{{tenant}}.{{session}}.{name if event else '{type}'}"
        channels[name] = _channel(address, event=_message(payload, CONTENT_TYPE))
        operations[name] = {"action": "send", "summary": payload["description"], "channel": _link(name)}
    for kind in requests:
        name = kind.operation
        reply = _message(refs[kind.reply]) if kind.reply else _message(_envelope(None, {}), CONTENT_TYPE)
        channels[f"{name}.reply"] = _channel(None, reply=reply, failure=_message(refs[Failure]))
        for key, address in _addresses(prefix, kind).items():
            channels[key] = _channel(address, request=_message(refs[kind]))
            operations[key] = {"action": "receive", "summary": _meaning(kind), "channel": _link(key)}
            operations[key]["reply"] = {"channel": _link(f"{name}.reply")}
    return {
        "asyncapi": "3.0.0",
        "info": {"title": "Annalis on NATS", "version": version("annalis")},
        "channels": channels,
        "operations": operations,
        "components": {"schemas": shared["$defs"]},
    }


def write_schemas(folder: str | os.PathLike[str], prefix: str = DEFAULT_PREFIX) -> list[Path]:
    """Write them all, and return their paths."""
    documents = {Path(folder, "events", f"{name}.json"): schema for name, schema in event_schemas().items()}
    documents[Path(folder, "asyncapi.json")] = asyncapi(prefix)
    for path, document in documents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(document, indent=2) + "\n")
    return list(documents)


def _envelope(event: type[EventData] | None, data: Json) -> Json:
    """Content fields all have defaults, so `data` also fits an event whose content is withheld, sealed or erased."""
    kind = {"const": f"annalis.{event.type}"} if event else {"type": "string", "pattern": r"^annalis\."}
    return {
        "description": _meaning(event) if event else "An event of any type, such as one of your own.",
        "type": "object",
        "properties": _ATTRIBUTES | {"type": kind, "data": {"allOf": [data], "properties": _STAND_INS}},
        "required": ["specversion", "source", "position", "id", "type", "subject", "stream", "seq"],
        "anyOf": [
            {"required": ["time", "data", "hash"]},
            {"required": ["withheld"], "properties": {"withheld": {"const": "event"}}},
        ],
    }


def _addresses(prefix: str, kind: type[Request]) -> dict[str, str]:
    address = f"{prefix}-rpc.{{tenant}}.{kind.operation}"
    if kind is CatchUp:
        return {kind.operation: address, f"{kind.operation}.of_type": f"{address}.{{type}}"}
    return {kind.operation: f"{address}.{{type}}" if kind is Content else address}


def _channel(address: str | None, **messages: Json) -> Json:
    parameters = {name: meaning for name, meaning in _PARAMETERS.items() if f"{{{name}}}" in (address or "")}
    return {"address": address, "messages": messages} | ({"parameters": parameters} if parameters else {})


def _message(payload: Json, content_type: str = "application/json") -> Json:
    return {"contentType": content_type, "payload": payload}


def _link(channel: str) -> Json:
    return {"$ref": f"#/channels/{channel}"}


def _meaning(model: type[BaseModel]) -> str:
    return " ".join((inspect.getdoc(model) or "").split())


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Usage: python -m annalis.bus.schemas FOLDER")
    written = write_schemas(sys.argv[1], os.getenv("ANNALIS_NATS_PREFIX") or DEFAULT_PREFIX)
    print(f"Wrote {len(written)} files to {sys.argv[1]}.")
