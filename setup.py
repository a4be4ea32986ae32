"""Builds pytdict's extension with libtdict inside it, so that it needs no Autotools to build and
no libtdict to run. Libraries that have a static archive go inside too. Where there is MPI, a second
extension holds libtdict-mpi, and uses the libtdict in the first. So can users' extensions, for
which the headers go into the package."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import PlatformError

# For each library, its header and the macro that says that it is there. Those without are required.
LIBRARIES = {
    "json-c": ("json-c", "json-c/json.h", None),
    "z": ("zlib", "zlib.h", None),
    "lz4": ("liblz4", "lz4frame.h", "HAVE_LZ4"),
    "bz2": ("bzip2", "bzlib.h", "HAVE_BZIP2"),
    "lzma": ("liblzma", "lzma.h", "HAVE_LZMA"),
}
PACKAGES = {"json-c": ("libjson-c-dev", "json-c-devel"), "zlib": ("zlib1g-dev", "zlib-devel")}
NO_HEADERS = (
    "pytdict needs the headers of {0} to build: install {1} (Debian, Ubuntu), {2} (Fedora) "
    "or {0} (Arch, conda-forge)"
)
# As for configure, $MPI_MODULE may name another.
MPI_MODULES = os.environ.get("MPI_MODULE", "").split() or ["mpi-c", "ompi-c", "mpich"]
NO_FREE_THREADING = (
    "pytdict does not run on a free-threaded Python, as it relies on the GIL and the stable ABI; "
    "use the ordinary build of this version"
)
# Set by python/make-wheel: every library must go inside, and MPI, which cannot, is left out.
PORTABLE = bool(os.environ.get("PYTDICT_PORTABLE"))
BUILD = "build/portable/pip" if PORTABLE else "build/pip"

# What links to the extension records this name. The loader knows it once pytdict has been imported,
# so no path is needed. It changes only with a release that breaks such binaries.
SONAME = "libpytdict.so.0"


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in Path().glob(pattern))


def shared_with_make(variable: str) -> list[str]:
    text = Path("lib/sources.am").read_text().replace("\\\n", "")
    return str(re.findall(rf"^{variable} =(.*)", text, re.MULTILINE)[0]).split()


def pkg_config(option: str, module: str) -> list[str]:
    try:
        answer = subprocess.run(["pkg-config", option, module], capture_output=True, text=True)
    except FileNotFoundError:
        return []
    return shlex.split(answer.stdout)


class Build(build_ext):
    compiler: Any

    def links(self, header: str, flags: list[str]) -> bool:
        with tempfile.TemporaryDirectory() as scratch:
            source = Path(scratch, "probe.c")
            source.write_text(f"#include <{header}>\n")
            command = [*self.compiler.linker_so, str(source), *flags, "-o", f"{scratch}/probe.so"]
            return subprocess.run(command, capture_output=True).returncode == 0

    def add_library(self, extension: Extension, name: str) -> None:
        module, header, macro = LIBRARIES[name]
        includes, directories = pkg_config("--cflags", module), pkg_config("--libs-only-L", module)
        archive = f"-l:lib{name}.a"
        # All of an archive must be fit for a shared object, not only what the probe would use.
        whole = ["-Wl,--exclude-libs,ALL", "-Wl,--whole-archive", archive, "-Wl,--no-whole-archive"]
        for tried, used in ((whole, archive), ([f"-l{name}"], f"-l{name}")):
            if self.links(header, includes + directories + tried):
                extension.extra_compile_args += includes + ([f"-D{macro}"] if macro else [])
                extension.extra_link_args += [*directories, used]
                return
            if PORTABLE:
                raise PlatformError(f"a portable wheel needs {header} and lib{name}.a")
        if not macro:
            raise PlatformError(NO_HEADERS.format(module, *PACKAGES[module]))
        self.warn(f"building without {module}")

    def add_mpi(self, extension: Extension, core: Path) -> bool:
        for module in MPI_MODULES:
            includes, libraries = pkg_config("--cflags", module), pkg_config("--libs", module)
            if libraries and self.links("mpi.h", includes + libraries):
                extension.extra_compile_args += includes
                extension.extra_link_args += [str(core), *libraries]
                return True
        return False

    def run(self) -> None:
        super().run()
        headers = Path(self.get_ext_fullpath("pytdict._core")).with_name("include") / "tdict"
        shutil.rmtree(headers, ignore_errors=True)
        shutil.copytree("include/tdict", headers, ignore=shutil.ignore_patterns("mpi.h"))

    def build_extensions(self) -> None:
        core, mpi = self.extensions
        core.extra_link_args.append(f"-Wl,-soname,{SONAME}")
        for name in LIBRARIES:
            self.add_library(core, name)
        self.build_extension(core)
        if not PORTABLE and self.add_mpi(mpi, Path(self.get_ext_fullpath(core.name))):
            self.build_extension(mpi)
        else:
            self.warn("building without MPI")
            self.extensions.remove(mpi)
            Path(self.get_ext_fullpath(mpi.name)).unlink(missing_ok=True)

    def build_extension(self, ext: Extension) -> None:
        # Setuptools would compile every file again, one at a time.
        flags = [*self.compiler.compiler_so, *ext.extra_compile_args]
        stamp = Path(self.build_temp, f"{ext.name}.flags")
        stamp.parent.mkdir(parents=True, exist_ok=True)
        if not stamp.exists() or stamp.read_text() != str(flags):
            stamp.write_text(str(flags))
        newest = max(os.path.getmtime(str(path)) for path in [*ext.depends, stamp])

        def compile_one(source: str) -> str:
            (target,) = self.compiler.object_filenames([source], output_dir=self.build_temp)
            if not os.path.exists(target) or os.path.getmtime(target) < max(
                newest, os.path.getmtime(source)
            ):
                self.compiler.compile(
                    [source], self.build_temp, extra_postargs=ext.extra_compile_args
                )
            return str(target)

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            ext.extra_objects = list(pool.map(compile_one, map(str, ext.sources)))
        self.compiler.link_shared_object(
            ext.extra_objects, self.get_ext_fullpath(ext.name), extra_postargs=ext.extra_link_args
        )


def version() -> str:
    header = Path("include/tdict/runtime.h").read_text()
    return str(re.findall(r'#define TDICT_VERSION "(.*)"', header)[0])


def extension(name: str, sources: list[str]) -> Extension:
    return Extension(
        f"pytdict._{name}",
        [path for path in sources if path.endswith(".c")],
        depends=files(
            "python/src/**/*.h", "python/pytdict/include/*.h", "lib/**/*.h", "include/tdict/*.h"
        ),
        extra_compile_args=[
            *shared_with_make("library_flags"),
            *("-O2", "-pthread", "-fno-plt", "-DHAVE_CUDA"),
            *("-Iinclude", "-Ilib", "-Ipython/src", "-Ipython/pytdict/include"),
        ],
        extra_link_args=[
            *("-pthread", "-lrt", "-lm", "-ldl", "-Wl,-Bsymbolic"),
            f"-Wl,--version-script=python/src/{name}.map",
        ],
        py_limited_api=True,
    )


if sysconfig.get_config_var("Py_GIL_DISABLED"):
    raise SystemExit(NO_FREE_THREADING)

MPI_BINDING = files("python/src/mpi/*.c")
CORE_BINDING = [path for path in files("python/src/**/*.c") if path not in MPI_BINDING]
Path(BUILD).mkdir(parents=True, exist_ok=True)
setup(
    version=version(),
    ext_modules=[
        extension("core", shared_with_make("library_sources") + CORE_BINDING),
        extension("mpi", shared_with_make("mpi_sources") + MPI_BINDING),
    ],
    cmdclass={"build_ext": Build},
    options={
        "bdist_wheel": {"py_limited_api": "cp311"},
        "build": {"build_base": BUILD},
        "egg_info": {"egg_base": BUILD},
    },
)
