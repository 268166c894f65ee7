# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
"""Puts the programs and libraries into the wheel.

They are built with Cargo, unless `cargo xtask dist --portable` has built them already. It then sets
LIBEFA_WHEEL_BINARIES to their folder, LIBEFA_WHEEL_PLATFORM to the wheel's platform tag, and LIBEFA_WHEEL_NOTICES
to the file with the licences of the crates in them.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PROGRAMS = ("efa-doctor", "efa-sim", "libefa-run")
LIBRARIES = ("libefa.so", "libefa_require.so", "libefa_run.so", "libefa_sim.so", "libefa_sim_audit.so")


def build_with_cargo(root: str) -> Path:
    """Make the release build, and return the folder that it is in."""
    if sys.platform != "linux":
        raise SystemExit("libefa-rs runs on Linux only")
    if shutil.which("cargo") is None:
        raise SystemExit("Building libefa-rs from source needs Rust 1.85 or later, and there is no cargo on the PATH")
    command = ["cargo", "build", "--release", "--locked", "--message-format=json-render-diagnostics"]
    messages = subprocess.run(command, cwd=root, check=True, stdout=subprocess.PIPE, text=True).stdout
    programs = (json.loads(line).get("executable") for line in messages.splitlines())
    return Path(next(filter(None, programs))).parent


class BinariesHook(BuildHookInterface):  # type: ignore[type-arg]
    """The hook that hatchling finds in this file."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise SystemExit("libefa-rs has no editable install, because its binaries must be in the package's folder")
        prebuilt = os.environ.get("LIBEFA_WHEEL_BINARIES")
        folder = Path(prebuilt) if prebuilt else build_with_cargo(self.root)
        for name in PROGRAMS + LIBRARIES:
            build_data["force_include"][str(folder / name)] = f"libefa_rs/bin/{name}"
        if notices := os.environ.get("LIBEFA_WHEEL_NOTICES"):
            build_data["extra_metadata"][notices] = Path(notices).name

        platform = os.environ.get("LIBEFA_WHEEL_PLATFORM") or sysconfig.get_platform().replace("-", "_")
        # Nothing in the wheel links to Python, so one wheel serves every version of it.
        build_data["tag"] = f"py3-none-{platform}"
        build_data["pure_python"] = False
