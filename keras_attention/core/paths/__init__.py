"""The ways to compute attention, one file each, and the choice among them in `choose`."""
