"""Runtime support: instruction set dispatch, threads and memory."""
