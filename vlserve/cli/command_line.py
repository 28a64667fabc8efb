"""Reads a command line the way vLLM does, and rewrites it as click reads one."""

import difflib
import json
import re
from collections import deque
from collections.abc import Collection, Sequence

import click

from vlserve.cli.foreign import FOREIGN, REFUSED, RENAMED, SHORT, VARIABLES
from vlserve.cli.values import scalar

_ATTACHED = re.compile(r"(-O|-cc|-sc)=?(.+)", re.DOTALL)  # -O3, -cc.mode=0


class CommandLine:
    """`--max_model_len 8k`, `--limit-mm-per-prompt.image 4`, `--a-list x y`, and foreign flags."""

    def __init__(
        self, params: Sequence[click.Parameter], lists: Collection[str], words: Sequence[str]
    ) -> None:
        """`lists` names the options that take any number of words."""
        options = [param for param in params if isinstance(param, click.Option)]
        self._options = {name: o for o in options for name in (*o.opts, *o.secondary_opts)}
        self._lists = lists
        self._rest = deque(words)
        self._names: list[str] = []  # after --served-model-name
        self._arguments: list[str] = []
        self._flags: list[str] = []
        self.variables: dict[str, str] = {}
        self.notes: list[str] = []
        self.refusals: list[str] = []
        while self._rest:
            self._read(self._rest.popleft())
        has_model = self._arguments or any(flag.startswith("--model=") for flag in self._flags)
        if len(self._names) > 1 and not has_model and len(options) < len(params):
            self._arguments.append(self._names.pop())  # --served-model-name NAME MODEL
        names = [f"--served-model-name={name}" for name in self._names]
        self.words = [*self._flags, *names, "--", *self._arguments]

    def _read(self, word: str) -> None:
        if word == "--":
            self._arguments += self._rest
            self._rest.clear()
        elif not _is_flag(word):
            self._arguments.append(word)
        elif word in self._options or word.startswith("--") or word.split("=")[0] in SHORT:
            flag, equals, value = word.partition("=")
            flag, _, key = flag.partition(".")
            flag = flag.replace("_", "-")
            flag = flag if flag in self._options else SHORT.get(flag, flag)
            self._read_flag(flag, key, [value] if equals else [])
        elif attached := _ATTACHED.fullmatch(word):
            flag, rest = attached.groups()
            self._read(SHORT[flag] + (rest if rest.startswith(".") else f"={rest}"))
        else:
            self._flags.append(word)  # click reads -iFILE

    def _read_flag(self, flag: str, key: str, given: list[str]) -> None:
        if flag in self._options:
            self._read_own(flag, key, given)
        elif flag in VARIABLES:
            self.variables[VARIABLES[flag]] = "".join(given or self._take(1))
            self.notes.append(f"{flag} sets {VARIABLES[flag]}.")
        elif rule := FOREIGN.get(flag) or FOREIGN.get(flag.replace("--no-", "--", 1)):
            values = given or self._take(rule.values)
            if not (others := [value for value in values if not rule.accepts(value)]):
                self.notes.append(f"{flag} is accepted and changes nothing: {rule.note}.")
            elif flag in RENAMED:
                self._rename(flag, values)
            else:
                self.refusals.append(f"{flag} cannot be {others[0]!r}: {rule.advice}.")
        elif flag in RENAMED:
            self._rename(flag, given)
        else:
            if not given:
                self._take(1)
            close = difflib.get_close_matches(flag, self._options, 1, 0.8)
            advice = f"the nearest is {close[0]}" if close else "leave it out, or see --help"
            self.refusals.append(f"There is no {flag}: {REFUSED.get(flag, advice)}.")

    def _rename(self, flag: str, given: list[str]) -> None:
        self.notes.append(f"{flag} is read as {RENAMED[flag]}.")
        self._read("=".join([RENAMED[flag], *given]))

    def _read_own(self, flag: str, key: str, given: list[str]) -> None:
        option = self._options[flag]
        if option.is_flag or option.count:
            self._flags.append("=".join([flag, *given]))
            return
        values = given or (self._take(len(self._rest)) if option.name in self._lists else [])
        if not values and self._rest:
            values = [self._rest.popleft()]
        if not values:
            self.refusals.append(f"{flag} needs a value.")
        elif option.name == "served_model_name":
            self._names = values
        else:
            if key:
                values = [json.dumps({key: scalar(value)}) for value in values]
            self._flags += [f"{max(option.opts, key=len)}={value}" for value in values]

    def _take(self, most: int) -> list[str]:
        values: list[str] = []
        while len(values) < most and self._rest and not _is_flag(self._rest[0]):
            values.append(self._rest.popleft())
        return values


def _is_flag(word: str) -> bool:
    return re.match(r"-[-a-zA-Z]", word) is not None
