"""Models how the networks and filters would scale on more cores than this machine has."""
