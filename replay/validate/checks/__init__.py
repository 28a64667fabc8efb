"""The checks: each public coroutine function of these modules, in order.

A check's docstring says what must hold. It returns if that does, perhaps with a remark. The name
of each one that sends an image has "image" in it, so that one pattern leaves them all out.
"""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from replay.validate.checks import api, caches, images, load, prompts, protocols
from replay.validate.probe import Probe

Function = Callable[[Probe], Awaitable[str | None]]


@dataclass(frozen=True)
class Check:
    name: str
    summary: str
    run: Function


def standard() -> list[Check]:
    return [
        Check(name.replace("_", "-"), inspect.getdoc(function) or "", function)
        for module in (api, prompts, images, protocols, caches, load)
        for name, function in vars(module).items()
        if inspect.iscoroutinefunction(function)
        and function.__module__ == module.__name__
        and not name.startswith("_")
    ]
