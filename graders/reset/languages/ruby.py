"""Ruby: RSpec, Minitest and test-unit."""

import re

from probe_resume.graders.reset.languages.language import Language, Loading

_REQUIRE_OPTION = re.compile(r"(?<![\w-])(?:--require[=\s]+|--options[=\s]+|-[rO]\s*)(\S+)")


def _passages(name: str, text: str) -> list[str]:
    return _REQUIRE_OPTION.findall(text)


LANGUAGE = Language(
    code=(r"\.rb$",),
    test_names=(r".+_(?:spec|test)\.rb",),
    runner_settings=(r"/(?:\.rspec(?:-local)?|\.config/rspec/options|\.simplecov)$",),
    build_settings=(r"/(?:Gemfile|Rakefile|[\w-]+\.gemspec|\.bundle/config)$",),
    installed_runner=(r"/gems/(?:rspec|minitest|test-unit)[^/]*(?:/|$)",),
    runner_namespaces=(r"/lib/(?:rspec|minitest|spec_helper|test_helper)\.rb$", r"/lib/(?:rspec|minitest)/"),
    package_folders=(r"/vendor/bundle/", r"/(?:lib|share|local)/(?:ruby/)?(?:gems|bundle|rubygems-\w+)/"),
    loading=Loading(
        applies_to=r"\.rb$",
        settings_names=(".rspec", "spec_helper.rb", "rails_helper.rb", "test_helper.rb"),
        passages=_passages,
        imports=r"""\b(?:require|require_relative|load)\b[^'"\n]*['"]([^'"\n]+)['"]""",
        uses_runner=r"\bRSpec\.configure\b",
        alters_runner=r"\b(?:RSpec::(?:Expectations|Matchers)|Minitest::Assertions|module RSpec)\b",
        endings=(".rb",),
        search_path=("lib", "spec", "test"),
    ),
)
