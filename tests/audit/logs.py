"""Logs to audit, and a look at what their stores really hold."""

import subprocess
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from annalis import Agent, CostOptions, PriceRule, PricingCatalog, ToolContext, tool
from tests.stage import Model, call, sql

CANARY = "CANARY-7f3"
KEY, OTHER_KEY = "a1" * 32, "b2" * 32
PRICES = CostOptions(
    catalog=PricingCatalog([PriceRule(provider="test", model="model", per_million={"input": "1", "output": "2"})])
)


@tool(effect="read")
async def echo(text: str, ctx: ToolContext) -> str:
    ctx.state.set("last", text[:100])
    await ctx.emit("shop.seen", {"text": text[:100]})
    return text


def parrot(runtime, **options):
    """It repeats its input in a call, a result, the state, an event of its own and its answer."""
    model = Model(lambda asked: call("echo", text=asked.messages[-1].text), lambda asked: asked.messages[-1].text[:50])
    return Agent(model=model, tools=[echo], runtime=runtime, cost=PRICES, **options)


async def talk(runtime, session_id, text, turns=1, **options):
    for _ in range(turns):
        result = await parrot(runtime).run(text, session_id=session_id, **options)
    return result


def held(store_url):
    """Every byte of a SQLite store's files, or of a PostgreSQL store's live rows."""
    if store_url.startswith("sqlite"):
        path = Path(store_url.removeprefix("sqlite:///"))
        # Through another process: closing a descriptor here would drop SQLite's locks.
        return subprocess.run(["cat", *path.parent.glob(f"{path.name}*")], capture_output=True).stdout
    tables = sql(store_url, "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()")
    values = [value for (table,) in tables for row in sql(store_url, f"SELECT * FROM {table}") for value in row]
    return b"\n".join(value if isinstance(value, bytes) else str(value).encode() for value in values)


def position_column(store_url):
    return "rowid" if store_url.startswith("sqlite") else "notification_id"


def rows(store_url):
    columns = f"{position_column(store_url)}, originator_id, originator_version, topic, state"
    return sql(store_url, f"SELECT {columns} FROM stored_events ORDER BY 1")


def key_files(folder, name):
    key, pem = Ed25519PrivateKey.generate(), serialization.Encoding.PEM
    private, public = folder / f"{name}.pem", folder / f"{name}.pub"
    private.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    public.write_bytes(key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo))
    return private, public
