"""Going on from a restored backup. Whatever happened after it was taken is in the world, and not in the log."""

import time

from annalis.kernel import events as ev
from annalis.kernel.core.interventions import hold_after_restore
from annalis.kernel.ids import DEFAULT_TENANT, Stream
from annalis.kernel.log.chain import Write
from annalis.kernel.log.reading import head_of
from annalis.kernel.log.record import prepare
from annalis.kernel.stores.port import FORMAT, IDENTITY, LogIdentity, Statement, refuse_if_read_only
from annalis.projections.runs import OPEN, RunList
from annalis.wiring import Parts


async def start_generation(parts: Parts, actor: str) -> list[str]:
    """Return the runs that were suspended. If it is cut short, doing it again is harmless."""
    store, engine, held = parts.store, parts.engine, []
    refuse_if_read_only(store)
    # From the clock, so that restoring one backup twice does not give the same generation twice.
    generation, position = max(store.identity.generation + 1, int(time.time())), await store.last_position()
    added = Statement("INSERT INTO log_identity VALUES (?,?,?,?)", [(store.identity.id, generation, FORMAT, position)])
    await store.transact([added, Statement("DELETE FROM leases")])
    store.identity = LogIdentity.of(await store.query(IDENTITY), store.name)
    write = Write(key := Stream(DEFAULT_TENANT, "log", "generations").key, await head_of(store, key), actor)
    write.add(prepare(ev.LogRestored(generation=generation, after_position=position)))
    await engine.commit(write)

    select = f"SELECT tenant_id, session_id, id FROM {{table}} WHERE {OPEN}"
    for tenant, session, run_id in await parts.projector.query(RunList, f"{select} ORDER BY position DESC"):
        stream = Stream.session(session, tenant)
        if await engine.intervene(stream, lambda state, _, id_=run_id: hold_after_restore(state, id_), actor):  # type: ignore[misc]
            held.append(run_id)
    return held[::-1]
