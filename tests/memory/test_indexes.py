"""What every search index does, and then what the one in PostgreSQL must do besides."""

import os
from urllib.parse import urlsplit

import numpy as np
import pytest

from annalis import Embeddings, ErrorCode, MemoryOptions, Runtime
from annalis.kernel.ids import mint
from annalis.memory.index import index_of
from annalis.memory.local_index import LocalIndex, LocalIndexes
from annalis.memory.options import KINDS
from annalis.memory.postgres_index import PostgresIndex
from annalis.memory.postgres_tables import IndexTables
from annalis.memory.records import Owner
from annalis.projections.copies import Copy
from annalis.words import terms_of
from tests.memory.minds import Hashing, remembering, tell, texts
from tests.stage import fails, sql

ANN = {"user_id": "ann"}
OWNER = Owner("default", "ann")
LIVE = Copy.live(IndexTables())


class Given:
    """Each text is the number of a row of `matrix`."""

    id, is_free, batch_size = "test:given", True, 500

    def __init__(self, matrix):
        self.matrix = matrix / np.linalg.norm(matrix, axis=1, keepdims=True)

    async def embed(self, texts, purpose):
        return Embeddings([self.matrix[int(text)].tolist() for text in texts])

    def stored(self, row):
        return self.matrix[row].astype("<f2").tobytes()


@pytest.fixture
def pgvector(shared_postgres):
    if not sql(shared_postgres, "SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"):
        pytest.skip("this PostgreSQL has no pgvector")


@pytest.fixture
def url(pgvector, postgres_url):
    return postgres_url


@pytest.fixture
async def shared(url):
    async with Runtime(url) as runtime:
        yield runtime


@pytest.fixture(params=[LocalIndex, PostgresIndex])
async def either(request):
    async with Runtime("memory://" if request.param is LocalIndex else request.getfixturevalue("url")) as runtime:
        assert type(await index(runtime)) is request.param
        yield runtime


async def index(runtime, embedder_id=None):
    return await index_of(await runtime._parts(), OWNER, embedder_id)


async def by_words(runtime, query, kinds=KINDS, limit=10):
    return await (await index(runtime)).by_words(terms_of(query), kinds, limit)


def using(runtime, embedder):
    return runtime.memory.using(MemoryOptions(embedder=embedder))


def tables(url):
    select = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema() AND tablename LIKE ?"
    return [name for (name,) in sql(url, select, f"{LIVE.table}%")]


def derived_rows(url):
    """Of the tables that hold words and vectors, with the transaction that wrote each."""
    names = [name for name in tables(url) if name not in (LIVE.table, LIVE.shadow.table) and "counts" not in name]
    return {(name, *row) for name in names for row in sql(url, f"SELECT xmin::text, t::text FROM {name} AS t")}


async def test_rare_terms_and_short_texts_come_first_and_then_the_newest(either):
    notes = ["green tea", "green hills", "green doors", "oolong leaves", "green and very long story", *"abcdefg"]
    tea, hills, doors, oolong, story, *_ = await either.memory.remember_all(notes, **ANN)
    assert await by_words(either, "green oolong") == [oolong, doors, hills, tea, story]
    assert await by_words(either, "green teas", limit=2) == [tea, doors]
    assert await by_words(either, "very") == [story]
    assert await by_words(either, "coffee") == await by_words(either, "") == []


async def test_words_are_found_in_any_script_and_a_query_is_only_words(either):
    cases = {
        "Runs marathons": "marathon running?",
        "Lives in Zürich": "ZURICH",
        "她住在北京市中心": "北京怎么样",
        "Живёт в Москве": "москве",
        "वह दिल्ली में रहती है": "दिल्ली",
        "Order\0 A-17 {table}": "17' & !x:* | $1 ? \\ {schema} \0 \ud800'); --",
    }
    _, _, *ids = await either.memory.remember_all(["दाल", "?!", *cases], **ANN)
    assert [await by_words(either, query) for query in cases.values()] == [[id_] for id_ in ids]


async def test_optional_vowel_marks_are_ignored_and_those_that_spell_a_word_are_not(either):
    marked = ["مُحَمَّدٌ", "الرَّحْمَٰنِ", "مـــرحبا", "ٱلْكِتَابُ", "عِندَهُۥ", "أَنۢبَاء", "שָׁלוֹם", "יִשְׂרָאֵל", "כׇּל־הָעָם", "ܫܠܳܡܳܐ"]
    plain = ["محمد", "الرحمن", "مرحبا", "الكتاب", "عنده", "أنباء", "שלום", "ישראל", "העם", "ܫܠܡܐ"]
    ids = await either.memory.remember_all([*marked, *plain], **ANN)
    for queries in (marked, plain):
        found = [set(await by_words(either, query)) for query in queries]
        assert found == [set(ids[at :: len(plain)]) for at in range(len(plain))]
    assert terms_of("दिल दाल") == ["दिल", "दाल"] and terms_of("กิน") != terms_of("กัน")


async def test_tables_whose_words_were_split_another_way_are_built_again(url, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(IndexTables, "version", 1)
        earlier.setattr("annalis.memory.local_index.words_of", str.split)
        async with Runtime(url) as runtime:
            memory = await runtime.memory.remember("مـــرحبا", **ANN)
            assert (type(await index(runtime)), await by_words(runtime, "مرحبا")) == (PostgresIndex, [])
    async with Runtime(url) as runtime:
        assert await by_words(runtime, "مرحبا") == [memory.id]
        await (await runtime._parts()).projector.catch_up()
        assert (type(await index(runtime)), await by_words(runtime, "مرحبا")) == (PostgresIndex, [memory.id])


async def test_only_the_owners_current_memories_of_those_kinds_are_found(either):
    memory = using(either, embedder := Given(np.eye(3)))
    await memory.remember("0", user_id="bob")
    await memory.remember("0", tenant_id="other", **ANN)
    [fact, forgotten] = await memory.remember_all(["0", "0"], **ANN)
    [decision] = await memory.remember_all(["0"], kind="decision", **ANN)
    await memory.recall("0", **ANN)
    await memory.forget(forgotten, **ANN)

    found = await index(either, embedder.id)
    for kinds, ids in ((KINDS, [decision, fact]), (["fact"], [fact]), (["profile"], [])):
        assert await found.by_words(["0"], kinds, 5) == await found.by_vector(embedder.stored(0), kinds, 5) == ids


@pytest.mark.parametrize("size", [3, 16_001])
async def test_vectors_of_any_length_are_ranked_exactly_and_never_mixed(either, size):
    embedder, other = Given(np.random.default_rng(1).standard_normal((9, size))), Hashing(size=size)
    ids = await using(either, embedder).remember_all(list("01234567"), **ANN)
    lacking = await using(either, other).remember_all(["8", "8"], **ANN)

    found = await index(either, embedder.id)
    nearest = [ids[row] for row in np.argsort(-embedder.matrix[:8] @ embedder.matrix[8])]
    assert await found.by_vector(embedder.stored(8), KINDS, 20) == nearest
    assert (await found.unembedded(5), await found.unembedded(1)) == (lacking[::-1], lacking[1:])
    with fails(ErrorCode.MODEL_ERROR, f"vectors of {size} numbers and of 2"):
        await found.by_vector(b"\0" * 4, KINDS, 5)
    await using(either, embedder).embed_missing(**ANN)
    assert await (await index(either, embedder.id)).unembedded(5) == []
    assert await (await index(either, "test:unused")).by_vector(embedder.stored(8), KINDS, 5) == []


async def test_a_duplicate_is_found_again_when_what_replaced_it_is_erased(either):
    agent = remembering(either, embedder=Hashing(same={"kitten": "cat"}))
    for session_id in "ab":
        await tell(agent, "note: Has a cat", session_id)
    for session_id in "ba":
        for memory, query in ((either.memory, "cat"), (agent.memory, "kitten")):
            assert [each.source.session_id for each in await memory.recall(query, **ANN)] == [session_id]
        await either.sessions.erase(session_id)
    assert await by_words(either, "cat") == []


async def test_both_indexes_rank_words_alike(shared):
    dice, words = np.random.default_rng(2), [f"w{number}" for number in range(60)]
    odds = (weights := 1 / np.arange(3, 63)) / weights.sum()
    await shared.memory.remember_all([" ".join(dice.choice(words, 3 + n % 9, p=odds)) for n in range(200)], **ANN)
    indexes = await index(shared), await LocalIndexes().open(await shared._parts(), OWNER, None)
    for _ in range(20):
        terms = dice.choice(words, 3, replace=False).tolist()
        ours, local = [await each.by_words(terms, KINDS, 10) for each in indexes]
        assert ours == local


async def test_shortlists_keep_the_best_of_a_large_owner_and_all_of_a_small_one(shared, monkeypatch):
    for name, value in {"MOST_EXACT": 20, "NEAREST_BY_SIGNS": 30, "MOST_MATCHES": 60, "BEST_BY_WORDS": 5}.items():
        monkeypatch.setattr(f"annalis.memory.postgres_index._{name}", value)
    dice = np.random.default_rng(3)
    embedder = Given(np.tile(dice.standard_normal((10, 384)), (21, 1)) + dice.standard_normal((210, 384)))
    few = await using(shared, embedder).remember_all(["0", "1", "2"], user_id="bob")
    ids = await using(shared, embedder).remember_all(map(str, range(200)), **ANN)
    for row in range(200, 210):
        nearest = [ids[each] for each in np.argsort(-embedder.matrix[:200] @ embedder.matrix[row])[:3]]
        assert await (await index(shared, embedder.id)).by_vector(embedder.stored(row), KINDS, 3) == nearest
    assert {each.id for each in await using(shared, embedder).recall("209", user_id="bob")} == set(few)

    rare, *_, newest = await shared.memory.remember_all(["user likes oolong", *["user likes tea"] * 100], **ANN)
    assert await by_words(shared, "user likes oolong", limit=2) == [rare, newest]


async def test_nothing_is_made_until_the_index_is_needed(pgvector, shared_postgres):
    sql(shared_postgres, f"CREATE DATABASE {(name := mint('test').lower())}")
    sql(url := urlsplit(shared_postgres)._replace(path=name).geturl(), "CREATE SCHEMA ours")
    extension = "SELECT extnamespace::regnamespace::text FROM pg_extension WHERE extname = 'vector'"
    async with Runtime(url := f"{url}?search_path=ours") as runtime:
        await runtime.memory.remember_all(["Has a cat"], **ANN)
        await runtime.rebuild()
        await (await runtime._parts()).projector.catch_up()
        assert IndexTables.name not in [each.name for each in await runtime.projections.status()]
        assert tables(url) == sql(url, extension) == []
        await (memory := using(runtime, Hashing())).embed_missing(**ANN)
        assert texts(await memory.recall("kitten", **ANN)) == ["Has a cat"]
        assert (set(tables(url)), sql(url, extension)) == (set(LIVE.tables), [("public",)])
        assert IndexTables.name in [each.name for each in await runtime.projections.status()]


async def test_a_role_that_cannot_add_pgvector_searches_in_its_own_process(shared_postgres):
    sql(shared_postgres, f"CREATE ROLE {(name := mint('test').lower())} LOGIN")
    sql(shared_postgres, f"CREATE DATABASE {name} OWNER {name}")
    async with Runtime(url := f"postgresql://{name}@127.0.0.1:{urlsplit(shared_postgres).port}/{name}") as runtime:
        await (memory := using(runtime, Hashing(same={"kitten": "cat"}))).remember("Has a cat", **ANN)
        assert texts(await memory.recall("kitten", **ANN)) == ["Has a cat"]
        assert (type(await index(runtime)), tables(url)) == (LocalIndex, [])


async def test_it_works_behind_a_transaction_pooler(pgvector, pgbouncer_url):
    async with Runtime(pgbouncer_url) as runtime:
        await (memory := using(runtime, Hashing(same={"kitten": "cat"}))).remember_all(["A cat", "A dog"], **ANN)
        assert texts(await memory.recall("kitten", **ANN)) == ["A cat", "A dog"]
        assert type(await index(runtime)) is PostgresIndex and await runtime.verify(derived=True)


@pytest.mark.parametrize("how", ["session", "user", "memory"])
async def test_any_process_erases_its_rows_from_both_copies_and_touches_no_others(shared, url, how):
    async with Runtime(url) as earlier:
        await earlier.memory.list(**ANN)
        projector = (parts := await shared._parts()).projector

        async def both_copies():
            for copy in (LIVE, LIVE.shadow):
                await projector._catch_up(copy, await parts.store.last_position())
            return derived_rows(url)

        await tell(agent := remembering(shared, embedder=Hashing()), "note: Has a cat", "other", "bob")
        others = await both_copies()
        await tell(agent, "note: Hides in Zanzibar; note: Hides in zanzibar", "told")
        assert {row[0] for row in await both_copies() - others} == {row[0] for row in others}
        if how == "memory":
            await earlier.memory.forget((await earlier.memory.list(**ANN))[0].id, erase=True, **ANN)
        else:
            await (earlier.sessions.erase("told") if how == "session" else earlier.sessions.erase(**ANN))
        assert derived_rows(url) == others


async def test_a_rebuild_repairs_what_verify_finds(shared, url):
    await (memory := using(shared, embedder := Hashing())).remember("Has a cat", **ANN)
    assert await shared.verify(derived=True)
    sql(url, f"DELETE FROM {LIVE.table}__words")
    assert IndexTables.name in (await shared.verify(derived=True)).problem
    await shared.rebuild(IndexTables.name)
    assert embedder.texts == ["Has a cat"] and await shared.verify(derived=True)
    assert len(await by_words(shared, "cat")) == len(await memory.recall("kitten", **ANN)) == 1


async def test_a_reader_uses_the_tables_unless_they_are_behind(url, monkeypatch):
    async with Runtime(url) as writer:
        cat = await writer.memory.remember("Has a cat", **ANN)
    async with Runtime(url, read_only=True) as reader:
        assert (type(await index(reader)), await by_words(reader, "cat")) == (PostgresIndex, [cat.id])
        async with Runtime(url) as writer:
            monkeypatch.setattr("annalis.projections.projector._BATCH_SECONDS", 60)
            [dog] = await writer.memory.remember_all(["Has a dog"], **ANN)
            assert (type(await index(reader)), await by_words(reader, "dog")) == (LocalIndex, [dog])


async def test_no_search_waits_for_a_long_build(shared, monkeypatch):
    monkeypatch.setattr("annalis.projections.on_demand.PAGE_ROWS", 3)
    await shared.memory.remember_all(["cat", "dog", "eel"], **ANN)
    assert len(await (first := await index(shared)).by_words(["cat"], KINDS, 5)) == 1
    await (await shared._parts()).projector.catch_up()
    assert (type(first), type(await index(shared))) == (LocalIndex, PostgresIndex)


async def test_a_store_that_is_encrypted_later_keeps_nothing_in_the_tables(shared, url):
    await using(shared, Hashing()).remember("Has a cat", **ANN)
    assert derived_rows(url)
    async with Runtime(url, encryption_key=os.urandom(32)) as keyed:
        await (memory := using(keyed, Hashing())).remember("Hides in Zanzibar", **ANN)
        assert len(await memory.recall("cat zanzibar", **ANN)) == 2
        with fails(ErrorCode.ENCRYPTION_KEY):
            await shared.memory.recall("cat", **ANN)
        assert not derived_rows(url)
        await keyed.rebuild(IndexTables.name)
        assert not derived_rows(url) and await keyed.verify(derived=True)


async def test_an_encrypted_store_gets_no_tables(url):
    async with Runtime(url, encryption_key=os.urandom(32)) as keyed, Runtime(url) as keyless:
        await keyless.memory.list(**ANN)
        await keyed.memory.remember("Has a cat", user_id="bob")
        assert (type(await index(keyed)), type(await index(keyless)), tables(url)) == (LocalIndex, LocalIndex, [])
