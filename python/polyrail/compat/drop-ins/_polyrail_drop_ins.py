"""Lets the drop-ins run in an environment where Polyrail is not installed, by loading the copy that holds them."""

import importlib.util
import sys
from pathlib import Path


def load_polyrail() -> None:
    if "polyrail" in sys.modules:
        return
    spec = importlib.util.spec_from_file_location("polyrail", Path(__file__).resolve().parents[2] / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules["polyrail"] = package = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(package)
    except BaseException:
        del sys.modules["polyrail"]
        raise


def alias_nixl(name: str) -> None:
    """Makes `name` another name for the `nixl` package and its modules."""
    for module in ("", "._api", "._bindings", "._utils", ".logging"):
        sys.modules[name + module] = importlib.import_module("nixl" + module)


load_polyrail()
