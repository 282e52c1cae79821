"""Harnesses for tests."""

from annalis import Ability, HarnessDefinition, HarnessRuntime, agent_driver, custom_driver
from tests.stage import Model


def harness(runtime, driver=None, *abilities, model=None, models=None, tools=(), agents=(), **rules):
    abilities = [Ability("basic", tools=tools, agents=agents), *abilities]
    definition = HarnessDefinition("desk", abilities, models={"main": model or Model(), **(models or {})})
    driver = custom_driver(driver) if callable(driver) else driver or agent_driver()
    return HarnessRuntime(definition=definition, driver=driver, runtime=runtime, **rules)


async def outcome_of(harness, input="go", **options):
    return await (await harness.start(input, **options)).result()


def offered(seen, then="done"):
    """A step of a model that notes the tools that it is offered."""

    def step(asked):
        seen.append([tool.name for tool in asked.tools])
        return then

    return step
