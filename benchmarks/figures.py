"""Samples by measure and contender, and their medians, spreads and ratios."""

import statistics
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Measure:
    name: str
    unit: str = ""
    peer: str | None = None  # ratios are to this contender's median


class Figures:
    def __init__(self) -> None:
        self._samples: dict[Measure, dict[str, list[float]]] = {}

    def add(self, measure: Measure, contender: str, *values: float) -> "Figures":
        if values:
            samples = self._samples.setdefault(measure, {}).setdefault(contender, [])
            samples.extend(map(float, values))
        return self

    def update(self, other: "Figures") -> "Figures":
        for measure, contenders in other._samples.items():
            for contender, values in contenders.items():
                self.add(measure, contender, *values)
        return self

    def samples(self, measure: Measure) -> dict[str, list[float]]:
        return self._samples.get(measure, {})

    def median(self, measure: Measure, contender: str | None) -> float | None:
        values = self.samples(measure).get(contender or "")
        return statistics.median(values) if values else None

    def records(self) -> list[dict[str, Any]]:
        return [self._record(measure, name) for measure, by in self._samples.items() for name in by]

    def table(self) -> str:
        lines = []
        for measure, contenders in self._samples.items():
            unit = f", in {measure.unit}" if measure.unit else ""
            lines.append(f"\n{measure.name}{unit}")
            lines += [_line(self._record(measure, contender)) for contender in contenders]
        return "\n".join(lines)

    def _record(self, measure: Measure, contender: str) -> dict[str, Any]:
        values, peer = self._samples[measure][contender], self.median(measure, measure.peer)
        return {
            "measure": measure.name,
            "unit": measure.unit,
            "contender": contender,
            "median": statistics.median(values),
            "least": min(values),
            "most": max(values),
            "ratio": statistics.median(values) / peer if peer else None,
            "peer": measure.peer,
            "samples": values,
        }


def _line(record: dict[str, Any]) -> str:
    median, least, most = (_number(record[key]) for key in ("median", "least", "most"))
    count = len(record["samples"])
    spread = f"({least} to {most}, of {count})" if count > 1 else ""
    ratio = "" if record["ratio"] is None else f"{record['ratio']:.2f}x"
    return f"  {record['contender']:36} {median:>10}  {spread:32} {ratio:>7}".rstrip()


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
