import sys

from bench.report import run_part
from bench.soak import measure

sys.exit(run_part(lambda folder, narrator: measure(folder, narrator, *map(float, sys.argv[1:2]))))
