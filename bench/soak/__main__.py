import sys

from bench.report import run_part
from bench.soak import measure

sys.exit(run_part(lambda folder, log: measure(folder, log, *map(float, sys.argv[1:2]))))
