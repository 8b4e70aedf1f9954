"""The names that clients take from NIXL's native module."""

from dataclasses import dataclass
from enum import IntEnum

from nixl._backends import PLUGINS
from nixl._descriptors import nixl_mem_t, nixlRegDList, nixlXferDList
from nixl._errors import (
    nixlBackendError,
    nixlCancelledError,
    nixlInvalidParamError,
    nixlMismatchError,
    nixlNotAllowedError,
    nixlNoTelemetryError,
    nixlNotFoundError,
    nixlNotPostedError,
    nixlNotSupportedError,
    nixlRemoteDisconnectError,
    nixlRepostActiveError,
    nixlUnknownError,
)

__all__ = [
    "BLK_SEG",
    "DEFAULT_COMM_PORT",
    "DRAM_SEG",
    "FILE_SEG",
    "HAVE_UCX_GPU_DEVICE_API",
    "NIXL_INIT_AGENT",
    "NIXL_THREAD_SYNC_DEFAULT",
    "NIXL_THREAD_SYNC_NONE",
    "NIXL_THREAD_SYNC_RW",
    "NIXL_THREAD_SYNC_STRICT",
    "OBJ_SEG",
    "VRAM_SEG",
    "nixlAgent",
    "nixlAgentConfig",
    "nixlBackendError",
    "nixlCancelledError",
    "nixlInvalidParamError",
    "nixlMismatchError",
    "nixlNoTelemetryError",
    "nixlNotAllowedError",
    "nixlNotFoundError",
    "nixlNotPostedError",
    "nixlNotSupportedError",
    "nixlRegDList",
    "nixlRemoteDisconnectError",
    "nixlRepostActiveError",
    "nixlUnknownError",
    "nixlXferDList",
    "nixlXferTelemetry",
    "nixl_mem_t",
    "nixl_thread_sync_t",
]

DEFAULT_COMM_PORT = 8888
HAVE_UCX_GPU_DEVICE_API = False
NIXL_INIT_AGENT = ""

DRAM_SEG, VRAM_SEG, BLK_SEG, OBJ_SEG, FILE_SEG = list(nixl_mem_t)


class nixl_thread_sync_t(IntEnum):
    """An agent is safe to share between threads whichever is chosen."""

    NIXL_THREAD_SYNC_NONE = 0
    NIXL_THREAD_SYNC_STRICT = 1
    NIXL_THREAD_SYNC_RW = 2
    NIXL_THREAD_SYNC_DEFAULT = 0


NIXL_THREAD_SYNC_NONE, NIXL_THREAD_SYNC_STRICT, NIXL_THREAD_SYNC_RW = list(nixl_thread_sync_t)
NIXL_THREAD_SYNC_DEFAULT = NIXL_THREAD_SYNC_NONE


class nixlAgentConfig:
    """Takes any setting for threads, and none has an effect."""


class nixlAgent:
    """SGLang puts one in place of `nixl_agent.agent` to change its locking, which the drop-in has no need of."""

    def __init__(self, name: str, config: nixlAgentConfig) -> None:
        pass

    def getAvailPlugins(self) -> list[str]:
        return list(PLUGINS)


@dataclass
class nixlXferTelemetry:
    """Times are in microseconds, and `startTime` is on the monotonic clock."""

    startTime: int = 0
    postDuration: int = 0
    xferDuration: int = 0
    totalBytes: int = 0
    descCount: int = 0
