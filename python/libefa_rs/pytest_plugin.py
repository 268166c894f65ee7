# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
"""The `efa_fabric` fixture and marker. pytest loads this module by itself when the package is installed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pytest

from ._fabric import Fabric, RuleBroken


def pytest_configure(config: pytest.Config) -> None:
    """Declare the marker."""
    config.addinivalue_line(
        "markers",
        "efa_fabric(hosts=['a', 'b'], instance=None, namespaces=True, devices=None, profile=None, "
        "provider='bundled', reorder=True, seed=None, strict=False): "
        "the settings of the efa_fabric fixture",
    )


@pytest.fixture
def efa_fabric(request: pytest.FixtureRequest) -> Iterator[Fabric]:
    """Give the test a fabric of simulated EFA hosts, `a` and `b` unless the `efa_fabric` marker says otherwise.

    The test fails if a command breaks a rule of the device, and gets a warning for each hazard.
    """
    settings: dict[str, Any] = {}
    # The test's own marker overrides its class's and its module's.
    for marker in reversed(list(request.node.iter_markers("efa_fabric"))):
        if len(marker.args) > 1:
            raise TypeError("the efa_fabric marker takes the list of hosts, and all other settings by name")
        settings.update(zip(["hosts"], marker.args), **marker.kwargs)
    with Fabric(**settings) as fabric:
        yield fabric


def _fabrics(item: pytest.Item) -> list[Fabric]:
    return [value for value in getattr(item, "funcargs", {}).values() if isinstance(value, Fabric)]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    """Say how to repeat a test that has failed."""
    if call.when == "call" and call.excinfo is not None:
        for fabric in _fabrics(item):
            item.add_report_section("call", "efa_fabric", f"seed={fabric.seed} repeats this order of requests\n")


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """Check the rules after the test's body. Left to the fixture, pytest would count a pass and a separate error."""
    for fabric in _fabrics(item):
        try:
            fabric.check()
        except RuleBroken as broken:
            raise pytest.fail.Exception(str(broken), pytrace=False) from None
