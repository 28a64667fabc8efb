import subprocess
import sys

from tests.support.server import environment

PARENT = "import os, vlserve.children as c; c.start_child('slow_import', []); os._exit(0)"


def test_a_child_whose_parent_dies_while_it_starts_ends_too(tmp_path):
    (tmp_path / "slow_import.py").write_text("import time\ntime.sleep(5)\nprint('still here')\n")
    # The pipes close only when the child has ended too.
    done = subprocess.run(
        [sys.executable, "-c", PARENT], cwd=tmp_path, env=environment(), capture_output=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
