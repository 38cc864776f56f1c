"""AWS Signature Version 4. A signature covers the host and lapses in minutes, so the proxy signs each attempt.

botocore comes with the extra ``aws``. It is slow to import and can wait on files, helpers and the network, so
call ``Signer`` from a thread.
"""

import importlib.util
import threading
from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Meta, Struct

from tideover.errors import TideoverError, UnavailableError

if TYPE_CHECKING:
    from botocore.credentials import Credentials, ReadOnlyCredentials

NEEDS_EXTRA = "signing for AWS needs the aws extra; install tideover again with [aws]"
SIGNATURE_HEADERS = ("authorization", "x-amz-date", "x-amz-security-token", "x-amz-content-sha256")


class AwsKeys(Struct, frozen=True):
    access_key_id: str
    secret_access_key: str
    session_token: str | None = None

    def __repr__(self) -> str:
        return "AwsKeys([redacted])"


class SigV4(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How a route is signed. With neither ``keys`` nor ``profile``, botocore looks in its usual places."""

    region: Annotated[str, Meta(pattern=r"\A[a-z0-9-]{1,40}\Z")]
    service: Literal["bedrock", "bedrock-mantle", "aws-external-anthropic"] = "bedrock"
    profile: str | None = None
    keys: AwsKeys | None = None


def available() -> bool:
    return importlib.util.find_spec("botocore") is not None


class Signer:
    def __init__(self, terms: SigV4) -> None:
        self._terms = terms
        self._credentials: Credentials | None = None
        self._lock = threading.Lock()

    def sign(self, method: str, url: str, content_type: str | None, body: bytes) -> tuple[dict[str, str], list[str]]:
        """Return the headers that sign a request, and the credentials that must be blanked in its answer."""
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        keys = self._current_keys()
        request = AWSRequest(method, url, {"content-type": content_type} if content_type else {}, body)
        SigV4Auth(keys, self._terms.service, self._terms.region).add_auth(request)
        return dict(request.headers.items()), list(filter(None, (keys.access_key, keys.secret_key, keys.token)))

    def forget(self) -> None:
        """Look the credentials up again next time. A user or a helper may have written new ones."""
        self._credentials = None

    def _current_keys(self) -> "ReadOnlyCredentials":
        from botocore.exceptions import ConnectionError, HTTPClientError, MissingDependencyException

        try:
            with self._lock:
                credentials = self._credentials = self._credentials or self._find()
            # This renews credentials that are about to lapse.
            keys = None if credentials is None else credentials.get_frozen_credentials()
        except MissingDependencyException:  # a profile from `aws login` needs botocore's own extra
            raise TideoverError(NEEDS_EXTRA) from None
        # Each source of credentials has errors of its own. Their text can quote a helper's output, so it is left out.
        except Exception as error:
            self.forget()
            kind = UnavailableError if isinstance(error, ConnectionError | HTTPClientError) else TideoverError
            raise kind(f"cannot get AWS credentials ({type(error).__name__}); {self._advice()}") from None
        if keys is None:
            raise TideoverError(f"no AWS credentials were found; {self._advice()}")
        return keys

    def _find(self) -> "Credentials | None":
        from botocore.credentials import Credentials
        from botocore.session import Session

        if keys := self._terms.keys:
            return Credentials(keys.access_key_id, keys.secret_access_key, keys.session_token)
        return Session(profile=self._terms.profile).get_credentials()

    def _advice(self) -> str:
        profile = f" with the profile {self._terms.profile!r}" if self._terms.profile else ""
        return f"check that `aws sts get-caller-identity` works{profile}"
