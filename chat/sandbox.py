"""Renders a chat template as transformers does, in Jinja's sandbox. template.py runs this file as a process.

A template is a stranger's code. The sandbox keeps it from Python and from files, but not from looping for ever or
filling the memory; the limits of a process do. Each line of stdin is JSON, and gets a line of JSON in answer.
"""

import json
import resource
import signal
import sys
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any

import jinja2.ext
import jinja2.sandbox

MAX_SECONDS, MAX_MEMORY, MAX_CHARS = 10, 2**30, 2**25  # for one conversation


class GenerationTag(jinja2.ext.Extension):
    """Some templates mark the assistant's text with it. Few do, so it is passed over."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def raise_exception(message: str) -> None:
    raise jinja2.TemplateError(message)


@cache
def compiled(source: str) -> jinja2.Template:
    extensions = [GenerationTag, jinja2.ext.loopcontrols]
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    sandbox.globals |= {"raise_exception": raise_exception, "strftime_now": lambda form: datetime.now().strftime(form)}
    return sandbox.from_string(source)


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends with its stdin
    with suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
    for line in sys.stdin:
        signal.alarm(MAX_SECONDS)  # which, with no handler, ends the process wherever it is
        try:
            source, variables = json.loads(line)
            text = compiled(source).render(variables)
            answer = {"text": text} if len(text) <= MAX_CHARS else {"error": f"over {MAX_CHARS:,} characters"}
        except Exception as error:
            answer = {"error": str(error)[:300] or type(error).__name__}
        signal.alarm(0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    serve()
