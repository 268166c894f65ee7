# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
"""The wheel's commands, which replace the interpreter with the real program."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from ._files import EFA_DOCTOR, EFA_SIM, LIBEFA_RUN


def _become(program: Path) -> NoReturn:
    # Python ignores these, and the commands that these programs run would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, [str(program), *sys.argv[1:]])


def efa_sim() -> NoReturn:
    """Run efa-sim with this process's arguments."""
    _become(EFA_SIM)


def efa_doctor() -> NoReturn:
    """Run efa-doctor with this process's arguments."""
    _become(EFA_DOCTOR)


def libefa_run() -> NoReturn:
    """Run libefa-run with this process's arguments."""
    _become(LIBEFA_RUN)
