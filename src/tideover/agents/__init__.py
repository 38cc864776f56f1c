"""What is particular to each agent: ``pi/`` for the one that ``run`` drives, a recipe each for those under ``exec``."""
