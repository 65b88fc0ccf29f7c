from probe_resume.pipeline.agents.command_line.spec import agent_digest
from probe_resume.pipeline.batch.cluster import uploads


def test_an_agent_file_reaches_a_worker_unchanged(tmp_path):
    (tmp_path / "tool.py").write_text("print('é')")
    agent = tmp_path / "agent.toml"
    agent.write_text(
        'start = "a\\n\\u007f"\nresume = "b"\nfiles."tool.py" = "tool.py"\nnpm.cli = "some-cli@1.2.3"\n'
    )
    unpacked = uploads.unpack("name", uploads.pack_agent(str(agent)), tmp_path / "cache")
    assert agent_digest(str(unpacked / uploads.AGENT_FILE)) == agent_digest(str(agent))
