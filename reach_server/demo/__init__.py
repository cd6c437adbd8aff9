"""`reach demo`: example providers, a gateway in front of them, and a tour. All of it is on loopback."""
