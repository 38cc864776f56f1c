"""Measurements of the real product, on loopback. Each package is one command: ``make survival``, and so on."""
