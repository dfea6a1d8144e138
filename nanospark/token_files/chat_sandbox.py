"""Render chat templates as transformers does. chat_template.py runs this as a subprocess, and talks JSON Lines to it.

A template is untrusted code. Jinja's sandbox keeps it away from Python and from files. The subprocess's limits stop
it from looping forever or filling the memory.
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

MAX_SECONDS, MAX_MEMORY, MAX_CHARS = 10, 2**30, 2**25  # for one call of the template


class GenerationTag(jinja2.ext.Extension):
    """Accepts and ignores {% generation %}, with which a few templates mark the assistant's text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def raise_exception(message: str) -> None:
    raise jinja2.TemplateError(message)


@cache
def compile_template(source: str) -> jinja2.Template:
    extensions = [GenerationTag, jinja2.ext.loopcontrols]
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    sandbox.globals |= {"raise_exception": raise_exception, "strftime_now": lambda form: datetime.now().strftime(form)}
    return sandbox.from_string(source)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent; this process ends when stdin closes
    with suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
    for line in sys.stdin:
        signal.alarm(int(sys.argv[1]))  # there is no handler, so the alarm kills the process, even inside C code
        try:
            source, variables = json.loads(line)
            text = compile_template(source).render(variables)
            reply = {"text": text} if len(text) <= MAX_CHARS else {"error": f"over {MAX_CHARS:,} characters"}
        except Exception as error:
            reply = {"error": str(error)[:300] or type(error).__name__}
        signal.alarm(0)
        print(json.dumps(reply), flush=True)
