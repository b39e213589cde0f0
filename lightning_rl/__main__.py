import os
import sys

if __name__ == "__main__":
    # `python -m` puts the working folder first on the path, and that may be a stranger's run.
    # Each command puts it back where it is safe.
    if sys.path[0] == os.getcwd():
        del sys.path[0]
    from lightning_rl.cli import main

    main()
