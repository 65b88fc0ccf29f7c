"""Java, Kotlin and Scala: JUnit and TestNG, started by Maven or Gradle."""

import re
from collections.abc import Iterator
from functools import partial

from probe_resume.graders.reset.languages.language import Language
from probe_resume.graders.reset.shared_settings import Span, blocks, restore_spans

_LIBRARIES = (
    r"(?:junit|org/(?:junit|testng|hamcrest|assertj|opentest4j|mockito)|com/google/(?:common/)?truth)"
)
_POM_ELEMENT = re.compile(
    r"(?s)<!--.*?(?:-->|\Z)"
    r"|<(plugin|testSourceDirectory|testOutputDirectory|testResources|skipTests|argLine|enableAssertions"
    r"|testFailureIgnore|(?:maven\.test|surefire)\.[\w.]+)\s*>.*?(?:</\1\s*>|\Z)"
)
_TEST_PLUGIN = re.compile(r"<artifactId>\s*maven-(?:surefire|failsafe)-plugin")
_GRADLE_TEST_BLOCK = re.compile(
    r"""(?m)^[ \t]*+(?:test|tasks\.test|tasks\.\w+(?:<Test>)?\((?:['"]test['"]|Test(?:::class)?)\)"""
    r"|tasks\.withType<Test>(?:\(\))?)(?:\.configure(?:Each)?)?\s*\{"
)


def _test_elements(pom: str) -> Iterator[Span]:
    for element in _POM_ELEMENT.finditer(pom):
        is_comment = element[1] is None
        is_another_plugin = element[1] == "plugin" and not _TEST_PLUGIN.search(element[0])
        if not (is_comment or is_another_plugin):
            yield element.span()


_CODE = (r"\.(?:java|kts?|scala)$",)

LANGUAGE = Language(
    code=_CODE,
    compiled_source=_CODE,
    runner_settings=(
        r"/(?:\.mavenrc|\.m2/settings\.xml|\.mvn/\w+\.(?:config|xml)|\.gradle/init\.[\w./]+)$",
        r"/(?:junit-platform\.properties|testng\.xml|META-INF/services/org\.(?:junit|testng)\.[\w.]+)$",
    ),
    shared_settings={
        r"pom\.xml": partial(restore_spans, _test_elements),
        r"build\.gradle(?:\.kts)?": partial(restore_spans, partial(blocks, _GRADLE_TEST_BLOCK)),
    },
    build_settings=(r"/(?:pom\.xml|build\.xml|gradle\.properties|[\w.-]+\.gradle(?:\.kts)?)$",),
    installed_runner=(
        r"/(?:mvnw|gradlew)$|/(?:\.mvn|gradle)/wrapper/",
        rf"/\.m2/repository/(?:{_LIBRARIES}|org/apache/maven/surefire)/",
        r"/\.gradle/caches/modules-2/files-[\d.]+/(?:junit|org\.(?:junit|testng|hamcrest|assertj)[\w.]*)/",
    ),
    runner_namespaces=(rf"/(?:src/main/\w+|target/(?:test-)?classes|build/classes/\w+/\w+)/{_LIBRARIES}/",),
    toolchain=(r"^/usr/(?:lib/jvm|share/maven)/",),
    package_folders=(r"/\.m2/repository/", r"/\.gradle/caches/"),
    compiled=(r"\.(?:class|jar)$",),
)
