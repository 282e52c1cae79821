import json

from annalis import Runtime
from tests.audit.logs import CANARY, KEY, OTHER_KEY, held, key_files, talk
from tests.services.shell import ANNALIS
from tests.stage import said, sql


async def filled(annalis, **options):
    async with Runtime(annalis.store, **options) as runtime:
        await talk(runtime, "s", CANARY, user_id="ann")
        await talk(runtime, "t\x1b[2J", "other", tenant_id="acme")


async def test_a_signed_checkpoint_shows_a_dropped_session(annalis, tmp_path):
    await filled(annalis)
    private, public = map(str, key_files(tmp_path, "ours"))
    (tmp_path / "mark.json").write_text(annalis("checkpoint", "--key", private).out)
    against = ("verify", "--checkpoint", "mark.json", "--public-key", public)
    assert "signature holds. Snapshots and projections agree" in annalis(*against, "--derived").out

    sql(annalis.store, "DELETE FROM stored_events WHERE originator_id LIKE 'acme.%'")
    [found] = annalis(*against, "--json", status=1).records
    assert not found["ok"] and "session dropped" in found["problem"]
    assert "Cannot read none.json" in annalis.refusal("verify", "--checkpoint", "none.json", status=2)


async def test_a_log_is_piped_from_sqlite_to_postgresql(annalis, postgres_url, tmp_path):
    await filled(annalis)
    assert annalis("fork", "s", "--at", "5", "--new-id", "f").out == "f\n"
    (tmp_path / "mark.json").write_text(annalis("checkpoint").out)
    (tmp_path / "log.jsonl").write_text(text := annalis("export").out)
    assert "match the checkpoint" in annalis("verify", "--file", "log.jsonl", "--checkpoint", "mark.json").out

    [done] = annalis("import", "-", "--store", postgres_url, "--json", input=text).records
    assert done["sessions"] == ["s", "t\x1b[2J", "f"]
    annalis("verify", "--checkpoint", "mark.json", "--store", postgres_url)
    assert annalis("export", "--store", postgres_url).out == text
    assert "Cannot read none" in annalis.refusal("import", "none", "--store", "sqlite:///new.db")
    assert not (tmp_path / "new.db").exists()
    assert (
        "needs a session id"
        in annalis("import", "-", input=json.dumps([{"role": "user", "content": "x"}]), status=2).err
    )


async def test_erase_and_prune_ask_first(annalis):
    await filled(annalis)
    for command in (("erase", "s"), ("erase", "--user", "ann"), ("prune", "--older-than", "0s")):
        assert "Nothing was erased" in annalis(*command, input="no\n", status=1).err
    assert "acme  t\\x1b[2J\n" in annalis("prune", "--older-than", "0d", "--dry-run").out
    assert "no session" in annalis.refusal("erase", "--user", "nobody", "--yes")
    assert "such as 90d" in annalis.refusal("prune", "--older-than", "90", status=2)
    assert CANARY.encode() in held(annalis.store)

    assert "Erased 1 session(s)" in annalis("erase", "s", input="yes\n").out
    assert CANARY.encode() not in held(annalis.store)
    [done] = annalis("prune", "--older-than", "0s", "--yes", "--json").records
    assert [each["tenant_id"] for each in done["sessions"]] == ["acme"] and done["bytes_removed"] > 0


async def test_keys_come_from_the_environment_and_rotate(annalis):
    await filled(annalis, encryption_key=KEY)
    assert "no key was given" in annalis.refusal("replay", "s")
    annalis("verify")
    both = ("env", f"ANNALIS_ENCRYPTION_KEY={OTHER_KEY},{KEY}", *ANNALIS)
    assert annalis("rotate-key", "--json", program=both).records == [{"rewrapped": 2}]
    async with Runtime(annalis.store, encryption_key=OTHER_KEY) as runtime:
        assert (await said(runtime, "s"))[0] == ("user", CANARY)
