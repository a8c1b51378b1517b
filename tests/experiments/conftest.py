import sys

from support import ROOT

# As when an experiment is started from the root. It goes first, since Opacus installs a `benchmarks` too.
sys.path.insert(0, str(ROOT))
