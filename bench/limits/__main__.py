import sys
from functools import partial

from bench import limits
from bench.report import run_part

parts = sys.argv[1:]
sys.exit(run_part(partial(limits.measure, parts=parts)) if limits.PARTS.keys() >= set(parts) else limits.__doc__)
