"""Handles. Each frees itself when it is dropped."""

from nixl._agents import RemoteAgent
from nixl._errors import nixlInvalidParamError
from polyrail import _native

FarEnd = RemoteAgent | _native.FileMap


class nixl_prepped_dlist_handle:
    """A descriptor list whose addresses have been checked and translated."""

    __slots__ = ("__weakref__", "_list", "_remote")

    def __init__(self, prepared: _native.PreparedList, remote: FarEnd | None) -> None:
        self._list: _native.PreparedList | None = prepared
        self._remote = remote

    def release(self) -> None:
        self._list = None

    def _prepared(self) -> _native.PreparedList:
        if (prepared := self._list) is None:
            raise nixlInvalidParamError.because("the descriptor list has been released")
        return prepared


class nixl_xfer_handle:
    """A transfer that can be posted many times. Releasing or dropping it cancels a post that is still running."""

    __slots__ = ("__weakref__", "_backend", "_local", "_logged", "_remote", "_request")

    def __init__(self, request: _native.Request, local: _native.LocalMap, remote: FarEnd, backend: str) -> None:
        self._request, self._remote, self._backend = request, remote, backend
        # Keeps the agent's memory registered for as long as the handle lives.
        self._local = local
        self._logged = ""

    def release(self) -> None:
        self._request.release()
