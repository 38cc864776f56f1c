"""A provider that fails on cue and a hop that cuts idle connections, for the demo and for tests."""
