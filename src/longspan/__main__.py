"""`python -m longspan`: check every operator on this machine, and time it beside plain PyTorch."""

import sys

from longspan._demo.runner import main

if __name__ == "__main__":
    sys.exit(main())
