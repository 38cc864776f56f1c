"""What is particular to each agent. ``table`` lists them, and each has a folder.

``routing`` plans where an agent's calls go, with the ``router`` in its ``route`` module. ``protocol`` is how ``run``
drives one, through its ``driver`` module: pi over its RPC, and the others through ``oneshot``.
"""
