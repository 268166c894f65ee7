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
        "provider='bundled', reorder=False, seed=0): "
        "the settings of the efa_fabric fixture",
    )


@pytest.fixture
def efa_fabric(request: pytest.FixtureRequest) -> Iterator[Fabric]:
    """Give the test a fabric of simulated EFA hosts, `a` and `b` unless the `efa_fabric` marker says otherwise.

    The test fails if a command breaks a rule of the device.
    """
    settings: dict[str, Any] = {}
    # The test's own marker overrides its class's and its module's.
    for marker in reversed(list(request.node.iter_markers("efa_fabric"))):
        if len(marker.args) > 1:
            raise TypeError("the efa_fabric marker takes the list of hosts, and all other settings by name")
        settings.update(zip(["hosts"], marker.args), **marker.kwargs)
    with Fabric(**settings) as fabric:
        yield fabric


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """Check the rules after the test's body. Left to the fixture, pytest would count a pass and a separate error."""
    for value in getattr(item, "funcargs", {}).values():
        if isinstance(value, Fabric):
            try:
                value.check()
            except RuleBroken as broken:
                raise pytest.fail.Exception(str(broken), pytrace=False) from None
