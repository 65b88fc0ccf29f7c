"""JUnit XML reports printed anywhere in a log. Ids are `classname.name`.

A log is no XML document: it may hold several reports amid other text, the last one cut short.
So tags are found here, and only each tag by itself goes to the XML parser.
"""

import re
from collections.abc import Iterator
from xml.etree import ElementTree

from probe_resume.graders.logs.findings import Finding
from probe_resume.pipeline.core.records import TestStatus

_TOKEN = re.compile(
    r"<!\[CDATA\[.*?(?:\]\]>|\Z)|<!--.*?(?:-->|\Z)|</testcase\s*+>"
    r"""|<(?P<tag>testcase|failure|error|skipped)(?=[\s/>])(?P<rest>(?:[^<>"']|"[^<"]*+"|'[^<']*+')*+)>""",
    re.DOTALL,
)


def read_junit(lines: list[str]) -> Iterator[Finding]:
    test = ""
    status: TestStatus = "passed"
    for token in _TOKEN.finditer("\n".join(lines)):
        tag, rest = token["tag"], token["rest"]
        if tag == "testcase":
            attributes = _attributes(rest)
            test = ".".join(filter(None, (attributes.get("classname"), attributes.get("name"))))
            status = "skipped" if attributes.get("status") in ("notrun", "disabled") else "passed"
        elif tag == "skipped":
            status = "xfailed" if _attributes(rest).get("type") == "pytest.xfail" else "skipped"
        elif tag:  # Surefire's flakyFailure, a try before a pass, is rightly not among these
            yield test, "failed"
            test = ""
        if token[0].startswith("</") or (tag == "testcase" and rest.endswith("/")):
            yield test, status
            test = ""


def _attributes(text: str) -> dict[str, str]:
    try:
        return ElementTree.fromstring(f"<tag {text.removesuffix('/')}/>").attrib
    except (ElementTree.ParseError, UnicodeError):
        return {}
