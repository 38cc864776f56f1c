"""The proxy: HTTP in and out. It is not called ``proxy`` because ``tideover.proxy`` is a public function.

One model call, from socket to provider and back:

``server``      listens, and runs the proxy's background tasks. ``on_demand`` puts that off for a run's own proxy.
``intake``      finds the request's lease (``recent_leases``) and route (``routes``), reads its body (``bodies``) and
                reserves its turn.
``call``        drives the turn's state machine, ``tideover.turn``, which makes every decision.
``accounts``    asks the ledger for room under a cost cap.
``upstream``    sends each attempt. It is the only module that speaks to providers.
``reply``       reads the response. On a busy proxy, ``ticks`` lets all streams be read together.
``downstream``  is the only writer to the client.

``forward`` carries the requests that are no model call, such as token counts.
``metered`` counts those of them that run a model all the same.
"""
