"""``python -m voxwin`` is the ``voxwin`` command."""

from voxwin_run.command import main

if __name__ == "__main__":
    main()
