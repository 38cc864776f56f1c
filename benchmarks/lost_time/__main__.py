"""``make lost-time``. It takes about 10 minutes, most of them idle."""

import argparse
import os
import sys
import tempfile

from benchmarks.lost_time import crowd, silences, subscription
from benchmarks.results import Results, choose
from tests.support.lab import KEY

PARTS = {
    "hangs": silences.hangs,
    "thinker": silences.thinker,
    "crowd": crowd.after_an_outage,
    "subscription": subscription.hung_stream,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="run the crowd on virtual time too, without its peer")
    options, parts = choose(parser, PARTS)
    results = Results()
    if subscription.hung_stream in parts:  # its agent is found through our environment, and gets an empty one
        parts.remove(subscription.hung_stream)
        subscription.hung_stream(options, results)
    with tempfile.TemporaryDirectory(prefix="tideover-benchmark-") as home:
        # The proxy and the SDK run in this process, and must see none of the user's keys, proxies or ledger.
        os.environ.clear()
        os.environ.update(HOME=home, TIDEOVER_HOME=home, LAB_KEY=KEY)
        for part in parts:
            part(options, results)
    return results.finish()


sys.exit(main())
