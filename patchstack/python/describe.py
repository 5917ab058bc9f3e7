"""What another Python says of itself, as JSON on its last line. `Environment` runs this there.

Its arguments name modules to locate. None of them is imported.
"""

import sys

if "" in sys.path:
    sys.path.remove("")  # The working folder is on the path of `python -c`, but not on a script's.

import importlib.util
import json
import os
import platform
import site
import sysconfig
from pathlib import Path

schemes = [sysconfig.get_paths()]
if site.ENABLE_USER_SITE and sys.prefix == sys.base_prefix:
    schemes.append(sysconfig.get_paths("posix_user"))
real = os.path.realpath
description = {
    "version": platform.python_version(),
    "path": list(map(real, sys.path)),
    "schemes": [{"site": real(paths["platlib"]), "scripts": real(paths["scripts"])} for paths in schemes],
    "managed": sys.prefix == sys.base_prefix and Path(schemes[0]["stdlib"], "EXTERNALLY-MANAGED").is_file(),
    "origins": {name: spec.origin for name in sys.argv[1:] if (spec := importlib.util.find_spec(name)) and spec.origin},
}
sys.stdout.write(f"\n{json.dumps(description)}\n")
