"""Errors that are shown to users as they are: each message names the cause and the fix."""


class TideoverError(Exception):
    """Wrong usage or configuration, or something that tideover needs is missing. Nothing was started."""


class UnavailableError(TideoverError):
    """The ledger or a shared proxy is out of reach. The same request may work later."""
