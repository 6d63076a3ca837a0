"""Compile the Paddle shim ahead of time, for a container that will have no compiler."""

import argparse
import sys
from pathlib import Path

from fd_ops.backends.paddle.register import register_paddle_ops
from fd_ops.runtime import frameworks

__all__ = ["register_paddle_ops"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fd_ops.paddle_ops", description=__doc__)
    parser.add_argument(
        "--folder",
        type=Path,
        help="where to put it; by default inside the package, where every user finds it. "
        "Point FD_OPS_CACHE_DIR at any other folder",
    )
    parser.add_argument(
        "--cuda",
        action="store_true",
        help="compile the CUDA branch even if the installed Paddle has none, as a check",
    )
    arguments = parser.parse_args()
    try:
        frameworks.get("paddle")
        from fd_ops.runtime.paddle_shim import LIBRARIES, Shim

        shim = Shim.for_installed_paddle(force_cuda=arguments.cuda)
        print(shim.build_in(arguments.folder or LIBRARIES))
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
