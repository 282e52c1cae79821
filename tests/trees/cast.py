"""Agents that pass work on."""

from annalis import Agent
from tests.stage import Model, call


def relay(name, to, **options):
    """It gives its input to an agent, or calls a tool, and answers with its own name and the result."""
    is_agent = isinstance(to, Agent)

    def ask(asked):
        return call(to.name, **({"input": asked.messages[-1].text} if is_agent else {}))

    model = Model(ask, lambda asked: f"{name}: {asked.messages[-1].text}")
    return Agent(name=name, model=model, tools=[to.as_tool() if is_agent else to], **options)


def chain(runtime, tools, **options):
    """a calls b, b calls c, and c calls the tool."""
    return relay("a", relay("b", relay("c", *tools)), runtime=runtime, **options)


def last_input(asked):
    return next(message.text for message in reversed(asked.messages) if message.role == "user")


def leader(plan="", route="", verdicts=()):
    """It answers by what it is asked, so that a new process can carry on with a new instance."""

    def answer(asked):
        prompt = last_input(asked)
        if "only JSON" in prompt:
            return plan
        if "only the name" in prompt:
            return route
        if "CONSENSUS" in prompt:
            return verdicts[min(prompt.count("again:") > 0, len(verdicts) - 1)]
        return "merged " + " ".join(line for line in prompt.splitlines() if line.startswith("["))

    return Model(answer)
