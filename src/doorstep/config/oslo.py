"""Imports oslo.config without three libraries that only features we do not use need.

They would be a quarter of a command's start. Each is still imported if something does use it.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

__all__ = ["cfg"]


class _Deferred(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


_stand_ins = {name: _Deferred(name) for name in ("netaddr", "rfc3986", "stevedore") if name not in sys.modules}
sys.modules.update(_stand_ins)
try:
    from oslo_config import cfg
finally:
    for _name in _stand_ins:
        if isinstance(sys.modules.get(_name), _Deferred):
            del sys.modules[_name]
