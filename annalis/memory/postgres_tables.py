"""The tables of the search index in PostgreSQL.

They have only PostgreSQL's own types, so any process can fill them and erase from them, with or without pgvector.
A `shelf` is a number for one owner's texts, or for that owner's vectors of one embedder. A `word` is a number for a
stem on one shelf, so no search reads another owner's rows. A `size` counts a text's words or a vector's numbers.
"""

import hashlib
import json
import logging
from collections.abc import Iterable, Sequence
from typing import ClassVar

from annalis.kernel import events as ev
from annalis.kernel.errors import UNREADABLE, AgentError
from annalis.kernel.ids import parse_stream
from annalis.kernel.log.blobs import referenced
from annalis.kernel.log.erasure import ERASED
from annalis.kernel.log.keyring import KEYS_STREAM
from annalis.kernel.log.reading import decode
from annalis.kernel.log.record import Record, Row
from annalis.kernel.log.sealing import KEY_PREFIX
from annalis.kernel.stores.port import Store
from annalis.memory.local_index import indexed_words
from annalis.memory.records import CURRENT
from annalis.projections.memories import FIELDS, MemoryList, of_memories, owner_key
from annalis.projections.projection import Change, Projection, readable

WORD = "hashtextextended(coalesce((ts_lexize('english_stem', term))[1], term), $1)"
"""Of a `term`, on the shelf `$1`. The stemmer gives nothing for a stop word."""

_MOST_SIGNS = 2048
_ADD_TEXT = (
    "INSERT INTO {table}__contents VALUES ($2, $1, $2, cardinality($3::text[]),"
    f" ARRAY(SELECT {WORD} FROM unnest($3::text[]) AS term))"
)
_ADD_VECTOR = """
INSERT INTO {table}__contents SELECT position, shelf # $1, $2, cardinality($3::real[]), NULL, $4, $3
FROM {table}__contents WHERE since = (SELECT position FROM {table} WHERE id = $5 AND tenant_id = $6)
ON CONFLICT DO NOTHING"""
_SETTLE = f"""
WITH touched AS (
    SELECT content.*, kind, {CURRENT} AND erased = 0 AS holds, erased
    FROM (SELECT position FROM {{table}} WHERE changed >= $1
          UNION SELECT position FROM {{table}}__contents WHERE since >= $1) AS news,
    LATERAL (SELECT kind, status, erased FROM {{table}} WHERE position = news.position LIMIT 1) AS memory,
    LATERAL (SELECT position, shelf, size, words, signs FROM {{table}}__contents
             WHERE position = news.position OFFSET 0) AS content),
words AS (SELECT DISTINCT unnest(words) AS word, position, size, kind, holds FROM touched),
added AS (
    INSERT INTO {{table}}__current SELECT shelf, position, size, kind, signs FROM touched WHERE holds
    ON CONFLICT DO NOTHING RETURNING shelf, size, 1 AS change),
removed AS (
    DELETE FROM {{table}}__current AS old USING touched
    WHERE NOT holds AND (old.shelf, old.position) = (touched.shelf, touched.position)
    RETURNING old.shelf, old.size, -1),
words_added AS (
    INSERT INTO {{table}}__words SELECT word, position, size, kind FROM words WHERE holds ON CONFLICT DO NOTHING),
words_removed AS (
    DELETE FROM {{table}}__words AS old USING words
    WHERE NOT holds AND (old.word, old.position) = (words.word, words.position)),
erased AS (DELETE FROM {{table}}__contents WHERE position = ANY(ARRAY(SELECT position FROM touched WHERE erased = 1)))
INSERT INTO {{table}}__counts AS old
SELECT shelf, size, sum(change) FROM (TABLE added UNION ALL TABLE removed) AS changes GROUP BY shelf, size
ON CONFLICT (shelf, size) DO UPDATE SET memories = old.memories + excluded.memories"""
"""Brings the other tables into line with what has become of memories from the position `$1` on."""
_TIDY = "DELETE FROM {table}__counts WHERE memories = 0"
_BY_INDEX = (
    "SELECT set_config(name, 'off', true) FROM"
    " unnest(ARRAY['enable_seqscan', 'enable_hashjoin', 'enable_mergejoin', 'jit']) AS name"
)
"""The tables can grow much faster than their statistics are renewed."""

logger = logging.getLogger("annalis")


class IndexTables(Projection):
    """`{table}` is the list of memories as of this projection's own cursor. Only current ones can be searched.

    The others keep their `__contents` until they are erased, since a duplicate may come back.
    """

    name = "memory_index"
    version = MemoryList.version + 1
    """It rises with the list's, and with each change to `words_of`."""
    columns = f"{FIELDS}, UNIQUE (position), UNIQUE (changed, position)"
    further_tables: ClassVar = {
        "__contents": "position BIGINT, shelf BIGINT, since BIGINT UNIQUE, size INT, words BIGINT[], signs VARBIT,"
        " vector FLOAT4[], PRIMARY KEY (position, shelf)",
        "__current": "shelf BIGINT, position BIGINT, size INT, kind TEXT, signs VARBIT,"
        " PRIMARY KEY (shelf, position) INCLUDE (kind, signs)",
        "__words": "word BIGINT, position BIGINT, size INT, kind TEXT,"
        " PRIMARY KEY (word, position) INCLUDE (size, kind)",
        "__counts": "shelf BIGINT, size INT, memories BIGINT, PRIMARY KEY (shelf, size),"
        " UNIQUE (memories, shelf, size)",
    }
    types = ("memory.remembered", "memory.embedded", "memory.replaced", "memory.forgotten", ERASED, ev.KeySet.type)
    content = erases = True

    async def changes(self, store: Store, table: str, rows: Sequence[Row]) -> Iterable[Change]:
        if not rows:
            return []
        if await is_encrypted(store):
            return [(f"DELETE FROM {table}{suffix}", ()) for suffix in ("", *self.further_tables)]
        facts, texts, vectors = list[Change](), list[Change](), list[Change]()
        for entry in readable(rows):
            row, stream = entry.row, parse_stream(entry.row.stream)
            if row.type != ev.MemoryEmbedded.type:
                facts += of_memories(entry, stream)
            match await _content(store, row):
                case ev.MemoryRemembered() as memory if memory.text:
                    shelf = number_of(stream.tenant, owner_key(memory.user_id, memory.owner_session_id))
                    texts.append((_ADD_TEXT, (shelf, row.position, indexed_words(memory))))
                case ev.MemoryEmbedded(embedder=embedder, vector=vector) if vector:
                    values = (number_of(embedder), row.position, *numbers_and_signs(vector), stream.id, stream.tenant)
                    vectors.append((_ADD_VECTOR, values))
        return [(_BY_INDEX, ()), *facts, *texts, *vectors, (_SETTLE, (rows[0].position,)), (_TIDY, ())]


async def is_encrypted(store: Store) -> bool:
    """It may have become so since this process opened it."""
    return await store.last_row(KEYS_STREAM) is not None


def number_of(*names: str) -> int:
    return int.from_bytes(hashlib.blake2b(json.dumps(names).encode(), digest_size=8).digest(), signed=True)


def numbers_and_signs(stored: bytes) -> tuple[list[float], bytes]:
    import numpy as np

    from annalis.vectors import vector_of

    vector = vector_of(stored)
    return vector.tolist(), np.packbits(vector[:_MOST_SIGNS] > 0).tobytes()


async def _content(store: Store, row: Row) -> object:
    """An import can bring encrypted events into a store that is not. They are never opened here."""
    if row.type not in (ev.MemoryRemembered.type, ev.MemoryEmbedded.type):
        return None
    if any(name.startswith(KEY_PREFIX) for name in referenced(Record.split(row.state).content)):
        return None
    try:
        return (await decode(store, row)).data
    except AgentError as error:
        if error.code not in UNREADABLE:
            raise
        logger.warning("Searches leave out a memory. %s", error)
        return None
