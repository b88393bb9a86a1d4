"""Controls: the operators as a library would define them by default, as torch.ops.twin."""

import torch

import cudashare  # noqa: F401

_library = torch.library.Library("twin", "DEF")
ours = torch.ops.cudashare


def _define(name, traced):
    schema = str(getattr(ours, name).default._schema).removeprefix("cudashare::")
    _library.define(schema)
    _library.impl(name, getattr(ours, name), "CompositeExplicitAutograd")
    if hasattr(torch.library, "register_fake"):
        torch.library.register_fake(f"twin::{name}", traced, lib=_library)
    else:
        _library.impl(name, traced, "Meta")


_define("send", lambda channel, x: None)
_define("recv_copy", lambda _, size, dtype, device: torch.empty(size, dtype=dtype, device=device))
_define("open", lambda *_: torch.empty(64, device="cuda" if torch.cuda.is_available() else "cpu"))
