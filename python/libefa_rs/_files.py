# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
"""Where the programs and the provider are."""

from pathlib import Path

_FOLDER = Path(__file__).resolve().parent / "bin"

EFA_SIM = _FOLDER / "efa-sim"
"""The program that runs a command as if the host had an EFA device."""

EFA_DOCTOR = _FOLDER / "efa-doctor"
"""The program that checks a host and tests its devices."""

LIBEFA_RUN = _FOLDER / "libefa-run"
"""The program that runs a job on the provider."""

PROVIDER = _FOLDER / "libefa.so"
"""The provider's library."""
