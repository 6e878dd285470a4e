"""Plans for norms and resampling."""
