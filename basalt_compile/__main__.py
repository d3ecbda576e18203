"""`python -m basalt_compile` is the `basalt` command."""

import sys

from basalt_compile.cli import main

sys.exit(main())
