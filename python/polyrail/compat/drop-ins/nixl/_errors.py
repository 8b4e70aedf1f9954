"""NIXL's exceptions, and which of them stands for each of Polyrail's."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import polyrail

log = logging.getLogger("polyrail.compat.nixl")


class NixlError(Exception):
    status = "NIXL_ERR_UNKNOWN"

    @classmethod
    def because(cls, cause: object, *, logged: bool = True) -> Self:
        """Clients match on the status, so it leads the text."""
        if logged:
            log.error("%s: %s", cls.status, cause)
        return cls(f"{cls.status}: {cause}")


class nixlBackendError(NixlError):
    status = "NIXL_ERR_BACKEND"


class nixlCancelledError(NixlError):
    status = "NIXL_ERR_CANCELED"


class nixlInvalidParamError(NixlError):
    status = "NIXL_ERR_INVALID_PARAM"


class nixlMismatchError(NixlError):
    status = "NIXL_ERR_MISMATCH"


class nixlNoTelemetryError(NixlError):
    status = "NIXL_ERR_NO_TELEMETRY"


class nixlNotAllowedError(NixlError):
    status = "NIXL_ERR_NOT_ALLOWED"


class nixlNotFoundError(NixlError):
    status = "NIXL_ERR_NOT_FOUND"


class nixlNotPostedError(NixlError):
    status = "NIXL_ERR_NOT_POSTED"


class nixlNotSupportedError(NixlError):
    status = "NIXL_ERR_NOT_SUPPORTED"


class nixlRemoteDisconnectError(NixlError):
    status = "NIXL_ERR_REMOTE_DISCONNECT"


class nixlRepostActiveError(NixlError):
    status = "NIXL_ERR_REPOST_ACTIVE"


class nixlUnknownError(NixlError):
    status = "NIXL_ERR_UNKNOWN"


_COUNTERPARTS: dict[type[polyrail.Error], type[NixlError]] = {
    polyrail.BadAddressError: nixlInvalidParamError,
    polyrail.CancelledError: nixlCancelledError,
    polyrail.DeniedError: nixlNotAllowedError,
    polyrail.InvalidError: nixlInvalidParamError,
    polyrail.LimitError: nixlInvalidParamError,
    polyrail.OutOfBoundsError: nixlNotFoundError,
    polyrail.StaleError: nixlNotFoundError,
    polyrail.UnauthorizedError: nixlNotAllowedError,
    polyrail.UnknownRegionError: nixlNotFoundError,
    polyrail.UnreachableError: nixlRemoteDisconnectError,
    polyrail.VersionError: nixlMismatchError,
}


def counterpart(error: polyrail.Error, *, logged: bool = True) -> NixlError:
    # vLLM takes a disconnect as proof that nothing more can land.
    if error.effect == "unknown":
        return nixlBackendError.because(f"{error}; the write may still reach its target", logged=logged)
    return _COUNTERPARTS.get(type(error), nixlBackendError).because(error, logged=logged)


@contextmanager
def nixl_errors(*of_the_backend: type[polyrail.Error]) -> Iterator[None]:
    """`of_the_backend` are those that NIXL would leave to a back end to find, in this call."""
    try:
        yield
    except of_the_backend as error:
        raise nixlBackendError.because(error) from error
    except polyrail.Error as error:
        raise counterpart(error) from error
