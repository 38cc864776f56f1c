"""The proxy under load and at its limits. Every loop is bounded, and all traffic stays on loopback."""
