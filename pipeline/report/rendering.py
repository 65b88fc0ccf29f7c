"""Templates into HTML. Every value is escaped, and a page may run only the code that is built into it."""

from base64 import b64encode
from functools import cache
from hashlib import sha256
from pathlib import Path
from urllib.parse import urlencode

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from probe_resume.pipeline.core.plain import digest
from probe_resume.pipeline.core.text import count, visible
from probe_resume.pipeline.report import figures
from probe_resume.pipeline.report.tables import Filter

_TEMPLATES = Path(__file__).with_name("templates")


def render(template: str, **values: object) -> bytes:
    return _environment().get_template(template).render(**values).encode()


@cache
def templates_digest() -> str:
    return digest([path.read_bytes() for path in sorted(_TEMPLATES.iterdir())])


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: figures.spelled_out(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        optimized=False,
    )
    code = {
        name: (_TEMPLATES / name).read_text(encoding="utf-8") for name in ("page.css", "tasks.js", "trial.js")
    }
    policy = (
        f"default-src 'none'; style-src {_hash(code['page.css'])}; "
        f"script-src {_hash(code['tasks.js'])} {_hash(code['trial.js'])}; "
        "img-src data: file: 'self'; base-uri 'none'; form-action 'none'"
    )
    environment.globals.update(
        code={name: Markup(text) for name, text in code.items()},
        policy=Markup(policy),
        f=figures,
        count=count,
        address=_address,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def _address(only: Filter, model: str | None) -> str:
    chosen = {"model": model, **only} if model is not None else only
    return "#" + urlencode({visible(key): visible(value) for key, value in chosen.items()})


def _hash(code: str) -> str:
    return f"'sha256-{b64encode(sha256(code.encode()).digest()).decode()}'"
