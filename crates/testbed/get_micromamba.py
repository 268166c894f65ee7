# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
"""Installs conda-forge's micromamba on a host that has no conda. rattler checks the package's hash.

usage: get_micromamba.py FOLDER
"""

import asyncio
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve


async def get_micromamba(folder: Path) -> None:
    records = await solve(["conda-forge"], ["micromamba 2.*"], virtual_packages=VirtualPackage.detect())
    await install(records, folder / "prefix", cache_dir=folder / "packages", show_progress=False)


asyncio.run(get_micromamba(Path(sys.argv[1])))
