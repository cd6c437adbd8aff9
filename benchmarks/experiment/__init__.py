"""The same seeded work against a failing fleet, by three roads. Run it with `make experiment`."""
