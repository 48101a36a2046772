"""The entry point. `main` is in another module, because a spawned process cannot import a package's `__main__`."""

import sys

from .runner import main

sys.exit(main())
