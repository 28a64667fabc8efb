"""Changes to constants in the real processes that a test starts."""

import os

from tests.support.server import environment


def patched(folder, code):
    """Variables with which every Python process runs this code first."""
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join([str(folder), environment()["PYTHONPATH"]])}
