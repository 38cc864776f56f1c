"""What tokens cost: the configured price, else the listed one, else an estimate from the model's family.

Any function here may import the price table, which is slow: call them off the event loop.
"""

import dataclasses
import logging
from collections.abc import Sequence
from functools import lru_cache

import msgspec

from tideover.config import Config, Price, Provider
from tideover.providers import price_table
from tideover.providers.routes import Destination
from tideover.records import Booking, Usage
from tideover.wires.billing import Charge

log = logging.getLogger("tideover")

BYTES_PER_TOKEN = 4
# Server-side tools and stored responses can fill the context, however small the request.
_LARGE_CONTEXT = 200_000
_LARGE_OUTPUT = 128_000


class Bill(msgspec.Struct, frozen=True):
    """What there is to price about an attempt."""

    destination: Destination
    parts: Sequence[Charge]
    """What the provider reported."""
    guess: Usage | None
    """For an attempt that may be billed, in case its reported usage is not whole."""


def settle(booking: Booking, bill: Bill) -> Booking:
    """The attempt with its cost, unless the provider stated it, or else with an estimate."""
    if booking.cost_usd is not None:
        return booking
    destination, models = bill.destination, [part.model or booking.model for part in bill.parts]
    costs = [_cost(destination, model, part) for model, part in zip(models, bill.parts, strict=True)]
    if costs and None not in costs:
        total = round(sum(filter(None, costs)), 10)
        if any(_family(destination, model) for model in models):
            return msgspec.structs.replace(booking, estimated_cost_usd=total)
        return msgspec.structs.replace(booking, cost_usd=total, estimated_cost_usd=None)
    if bill.guess is None:
        return booking
    # A stream that was cut may have named its tier, and said how long its cache writes are kept.
    guess = dataclasses.replace(bill.parts[-1], usage=bill.guess) if bill.parts else Charge(bill.guess)
    return msgspec.structs.replace(booking, estimated_cost_usd=_cost(destination, booking.model, guess))


def ceiling(destination: Destination, model: str, size: int = 0, max_output: int | None = None) -> float | None:
    """For a cost cap: the most that ``size`` bytes of request cost at standard rates, or ``None`` with no price."""
    if family := _family(destination, model):
        _say_once(
            f"{model} has no listed price, so the cost cap counts it as the dearest {family} model, as an estimate. "
            f"To count it exactly, {_how_to_price(destination.name, model)}."
        )
    tokens = max(size, _LARGE_CONTEXT)
    written = max_output or _LARGE_OUTPUT
    costs = [cost(destination, model, Usage(tokens, written, 0, cached)) for cached in (0, tokens)]
    return None if None in costs else max(filter(None, costs), default=0)


def unpriced(provider: str, model: str) -> str:
    return f"a cost cap needs a price for {provider}/{model}: {_how_to_price(provider, model)}"


def cost(destination: Destination, model: str, usage: Usage) -> float | None:
    """In dollars, at standard rates."""
    return _cost(destination, model, Charge(usage))


def cost_of(config: Config, model: str, usage: Usage) -> float | None:
    """What an agent's own tokens cost, by the model's name alone. The config file's prices come first."""
    model = model.partition("[")[0]  # Claude Code adds the size of the context, as in [1m]
    for name in (model, model.partition("/")[2]):
        for provider_name, provider in config.providers.items():
            if name in provider.models and provider.models[name].price:
                return cost(Destination(provider_name, provider), name, usage)
    return cost(Destination("", Provider(base_url="")), model, usage)


def _how_to_price(provider: str, model: str) -> str:
    return f'set price = {{ input = ..., output = ... }} in [providers.{provider}.models."{model}"]'


@lru_cache(maxsize=256)
def _say_once(text: str) -> None:
    log.warning("%s", text)


def _price(destination: Destination, model: str) -> Price | price_table.Listing | None:
    settings = destination.settings
    if model in settings.models and (price := settings.models[model].price):
        return price
    if destination.name == "ollama" or not model:
        return None
    return price_table.find(destination.name, settings.base_url, model)


def _family(destination: Destination, model: str) -> str | None:
    """The family that the model is priced by, if it has no price of its own."""
    price = _price(destination, model)
    return price.family if isinstance(price, price_table.Listing) else None


def _cost(destination: Destination, model: str, charge: Charge) -> float | None:
    usage = charge.usage
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    if usage.input_tokens < (cached := usage.cache_read_tokens + usage.cache_write_tokens):
        usage = msgspec.structs.replace(usage, input_tokens=usage.input_tokens + cached)  # it left them out
    price = _price(destination, model)
    if isinstance(price, Price):
        return _configured(price, usage)
    return None if price is None else price.cost(dataclasses.replace(charge, usage=usage))


def _configured(price: Price, usage: Usage) -> float:
    fresh = (usage.input_tokens or 0) - usage.cache_read_tokens - usage.cache_write_tokens
    return (
        fresh * price.input
        + (usage.output_tokens or 0) * price.output
        + usage.cache_read_tokens * (price.input if price.cache_read is None else price.cache_read)
        + usage.cache_write_tokens * (price.input if price.cache_write is None else price.cache_write)
    ) / 1_000_000
