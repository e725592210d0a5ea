"""Hosts on a shaped network within one machine, and `make bench-network`."""
