"""Go: `go test`, with the usual libraries of assertions."""

from probe_resume.graders.reset.languages.language import Language

_ASSERTIONS = r"(?:stretchr/testify|google/go-cmp|onsi/(?:gomega|ginkgo)|frankban/quicktest|gotest\.tools)"

_CODE = (r"\.go$",)

LANGUAGE = Language(
    code=_CODE,
    compiled_source=_CODE,
    test_names=(r".+_test\.go",),
    runner_settings=(r"/\.config/go/env$",),
    build_settings=(r"/go\.(?:mod|work)$",),  # `replace` can swap a library of assertions
    installed_runner=(rf"/(?:vendor|pkg/mod)/(?:github\.com/)?{_ASSERTIONS}(?:[@/]|$)",),
    toolchain=(r"^/usr/(?:local/go|(?:lib|share)/go-[\d.]+)/",),
    caches=(r"/\.cache/go-build(?:/|$)",),  # it holds the results of tests too
    package_folders=(r"/go/pkg/mod/",),
)
