# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
"""Gives a libibverbs, or a provider built for it, another private ABI name.

usage: rename_abi.py OLD NEW FILE...
"""

import sys

import lief


def elf_hash(name: str) -> int:
    """The hash that a symbol version carries beside its name."""
    value = 0
    for byte in name.encode():
        value = ((value << 4) + byte) & 0xFFFFFFFF
        value = (value ^ ((value >> 24) & 0xF0)) & 0x0FFFFFFF
    return value


def rename(path: str, old: str, new: str) -> None:
    library = lief.ELF.parse(path)
    if library is None:
        sys.exit(f"{path} is not an ELF file")
    old_version, new_version = f"IBVERBS_PRIVATE_{old}", f"IBVERBS_PRIVATE_{new}"
    names = {old_version: new_version, f"verbs_register_driver_{old}": f"verbs_register_driver_{new}"}
    for symbol in library.dynamic_symbols:
        if symbol.name in names:
            symbol.name = names[str(symbol.name)]
    for definition in library.symbols_version_definition:
        for version in definition.auxiliary_symbols:
            if version.name == old_version:
                version.name, definition.hash = new_version, elf_hash(new_version)
    for requirement in library.symbols_version_requirement:
        for needed in requirement.get_auxiliary_symbols():
            if needed.name == old_version:
                needed.name, needed.hash = new_version, elf_hash(new_version)
    library.write(path)


if __name__ == "__main__":
    for file in sys.argv[3:]:
        rename(file, sys.argv[1], sys.argv[2])
