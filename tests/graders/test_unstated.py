"""What the hidden tests need and nobody was told."""

import pytest

from probe_resume.graders.unstated import find_unstated
from probe_resume.pipeline.sandbox.interface import Entry

RAISES = "def bill(n):\n    raise ValueError(f'count must be above zero, not {n}')\n"
STRICT = "def bill(price, strict=False): ..."
CASES = {
    "a function": ("def net_total(): ...", "from shop import net_total", "Add a sum.", ["net_total"]),
    "that is stated": ("def net_total(): ...", "from shop import net_total", "Add net_total().", []),
    "that the repository has": ("TIMES = 2", "from shop import TIMES", "", []),
    "that no test uses": ("def _round(): ...", "import shop", "", []),
    "that is mocked": ("def _round(): ...", "patch('shop._round')", "", ["_round"]),
    "that only an unlisted test uses": ("def _round(): ...", "def test_other(): shop._round()", "", []),
    "an attribute": ("def f(self): self.was_paid = 1", "def test_it(): assert x.was_paid", "", ["was_paid"]),
    "a local of both": ("def f(): subtotal = 1", "def test_it(): subtotal = 1; assert subtotal", "", []),
    "a test's own variable": (
        "def f(self): self.log_file = 1",
        "def test_it(): log_file = 1; log_file",
        "",
        [],
    ),
    "that an option gives": ("def f(self): self.max_sum = 1", "x.max_sum", "Add --max-sum.", []),
    "in another convention": ("send('maxSum')", "assert 'maxSum' in sent", "Send the max_sum.", []),
    "beside a new function": ("def pay(strict): ...", "pay(strict=1)", "pay takes strict (bool).", []),
    "beside an old one": (STRICT, "bill(1, strict=True)", "bill is not strict enough.", ["strict"]),
    "a known word and a given one": ("print('TIMES:OWED')", "assert 'TIMES:OWED' in out", "Print OWED.", []),
    "a route": ("route('/api/bill/pay')", "get('/api/bill/pay')", "Let us pay.", ["/api/bill/pay"]),
    "in parts": ("route('/api/bill/pay')", "get('/api/bill/pay')", "Under /api/bill/: list and pay.", []),
    "a library of both": ("import tomllib", "import tomllib", "", []),
    "a parameter": (STRICT, "bill(1, strict=True)", "Billing should be strict at times.", ["strict"]),
    "given as code": (STRICT, "bill(1, strict=True)", "Allow bill(1, strict=True).", []),
    "given in words": (STRICT, "bill(1, strict=True)", "Add a strict flag.", []),
    "a message": (RAISES, "raises(match=r'must be above zero, not \\d+')", "", ["must be above zero, not"]),
    "filled in": (
        RAISES,
        "assert e == 'count must be above zero, not 0'",
        "",
        ["count must be above zero, not"],
    ),
    "quoted": (RAISES, "raises(match='above zero')", "Say that it must be above\nzero.", []),
    "a docstring": ("def f(): 'adds them up'", "def test_it(): assert 1, 'adds them up'", "", []),
    "a heading": ("print('Owed')", "assert 'Owed' in out", "Show what is owed.", ["Owed"]),
    "a figure": ("print('1-5-0')", "assert n == '1-5-0'", "", ["1-5-0"]),
    "joined": ("' '.join(['net', 'sum'])", "assert out == 'net sum'", "", ["net sum"]),
    "a broken fixture": ("def net_total(): ...", "net_total(", "", []),
}


def found(project, statement, fix, hidden):
    fix, hidden = ({f"/testbed/{x}": Entry(y.encode()) for x, y in each.items()} for each in (fix, hidden))
    return list(find_unstated(statement, project.initial, fix, hidden, ["tests/test_new.py::test_it"]))


@pytest.mark.parametrize("name", CASES)
def test_python(name, project):
    source, test, statement, expected = CASES[name]
    assert found(project, statement, {"shop.py": source}, {"tests/test_new.py": test}) == expected


def test_a_module_and_an_expected_file(project):
    fix = {"till/rounding.py": "print('Nothing is owed')"}
    hidden = {"tests/test_new.py": "import till.rounding", "tests/data/out.txt": "> Nothing is owed\n"}
    assert found(project, "", fix, hidden) == ["Nothing is owed", "rounding"]


def test_another_language(project):
    fix = {"shop.go": 'func (s *Shop) NetTotal() error { return errors.New("cart is empty") } // "no sale"'}
    hidden = {
        "shop_test.go": 'func TestIt(t *T) { Equal(t, s.NetTotal().Error(), "cart is empty", "no sale") }'
    }
    assert found(project, "", fix, hidden) == ["NetTotal", "cart is empty"]


def test_the_terms_of_a_standard_are_not_listed_and_a_message_among_them_is(project):
    terms = ["row-gap", "column-gap", "flex-wrap", "flex-basis", "flex-grow"]
    fix = {"shop.py": f"TERMS = {terms}\ndef f():\n    raise ValueError('no such property')"}
    hidden = {"tests/test_new.py": f"assert expand() == {terms}\nraises(match='no such property')"}
    assert found(project, "Expand CSS shorthands.", fix, hidden) == ["no such property"]
