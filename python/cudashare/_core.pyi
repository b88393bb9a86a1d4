from collections.abc import Iterable
from typing import Any, Literal, SupportsIndex, final

from typing_extensions import TypeAlias

_Framework: TypeAlias = Literal["torch", "cupy", "jax", "numpy", "dlpack"]
_Integers: TypeAlias = SupportsIndex | Iterable[SupportsIndex]

__version__: str

@final
class Array:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def readonly(self) -> bool: ...
    def data_ptr(self) -> int: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...

def share(
    x: object,
    *,
    readers: int | None = 1,
    ttl: float | None = 300.0,
    copy: bool | None = None,
    readonly: bool = False,
    stream: object = None,
) -> str: ...
def open(
    source: str | bytes,
    *,
    timeout: float | None = 10.0,
    stream: object = None,
    framework: _Framework | None = None,
) -> Any: ...
def revoke(token: str | bytes) -> None: ...
def wait_opened(token: str | bytes | None = None, *, timeout: float | None = None) -> bool: ...
def wait_released(token: str | bytes, *, timeout: float | None = None) -> bool: ...
def wait(x: object, *, timeout: float | None = None) -> None: ...
def publish(
    name: str,
    x: object,
    *,
    copy: bool | None = None,
    readonly: bool = False,
    stream: object = None,
) -> int: ...
def unpublish(name: str) -> None: ...
def empty(
    shape: _Integers,
    *,
    dtype: object,
    device: object,
    framework: _Framework | None = None,
) -> Any: ...
def from_pointer(
    ptr: int,
    shape: _Integers,
    dtype: object,
    *,
    strides: _Integers | None = None,
    owner: object = None,
    copy: bool = False,
    framework: _Framework | None = None,
) -> Any: ...
def open_ipc_handle(
    handle: object,
    shape: _Integers,
    dtype: object,
    *,
    strides: _Integers | None = None,
    offset: int = 0,
    device: object = 0,
    framework: _Framework | None = None,
) -> Any: ...
def record_stream(x: object, stream: object) -> None: ...
def stats() -> dict[str, int]: ...
def _main(arguments: list[str], relaunch: list[str]) -> int: ...
def _begin_exit() -> None: ...
def _use_torch(tensor: type, version: str, dtypes: list[str]) -> str | None: ...
