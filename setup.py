"""Compiles libkvring into the Python package. It needs a C compiler and no other library."""

import re
import sys
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SHARED_SOURCES = [
    *(f"base/{name}.c" for name in ("bytes", "error", "mapping", "negotiation", "text", "thread")),
    *(f"shmipc/{name}.c" for name in ("attach", "doorbell", "endpoint", "footprint", "message")),
    "shmipc/subscription.c",
]


HEADERS = (Path(entry, "nvidia/cuda_runtime/include/cuda.h") for entry in sys.path)
CUDA_INCLUDE = [str(header.parent) for header in HEADERS if header.exists()][:1]
GPU = "cuda" if CUDA_INCLUDE else "no_cuda"
if not CUDA_INCLUDE:
    print("kvring is built for host memory only: nvidia-cuda-runtime-cu12 is not installed")


class BuildPlainLibrary(build_ext):
    """ctypes loads it, so its name says nothing of the Python version."""

    def get_ext_filename(self, fullname: str) -> str:
        return fullname.replace(".", "/") + ".so"


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    version=re.findall(r'KVRING_VERSION "(.*)"', Path("base/version.h").read_text())[0],
    ext_modules=[
        Extension(
            "kvring.libkvring",
            sources=sorted(glob("client/*.c") + glob(f"client/{GPU}/*.c") + glob(f"base/{GPU}/*.c"))
            + SHARED_SOURCES,
            depends=sorted(
                glob("base/*.h") + glob("shmipc/*.h") + glob("client/**/*.h", recursive=True)
            ),
            include_dirs=[".", *CUDA_INCLUDE],
            libraries=["dl"],
            define_macros=[
                (name, None) for name in ["_GNU_SOURCE"] + ["KVRING_CUDA"] * len(CUDA_INCLUDE)
            ],
            extra_compile_args=["-std=gnu11", "-O2", "-pthread"],
            extra_link_args=[
                "-pthread",
                "-Wl,--version-script=client/libkvring.map,-z,nodelete,-z,defs",
            ],
        )
    ],
    cmdclass={"build_ext": BuildPlainLibrary, "bdist_wheel": WheelForAnyPython},
    options={"build": {"build_base": "build/setuptools"}},
)
