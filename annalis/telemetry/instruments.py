"""Metrics. Their labels are names from the program, and never the id of a tenant, user, session or run."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache

from opentelemetry.metrics import CallbackOptions, Histogram, Observation, get_meter

from annalis.kernel.otel import SCOPE
from annalis.kernel.usage import TokenUsage
from annalis.telemetry.activities import Activity, Charge, Chat, Stretch, model_labels, token_counts
from annalis.telemetry.lag import lags

MOST_VALUES = 100
"""Of one label. Programs may make names up as they go, so further ones become `_OTHER`."""

_SECONDS = [0.01 * 2**power for power in range(16)]
_INFERENCE = "gen_ai.client.inference"


class Instruments:
    def __init__(self) -> None:
        meter = get_meter(SCOPE)

        def seconds(name: str, description: str) -> Histogram:
            return meter.create_histogram(name, "s", description, explicit_bucket_boundaries_advisory=_SECONDS)

        self._durations = {
            "invoke_agent": seconds("gen_ai.invoke_agent.duration", "How long one driver had a run."),
            "chat": seconds(f"{_INFERENCE}.duration", "How long an attempt at a model took."),
            "execute_tool": seconds("gen_ai.execute_tool.duration", "How long a call of a tool took."),
        }
        self._first_chunk = seconds(f"{_INFERENCE}.time_to_first_chunk", "From a request to its first streamed text.")
        self._tokens = {
            name: meter.create_counter(f"{_INFERENCE}.usage.{name}", "{token}", "Tokens that providers reported.")
            for name in token_counts(TokenUsage(reasoning_tokens=0))
        }
        self._cost = meter.create_counter("annalis.cost", "", "What is known to have been spent, by currency.")
        self._unknown = meter.create_counter("annalis.cost.unknown", "{charge}", "Charges whose amount is unknown.")
        self._values: defaultdict[str, set[str]] = defaultdict(set)
        meter.create_observable_gauge("annalis.lag", [self._lags], "{event}", "How far a follower is behind.")

    def record(self, activity: Activity) -> None:
        """It has ended."""
        labels = self._bounded(activity.labels)
        if isinstance(activity, Stretch):
            agent = {"gen_ai.agent.name": activity.labels["gen_ai.agent.name"]}
            for charge in activity.metered.values():
                self._charge(charge, self._bounded(agent | (model_labels(charge.used.model) if charge.used else {})))
            if not activity.claimed:  # It did no work.
                return
        elif isinstance(activity, Chat):
            plain = {key: value for key, value in labels.items() if key != "error.type"}
            self._charge(activity.charge, plain)
            if activity.first_chunk is not None:
                self._first_chunk.record(activity.first_chunk, plain)
            if activity.request is None:  # Another process made it, and nobody knows how long it took.
                return
        seconds = ((activity.end or activity.start) - activity.start) / 1e9
        self._durations[activity.labels["gen_ai.operation.name"]].record(seconds, labels)

    def _charge(self, charge: Charge, labels: dict[str, str]) -> None:
        if charge.used and charge.used.usage:
            modal = labels | {"gen_ai.token.modality": "unknown"}
            for name, count in token_counts(charge.used.usage).items():
                if count:
                    self._tokens[name].add(count, modal)
        if charge.amount is None:
            self._unknown.add(1, labels)
        if (cost := charge.cost) and cost.currency and (known := cost.known if cost.amount is None else cost.amount):
            self._cost.add(float(known), labels | self._bounded({"annalis.cost.currency": cost.currency}))

    def _lags(self, _: CallbackOptions) -> Iterator[Observation]:
        worst: dict[tuple[tuple[str, str], ...], int] = {}
        for kind, name, lag in lags():
            key = tuple(self._bounded({"annalis.follower.kind": kind, "annalis.follower.name": name}).items())
            worst[key] = max(lag, worst.get(key, 0))
        return (Observation(lag, dict(key)) for key, lag in worst.items())

    def _bounded(self, labels: Mapping[str, str]) -> dict[str, str]:
        for key, value in labels.items():
            if len(values := self._values[key]) < MOST_VALUES:
                values.add(value)
        return {key: value if value in self._values[key] else "_OTHER" for key, value in labels.items()}


@cache
def instruments() -> Instruments:
    return Instruments()
