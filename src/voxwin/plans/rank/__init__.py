"""Plans for ranks, medians and modes."""
