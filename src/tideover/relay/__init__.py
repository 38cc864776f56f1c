"""The proxy. It is not called ``proxy`` because ``tideover.proxy`` is a public function.

One request, from socket to provider and back:

``server``      checks the token, reserves the turn and reads the body.
``call``        tries the turn until an attempt is whole, asking ``ladder`` after each failure.
``attempt``     reads one response through the meter, and holds it or passes it on.
``upstream``    is the only module that speaks to providers, and the only one that uses their keys.
``downstream``  is the only one that writes to the client: events, keepalives, or a failure.

A harness opens and steers its lease through ``control``, directly or over HTTP (``admin``, ``remote``).
"""
