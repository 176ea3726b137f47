"""ferrostep beside its peers. Run `make bench`."""
