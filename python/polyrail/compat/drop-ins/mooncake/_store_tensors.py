"""The calls of `MooncakeDistributedStore` for whole torch tensors."""

from collections.abc import Iterable
from typing import Any

import polyrail
from mooncake._setup import log
from mooncake._store_client import INVALID, PLAIN, Connected, Keys
from mooncake._store_types import ReplicateConfig
from polyrail import _native, _tensors


class TensorCalls(Connected):
    def pub_tensor(self, key: str, tensor: object, config: ReplicateConfig = PLAIN) -> int:
        return self._put_tensors([key], [tensor], config, replace=False)[0]

    def upsert_pub_tensor(self, key: str, tensor: object, config: ReplicateConfig = PLAIN) -> int:
        return self._put_tensors([key], [tensor], config, replace=True)[0]

    def batch_pub_tensor(
        self, keys: Keys, tensors_list: Iterable[object], config: ReplicateConfig = PLAIN
    ) -> list[int]:
        return self._put_tensors(list(keys), list(tensors_list), config, replace=False)

    def batch_upsert_pub_tensor(
        self, keys: Keys, tensors_list: Iterable[object], config: ReplicateConfig = PLAIN
    ) -> list[int]:
        return self._put_tensors(list(keys), list(tensors_list), config, replace=True)

    put_tensor, upsert_tensor = pub_tensor, upsert_pub_tensor
    batch_put_tensor, batch_upsert_tensor = batch_pub_tensor, batch_upsert_pub_tensor

    def get_tensor(self, key: str) -> Any:
        return self.batch_get_tensor([key])[0]

    def batch_get_tensor(self, keys: Keys) -> list[Any]:
        keys = list(keys)
        return list(map(_decode, keys, self._ready.calls.get_values(keys)))

    def _put_tensors(self, keys: list[str], tensors: list[object], config: ReplicateConfig, replace: bool) -> list[int]:
        if len(keys) != len(tensors):
            log.error("a put failed: there are %d keys, but %d tensors", len(keys), len(tensors))
            return [INVALID] * len(keys)
        values = {}
        for index, tensor in enumerate(tensors):
            try:
                values[index] = _tensors.encode(tensor)
            except polyrail.InvalidError as error:
                log.error("a put of %r failed: %s", keys[index], error)
        codes = self._ready.calls.put([keys[index] for index in values], values.values(), config._options(replace))
        by_index = dict(zip(values, codes, strict=True))
        return [by_index.get(index, INVALID) for index in range(len(keys))]


def _decode(key: str, value: _native.Value | None) -> Any:
    try:
        return None if value is None else _tensors.decode(key, memoryview(value))
    except polyrail.InvalidError as error:
        log.error("a get failed: %s", error)
        return None
