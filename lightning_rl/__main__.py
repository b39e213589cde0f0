import os
import sys

if __name__ == "__main__":
    # `python -m` puts the working folder first on the path, and that may be a stranger's run.
    path, sys.path[:] = sys.path[:], [entry for entry in sys.path if entry != os.getcwd()]
    from lightning_rl.cli import main

    sys.path[:] = path
    main()
