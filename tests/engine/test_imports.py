import subprocess
import sys


def test_starting_an_engine_does_not_import_transformers():
    program = (
        "import sys, vlserve.engine.process, vlserve.engine.runner.loader\n"
        "sys.exit('transformers' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
