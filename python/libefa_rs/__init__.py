# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
"""A software Elastic Fabric Adapter for tests, with `efa-sim`, `efa-doctor` and the libefa-rs provider.

Under pytest, ask for the `efa_fabric` fixture. Elsewhere, use `Fabric` as a context manager.
"""

from ._fabric import CommandError, Fabric, FabricError, HazardWarning, RuleBroken
from ._files import EFA_DOCTOR, EFA_SIM, LIBEFA_RUN, PROVIDER
from ._stats import Stats, Traffic

__all__ = [
    "EFA_DOCTOR",
    "EFA_SIM",
    "LIBEFA_RUN",
    "PROVIDER",
    "CommandError",
    "Fabric",
    "FabricError",
    "HazardWarning",
    "RuleBroken",
    "Stats",
    "Traffic",
]
