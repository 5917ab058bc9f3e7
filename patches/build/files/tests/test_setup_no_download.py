"""A wheel of this tree is built from this tree, whatever the environment says."""

from helpers.processes import run_python
from helpers.setup_script import CONFIGURE, cuda_build

BDIST_WHEEL = """
command = arguments["cmdclass"]["bdist_wheel"]
with mock.patch.object(command.__base__, "run", lambda self: print("built from source")):
    with mock.patch("urllib.request.urlretrieve", lambda url, *args: sys.exit(f"tried to download {url}")):
        command(setuptools.Distribution()).run()
"""


def test_prebuilt_wheel_is_not_downloaded():
    assert "built from source" in run_python(CONFIGURE + BDIST_WHEEL, MAMBA_FORCE_BUILD="FALSE", **cuda_build(True))
