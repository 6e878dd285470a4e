"""The wall-clock time of nnU-Net's command: native, under ``voxwin run``, and with ``--fuse``."""
