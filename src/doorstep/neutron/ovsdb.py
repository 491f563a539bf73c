"""Edit and watch single keys in OVSDB, over the connections that Neutron already has."""

from collections.abc import Callable
from typing import Any

from ovsdbapp.backend.ovs_idl import command, event


def put_key(row: Any, column: str, key: str, value: str | None) -> None:
    """Set or remove one key of a map, whatever its value on the server, and leave other writers' keys alone."""
    row.delkey(column, key)
    if value is not None:
        row.setkey(column, key, value)


class _Call(command.BaseCommand):
    def __init__(self, api: Any, function: Callable[[], object]) -> None:
        super().__init__(api)
        self._function = function

    def run_idl(self, txn: Any) -> None:
        self.result = self._function()


def transact(api: Any, function: Callable[[], object]) -> Any:
    """Run `function` on the connection's thread, where rows cannot change, and commit its edits as one."""
    return _Call(api, function).execute(check_error=True, log_errors=False)


class Watch(event.RowEvent):
    """A watch calls `changed(row)` when a row comes or goes, and after an update if `matters(row, old)` is true."""

    def __init__(self, table: str, matters: Callable[[Any, Any], bool], changed: Callable[[Any], None]) -> None:
        super().__init__((self.ROW_CREATE, self.ROW_UPDATE, self.ROW_DELETE), table, None)
        self._matters = matters
        self._changed = changed

    def match_fn(self, kind: str, row: Any, old: Any) -> bool:
        return kind != self.ROW_UPDATE or self._matters(row, old)

    def run(self, kind: str, row: Any, old: Any) -> None:
        self._changed(row)


def keys_changed(column: str, *keys: str) -> Callable[[Any, Any], bool]:
    def matters(row: Any, old: Any) -> bool:
        # `old` has only the columns that changed.
        before = getattr(old, column, None)
        if before is None:
            return False
        after = getattr(row, column)
        return any(before.get(key) != after.get(key) for key in keys)

    return matters
