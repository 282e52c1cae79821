"""What some attempts used and cost, with each revision in the place of the one before."""

from dataclasses import dataclass, field
from decimal import Decimal

from annalis.kernel import events as ev
from annalis.kernel.accounting.report import run_report
from annalis.kernel.usage import TokenUsage


@dataclass(frozen=True, slots=True)
class Cost:
    total: Decimal | None
    """`None` if anything is `missing`."""
    known: dict[str, Decimal]
    """The priced part, in each currency."""
    missing: tuple[str, ...] = ()

    @classmethod
    def of(cls, charge: ev.CostAssessed) -> "Cost":
        return cls(charge.amount, {charge.currency: charge.known} if charge.currency else {}, tuple(charge.missing))

    @property
    def amount(self) -> str:
        known = " + ".join(f"{part:f} {currency}" for currency, part in self.known.items())
        if self.total is not None:
            return known or "0"
        return f"at least {known}" if any(self.known.values()) else "unknown"

    def __str__(self) -> str:
        return f"{self.amount} (it lacks {'; '.join(self.missing)})" if self.missing else self.amount


@dataclass
class Tally:
    usage: dict[str, ev.UsageRecorded] = field(default_factory=dict)
    charges: dict[str, ev.CostAssessed] = field(default_factory=dict)
    under_way: dict[str, str] = field(default_factory=dict)
    """The model of each attempt that has no usage yet."""

    def add(self, data: ev.ModelRequested | ev.UsageRecorded | ev.CostAssessed) -> None:
        if isinstance(data, ev.ModelRequested):
            self.under_way[data.attempt_id] = data.model
        elif isinstance(data, ev.UsageRecorded):
            self.under_way.pop(data.attempt_id, None)
            self.usage[data.attempt_id] = data
        elif data.revision >= self.charges.get(data.charge_id, data).revision:
            self.charges[data.charge_id] = data

    @property
    def attempts(self) -> int:
        return len(self.usage) + len(self.under_way)

    def models(self) -> list[str]:
        return list(dict.fromkeys([*(used.model for used in self.usage.values()), *self.under_way.values()]))

    def tokens(self) -> str:
        counted = [used.usage for used in self.usage.values() if used.usage]
        if self.under_way or any(used.status in ("unknown", "estimated") for used in self.usage.values()):
            return f"at least {counts(TokenUsage.total(counted))}" if counted else "tokens unknown"
        return counts(TokenUsage.total(counted))

    def cost(self) -> Cost:
        report = run_report(self.usage, self.charges, ended=True)
        if self.under_way:
            return Cost(None, dict(report.by_currency), tuple(sorted({*report.missing, ev.NO_USAGE})))
        return Cost(report.total, dict(report.by_currency), tuple(report.missing))


def counts(usage: TokenUsage) -> str:
    return f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"
