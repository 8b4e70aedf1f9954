"""Weights against Gloo's broadcast. The program is the command's benchmark `weights`."""

import os
import re
import subprocess
import sys

from .systems import ROOT
from .tables import Table


def run(_rounds: int) -> list[Table]:
    """The benchmark chooses its own rounds, since shaped links set most of these times."""
    print("Weights", file=sys.stderr)
    command = ["cargo", "bench", "--locked", "--quiet", "--bench", "weights"]
    variables = {**os.environ, "TORCH_PYTHON": "/usr/bin/python3"}
    output = subprocess.run(command, cwd=ROOT, env=variables, stdout=subprocess.PIPE, text=True, check=True).stdout
    rows = re.findall(r"^(.*?) +([\d.]+) s *(.*)$", output, re.MULTILINE)
    return [Table("weights", ["Case", "Seconds", "Result"], [list(row) for row in rows])]
