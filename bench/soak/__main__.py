import sys
from pathlib import Path

from bench.report import report
from bench.soak import measure
from lab.story import Narrator, tell


async def _bench(folder: Path) -> bool:
    return report(await measure(folder, Narrator(), *map(float, sys.argv[1:2])))


sys.exit(tell(_bench))
