# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
"""`python -m libefa_rs` prints the provider's path."""

import argparse

from ._files import PROVIDER

if __name__ == "__main__":
    argparse.ArgumentParser("python -m libefa_rs", description="Print the provider's path.").parse_args()
    print(PROVIDER)
