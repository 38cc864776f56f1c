"""What is particular to each agent. ``registry`` lists them, and each has a folder.

``routing`` plans where an agent's calls go, with the router in its ``route`` module. ``run`` drives it through a
``Session``, and learns only ``events`` from it.

``session``   one agent under one lease. It keeps no saved state and makes no decision.
``driver``    what each agent supplies: its command line, its reader and its files.
``one_shot``  the transport for an agent that takes one prompt and exits. pi's is ``pi.rpc``.
``launch``    one process, read to its end.
``reader``    turns an agent's output into events.
``hooks``     the files through which a running agent is given notices, and has its tools turned off.
``travel``    takes a session to another machine.
"""
