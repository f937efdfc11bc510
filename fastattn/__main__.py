"""`python -m fastattn`, the same as the `fastattn` command."""

import sys

from fastattn._cli import main

if __name__ == "__main__":
    sys.exit(main())
