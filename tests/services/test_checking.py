"""`annalis replay --check`, in real processes."""

APP = """
from annalis import Agent, Middleware, ModelCompletion, ScriptedModelProvider

def make(name="agent", prompt="Be kind."):
    noisy = Middleware("noisy", before_model=lambda *_: print("asking"))
    model = ScriptedModelProvider([ModelCompletion(text="On its way.")])
    return Agent(model=model, name=name, system_prompt=prompt, middleware=[noisy])

agent, terse, other = make(), make(prompt="Be \\x1b[2Jterse."), make("other")
team, versions = [agent, other], {"old": agent, "new": terse}
"""


def test_a_check_passes_or_shows_the_diff_and_leaves_the_store_alone(annalis):
    (annalis.folder / "app.py").write_text(APP)
    annalis.refusal("replay", "s", "--check", "app.py:agent")
    assert not (annalis.folder / ".annalis").exists()
    annalis("run", "app.py:agent", "Where is my order?", "--session", "s")
    stored = (store := annalis.folder / ".annalis/events.db").read_bytes()

    passed = annalis("replay", "s", "--check", "app.py:team", "--store", annalis.store)
    assert passed.out == "Session 's' replays: 1 request(s) and 3 decision(s) are the same.\n"
    failed = annalis("replay", "s", "--check", "app.py:terse", status=1)
    assert "\n-[system] Be kind.\n+[system] Be \\x1b[2Jterse.\n" in failed.out
    (record,) = annalis("replay", "s", "--check", "app.py:versions", "--agent", "new", "--json", status=1).records
    assert (record["ok"], record["divergence"]["seq"]) == (False, 5)
    assert "has runs of 'agent'" in annalis.refusal("replay", "s", "--check", "app.py:other", status=2)
    assert store.read_bytes() == stored
