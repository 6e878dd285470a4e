"""Whole networks against every baseline, with each measurement in its own process."""
