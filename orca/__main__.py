"""Makes `python -m orca` work, for an environment whose scripts are not on PATH."""

import sys

from orca._cli import main

if __name__ == "__main__":
    sys.exit(main())
