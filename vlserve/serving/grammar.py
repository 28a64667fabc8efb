"""What a request's answer must look like, as a grammar for llguidance."""

import asyncio
import contextlib
import hashlib
import re
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE
from pathlib import Path
from typing import NamedTuple

from cachetools import LRUCache
from llguidance import regex_to_lark

from vlserve.errors import ApiError, invalid, unavailable
from vlserve.prompt.tokenizer import Tokenizer
from vlserve.serving import body, reasoning
from vlserve.serving.lark import json_rule, literal
from vlserve.serving.request import Format, Function, Json, Tools
from vlserve.serving.tools import ToolFormat

MAX_GRAMMAR_BYTES = 1 << 20
# The engine compiles a grammar again, between two steps, so this also bounds that pause.
COMPILE_SECONDS = 1.0
WAIT_SECONDS = 30.0  # for a compiler that gets no CPU time
COMPILERS = 4
REMEMBERED = 4096

_MORE_PROPERTIES = {"additionalProperties", "patternProperties", "minProperties"}
_MORE_PROPERTIES |= {"$ref", "allOf", "anyOf", "oneOf"}


class Grammar(NamedTuple):
    source: str  # in llguidance's dialect of Lark
    param: str  # the field to blame for it
    rule: str | None = None  # what `start` stands for, if the grammar is that one rule
    spelled_out: str | None = None  # the same without token ids, for a compiler with no tokenizer


def _one_rule(rule: str, param: str) -> Grammar:
    return Grammar(f"start: {rule}\n", param, rule)


async def for_answer(wanted: Format) -> Grammar:
    value, param = wanted.value, wanted.param
    _check_size(len(literal(value)), param)
    if wanted.kind == "regex":
        return _one_rule(f"/{regex_to_lark(value)}/", param)
    if wanted.kind == "choice":
        return Grammar(f"start: CHOICE\nCHOICE: {' | '.join(map(literal, value))}\n", param)
    if wanted.kind == "grammar":
        return Grammar(value, param)
    if isinstance(value, str):
        try:
            value = await body.parse(value.encode())
        except ApiError as error:
            raise invalid(error.message.replace("The body", param), param) from None
    return _one_rule(json_rule(value), param)


def for_tools(
    tools: Tools, form: type[ToolFormat], tokenizer: Tokenizer, answer: Grammar | None
) -> Grammar | None:
    """Calls that fit their schemas and, unless one is required, the answer in their place.

    A model that may choose is left alone unless a function is `strict` or the answer has a format.
    """
    functions, required = tools.functions, tools.required
    if not required and answer is None and not any(function.strict for function in functions):
        return None
    if answer is not None and answer.rule is None and not required:
        raise invalid(f"{answer.param} cannot be combined with tools.", answer.param)

    def write(opening: str, closing: str) -> str:
        calls = f'{opening} call ("\\n" {opening} call)*' if tools.parallel else f"{opening} call"
        if required:
            lines = [f"start: {calls}"]
        elif answer is not None:
            lines = [f"start: answer | {calls}", f"answer: {answer.rule}"]
        else:
            lazy = "" if opening.startswith("<[") else "[lazy]"
            lines = ["start: (lead call)* TEXT", f"lead{lazy}: TEXT {opening}", r"TEXT: /(.|\n)*/"]
        lines.append(f"call: ({' | '.join(f'f{i}' for i in range(len(functions)))}) {closing}")
        return "\n".join(lines + rules) + "\n"

    _check_size(len(literal([function.parameters for function in functions])), "tools")
    rules, size = [], 0
    for i, function in enumerate(functions):
        for rule in form.rules(f"f{i}", function.name, _arguments(function)):
            rules.append(rule)
            _check_size(size := size + len(rule), "tools")  # a format may repeat a schema often
    source = write(_tag(form.OPEN, tokenizer), _tag(form.CLOSE, tokenizer))
    return Grammar(source, "tools", spelled_out=write(literal(form.OPEN), literal(form.CLOSE)))


def after_reasoning(source: str, opened: bool, tokenizer: Tokenizer) -> str:
    """The same grammar, after any reasoning. Unless it is `opened`, there may be none."""
    opening, closing = _tag(reasoning.OPEN, tokenizer), _tag(reasoning.CLOSE, tokenizer)
    lines = [
        "start: thought BREAK? answer" if opened else f"start: ({opening} thought BREAK?)? answer",
        f"thought{'' if closing.startswith('<[') else '[lazy]'}: TEXT {closing}",
        r"TEXT: /(.|\n)*/",
        r"BREAK: /\n\n?/",
        f"answer: %lark {{\n{source}\n}}\n",
    ]
    return "\n".join(lines)


def _arguments(function: Function) -> Json:
    """JSON Schema lets unlisted properties in, but the function would fail on an invented one."""
    schema: Json = {**(function.parameters or {"properties": {}}), "type": "object"}
    listed, needed = schema.get("properties"), schema.get("required", [])
    plain = isinstance(listed, dict) and isinstance(needed, list)
    if (
        plain
        and not _MORE_PROPERTIES & schema.keys()
        and set(map(str, needed)) <= set(listed or ())
    ):
        schema["additionalProperties"] = False
    return schema


def _tag(text: str, tokenizer: Tokenizer) -> str:
    """A model that has a token for the tag was trained to write it so, and not in pieces."""
    token = tokenizer.token_id(text)
    return literal(text) if token is None else f"<[{token}]>"


def _check_size(size: int, param: str) -> None:
    if size > MAX_GRAMMAR_BYTES:
        raise invalid(f"{param} is over {MAX_GRAMMAR_BYTES} bytes, the limit.", param)


class GrammarChecker:
    """Compiles each new grammar in a process of its own, so the engine gets only sound ones."""

    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(COMPILERS)
        self._problems: LRUCache[bytes, str] = LRUCache(REMEMBERED)  # empty for a sound grammar

    async def check(self, grammar: Grammar) -> None:
        _check_size(len(grammar.source), grammar.param)
        key = hashlib.sha256(grammar.source.encode()).digest()
        if key not in self._problems:
            async with self._slots:
                if key not in self._problems:
                    self._problems[key] = await _compile(grammar.spelled_out or grammar.source)
        if problem := self._problems[key]:
            raise invalid(f"Cannot use {grammar.param}: {problem}", grammar.param, "invalid_schema")


async def _compile(source: str) -> str:
    """What is wrong with the grammar, if anything."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("grammar_check.py"))]
    process = await asyncio.create_subprocess_exec(
        *command,
        str(COMPILE_SECONDS),
        stdin=PIPE,
        stdout=PIPE,
        stderr=DEVNULL,
        start_new_session=True,
    )
    try:
        async with asyncio.timeout(WAIT_SECONDS):
            output, _ = await process.communicate(source.encode())
    except TimeoutError:
        raise _interrupted() from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    if process.returncode == -signal.SIGPROF:
        return f"it takes over {COMPILE_SECONDS:g} s to compile and to begin, the limit"
    if process.returncode in (-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS):
        return "it is too large or too deeply nested to compile"
    if process.returncode:
        raise _interrupted()
    problem, *details = output.decode().split("\n")
    problem += "".join(line.removeprefix("error:") for line in details if line.startswith("error:"))
    if "NoExtension" in problem:
        return "no answer can fit it"
    return re.sub(r"^at \d+\(\d+\): (?=failed to compile JSON)", "", problem)[:500]


def _interrupted() -> ApiError:
    return unavailable("The schema's compiler did not finish. Try again.")
