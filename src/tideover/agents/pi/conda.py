"""A program that installs a package from conda-forge: ``python -m tideover.agents.pi.conda SPEC FOLDER``."""

import asyncio
import os
import sys
import tempfile
from pathlib import Path

import rattler


async def install(spec: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as downloads:
        gateway = rattler.Gateway(cache_dir=Path(downloads, "index"))
        machine = rattler.VirtualPackage.detect()
        packages = await rattler.solve(["conda-forge"], [spec], gateway, virtual_packages=machine)
        await rattler.install(packages, folder, cache_dir=Path(downloads, "packages"), show_progress=False)


if __name__ == "__main__":
    try:
        asyncio.run(install(sys.argv[1], Path(sys.argv[2])))
    except Exception as error:  # rattler's errors share no base class
        print(error, flush=True)
        os._exit(1)
    os._exit(0)  # its threads may still be running, and would race the interpreter's shutdown
