# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
"""The statistics of a fabric."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal, get_args

Operation = Literal["send", "recv", "read", "remote_read", "write", "remote_write"]
Transport = Literal["srd", "ud"]


@dataclass(frozen=True)
class Traffic:
    """The requests of one kind that succeeded."""

    messages: int
    packets: int
    bytes: int


@dataclass(frozen=True)
class Stats:
    """What has happened on a fabric so far, in commands that have ended and in those that still run.

    A method that takes `host` covers all hosts without it.
    """

    json: dict[str, Any]
    """All that `efa-sim ctl stats` printed."""

    def traffic(self, operation: Operation, host: str | None = None, transport: Transport | None = None) -> Traffic:
        """Add up one kind of request over the QPs."""
        _require_one_of(operation, get_args(Operation))
        _require_one_of(transport, (None, *get_args(Transport)))
        counts = [qp[operation] for qp in self._on(host, "qps") if transport in (None, qp["transport"])]
        return Traffic(*(sum(count[unit] for count in counts) for unit in ("messages", "packets", "bytes")))

    def errors(self, host: str | None = None) -> Counter[str]:
        """Count the failed completions by the name of their status, such as `unreachable`."""
        return sum((Counter(qp["errors"]) for qp in self._on(host, "qps")), Counter())

    def counter(self, name: str, host: str | None = None) -> int:
        """Add up one of the `hw_counters` of the NICs' ports, such as `retrans_timeout_events`."""
        _require_one_of(name, tuple(self.json["nics"][0]["counters"]))
        return sum(nic["counters"][name] for nic in self._on(host, "nics"))

    def providers(self, host: str | None = None) -> set[str]:
        """Return the paths of the EFA providers in the processes that opened a device."""
        return {path for process in self._on(host, "processes") for path in process["providers"]}

    def _on(self, host: str | None, member: str) -> list[dict[str, Any]]:
        # A mistyped host would otherwise read as one with no traffic and no errors.
        _require_one_of(host, (None, *dict.fromkeys(nic["host"] for nic in self.json["nics"])))
        return [entry for entry in self.json[member] if host in (None, entry["host"])]


def _require_one_of(value: str | None, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{value!r} is not one of {', '.join(filter(None, choices))}")
