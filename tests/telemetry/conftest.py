import os

import pytest

from annalis.kernel.tracing import is_on
from tests.telemetry.collecting import Host, receiving


@pytest.fixture(autouse=True)
def _no_telemetry_from_outside(monkeypatch):
    for name in list(os.environ):
        if name.startswith("OTEL_"):
            monkeypatch.delenv(name)
    is_on()  # It reads the variables once, so those that a test sets cannot turn it on for later tests.


@pytest.fixture
def host(monkeypatch):
    """A host's own global providers, for one test. No span may be left open."""
    with Host(monkeypatch) as host:
        yield host
    assert not host.unended


@pytest.fixture
def collector():
    with receiving() as collector:
        yield collector
