"""scikit-build-core, after deciding whether to build the kernels and with which nvcc.

The decision reaches the overrides in pyproject.toml, and CMakeLists.txt, as JAXKERN_BUILD.
Run as a program, this prints it.
"""

import os
import re
import shutil
import subprocess
import sys
from typing import Any


def _has_nvcc_13() -> bool:
    nvcc = shutil.which(os.environ.get("CUDACXX", "nvcc"))
    if nvcc is None:
        return False
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    release = re.search(r"release (\d+)", banner)
    if release is None or int(release[1]) < 13:
        print(f"jaxkern: not using {nvcc}, because the kernels need CUDA 13", file=sys.stderr)
        return False
    return True


def _decide() -> str:
    wanted = os.environ.get("JAXKERN_CUDA", "").upper()
    if wanted not in ("", "ON", "OFF"):
        raise ValueError(f"JAXKERN_CUDA must be ON or OFF, got {os.environ['JAXKERN_CUDA']!r}")
    if wanted == "OFF":
        return "fallback"
    if _has_nvcc_13():
        return "local-nvcc"
    return "pypi-nvcc" if wanted == "ON" else "fallback"


os.environ["JAXKERN_BUILD"] = _decide()


def __getattr__(hook: str) -> Any:
    import scikit_build_core.build

    return getattr(scikit_build_core.build, hook)


if __name__ == "__main__":
    print(os.environ["JAXKERN_BUILD"])
