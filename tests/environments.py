"""Real virtual environments and wheels, and a small upstream to install into them."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

from installer import install
from installer.destinations import SchemeDictionaryDestination
from installer.sources import WheelFile as WheelSource
from support import lines
from wheel.wheelfile import WheelFile

SETTINGS = "[build]\nisolated = false\n"
# setuptools would take most of each test's time.
BACKEND = r"""
import glob, zipfile
def build_wheel(folder, *_):
    file, info = f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {need}\n" for need in requires)
    with zipfile.ZipFile(f"{folder}/{file}", "w") as wheel:
        for path in glob.glob(f"{name}/*.py"):
            wheel.write(path)
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    return file
"""
EXTENSION = "demo_cuda.cpython-311-x86_64-linux-gnu.so"


def source(**replaced):
    return "".join(f"# {line}\n" for line in lines(**replaced).splitlines())


LIBRARY = {"demo/a.py": source()}
PATCHED = source(l3="one", l20="two")
STOCK_MAMBA = {
    "mamba_ssm/__init__.py": "from .scan import offset\n",
    "mamba_ssm/scan.py": f"BITS = 32\n{source()}def offset(i):\n    return i % 2**BITS\n",
    "mamba_ssm/tuning.py": "BLOCK = 64\n",
}
GUARD = "import patchstack_guard; patchstack_guard.check()"
UV = shutil.which("uv", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def release(version, *requires, name="demo"):
    return {
        "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
        "backend.py": f"name, version, requires = {name, version, requires}\n{BACKEND}",
        f"{name}/__init__.py": f"__version__ = {version!r}\n",
    }


def wheel(folder, name, version, files, requires=(), **info):
    path = folder / f"{name}-{version}-py3-none-any.whl"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    info = {file.replace("__", "."): text for file, text in info.items()}
    info["METADATA"] = metadata + "".join(f"Requires-Dist: {need}\n" for need in requires)
    info["WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    with WheelFile(path, "w") as archive:
        for file, text in (files | {f"{archive.dist_info_path}/{file}": text for file, text in info.items()}).items():
            archive.writestr(file, text)
    return path


class Venv:
    def __init__(self, path):
        venv.create(path, symlinks=True)
        self.path, self.python = path, path / "bin/python"
        self.site = path / "lib/python{}.{}/site-packages".format(*sys.version_info)
        self.links = path.with_name("links")
        self.links.mkdir(exist_ok=True)

    def add(self, name, version, files, requires=(), **info):
        """Install a project as another installer would."""
        made = wheel(self.path.parent, name, version, files, requires, **info)
        places = {"purelib": str(self.site), "scripts": str(self.path / "bin")}
        with WheelSource.open(made) as contents:
            install(contents, SchemeDictionaryDestination(places, str(self.python), "posix"), {"INSTALLER": b"pip\n"})

    def add_stock(self, version="1.0", **files):
        """The upstream's own wheel, with a compiled extension."""
        self.add(
            "demo", version, {"demo/__init__.py": f"__version__ = {version!r}\n", EXTENSION: "ELF"} | LIBRARY | files
        )

    def run(self, code):
        done = subprocess.run([self.python, "-B", "-c", code], capture_output=True, text=True, cwd=self.links)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    def pip(self, *args):
        return subprocess.check_output([sys.executable, "-m", "pip", "--python", self.python, *args], text=True)

    def uv_pip(self, *args):
        subprocess.run(
            [UV, "pip", *args, "--python", self.python, "--quiet", "--offline", "--link-mode=copy"], check=True
        )

    def wraps(self):
        """Whether the toy mamba_ssm that gets imported computes as stock does."""
        return self.run("import mamba_ssm; print(mamba_ssm.offset(2**32))") == "0"

    def guard(self, then=""):
        """What the guard objects to, in a script that goes on with `then`."""
        return self.run(f"try: {GUARD}; {then}\nexcept RuntimeError as error: print(error)")

    def state(self):
        """Every folder, and every file with its bytes."""
        paths = (path for top in ("bin", "lib") for path in (self.path / top).rglob("*"))
        kept = (path for path in paths if not path.is_symlink() and "__pycache__" not in path.parts)
        return {str(Path(path).relative_to(self.path)): path.is_file() and path.read_bytes() for path in kept}
