"""The pi coding agent, as ``tideover run`` installs and drives it."""
