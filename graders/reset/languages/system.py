"""What every language shares: the shell and the system's programs."""

from probe_resume.graders.reset.languages.language import Language

LANGUAGE = Language(
    code=(r"\.(?:cs|swift|lua)$",),  # languages of which we know no more
    toolchain=(
        r"/\.(?:bashrc|bash_profile|bash_login|profile|gitconfig)$",
        r"/etc/(?:profile|bash\.bashrc|environment|ld\.so\.)",
    ),
    toolchain_programs=(r"^(?!.*/(?:site|dist)-packages/).*(?:/s?bin/[^/]+|\.so[.\d]*)$",),
    caches=(r"^/tests/",),  # where a Harbor verifier is put
)
