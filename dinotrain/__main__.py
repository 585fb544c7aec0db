"""`python -m dinotrain`, which is how torchrun starts the command."""

import sys

from dinotrain.cli.entry import main

if __name__ == "__main__":
    sys.exit(main())
